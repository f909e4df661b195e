"""Starts the node: its folders and its two children first, then the scheduler."""

from __future__ import annotations

import contextlib
import os
import socket
import traceback

from sunglint.engines.embedded import fork_server, startup, wire
from sunglint.engines.embedded.node import folders as session_folders


def run(start: startup.NodeStart, owner: socket.socket) -> fork_server.Child | None:
    """Run the session to its end. In a forked child, return what the child is to become."""
    try:
        folders = session_folders.create(start.temp_dir)
    except OSError as error:
        _refuse(owner, "OSError", f"Sunglint cannot make its session folder: {error}")
        return None
    # Until here, the driver reads our stderr, to show why we could not start.
    with open(os.path.join(folders.session, "node.log"), "ab") as log:
        os.dup2(log.fileno(), 2)

    leftovers = (*folders.paths, os.path.join(start.registry, folders.name))
    children: list[tuple[socket.socket, int]] = []
    for child in (startup.ServerStart(leftovers), startup.WriterStart(folders.name)):
        ours, theirs = socket.socketpair()
        if not startup.can_fork():
            pid = startup.disown(startup.execute(child, [theirs.fileno()]))
        elif (pid := os.fork()) == 0:
            for channel in (owner, ours, *(channel for channel, _ in children)):
                channel.close()
            os.setsid()
            return child, [theirs.detach()]
        theirs.close()
        children.append((ours, pid))
    session_folders.lock(folders)

    try:
        from sunglint.engines.embedded.node.shell import Shell

        shell = Shell(start, folders, leftovers, *children)
    except (OSError, ValueError) as error:
        kind = "OSError" if isinstance(error, OSError) else "ValueError"
        _refuse(owner, kind, str(error))
        return None
    try:
        shell.run(owner)
    except Exception:
        shell.abandon(f"Sunglint's node process failed.\n{traceback.format_exc()}")
    return None


def _refuse(owner: socket.socket, kind: str, text: str) -> None:
    with contextlib.suppress(OSError):
        owner.sendall(wire.frame([wire.Reply(0, failure=wire.Failure(kind, text))]))
