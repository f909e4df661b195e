"""Starts a session, or finds a running one, and opens a socket to its node."""

from __future__ import annotations

import fcntl
import os
import socket
import subprocess
from typing import NamedTuple

from sunglint.core.specs import NodeSpec
from sunglint.engines.embedded import registry, startup


class Link(NamedTuple):
    channel: socket.socket
    process: subprocess.Popen[bytes] | None = None
    """The node, if this process started it."""


def working_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted.
        return "/"


def start_session(
    head: NodeSpec,
    *,
    can_grow: bool = False,
    persistent: bool = False,
    temp_dir: str | None = None,
    metrics_port: int | None = None,
) -> Link:
    startup.can_fork()  # Refuses a bad setting here, where the user sees the error.
    start = startup.NodeStart(head, can_grow, persistent, temp_dir, registry.folder(), metrics_port)
    cwd = working_directory()
    ours, theirs = map(_clear_of_standard_streams, socket.socketpair())
    with theirs:
        process = startup.execute(
            start, [theirs.fileno()], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, cwd=cwd
        )
    return Link(ours, process)


def join_session(address: str) -> Link:
    if not address.startswith(registry.SCHEME):
        raise ValueError(
            f'{address!r} is not the address of an embedded session. Use "auto", "local" or '
            f"the {registry.SCHEME}... address that `sunglint start` printed."
        )
    path = address.removeprefix(registry.SCHEME)
    channel = _clear_of_standard_streams(socket.socket(socket.AF_UNIX))
    try:
        # Whoever listens there can run code in this process.
        if os.stat(path).st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        channel.connect(path)
    except OSError as error:
        channel.close()
        raise ConnectionError(f"No session answers at {address}: {error}") from None
    return Link(channel)


def find_session(*, name: str | None = None, persistent_only: bool = False) -> Link | None:
    for listing in registry.running():
        if name in (None, listing.name) and (listing.persistent or not persistent_only):
            try:
                return join_session(listing.address)
            except ConnectionError:
                continue
    return None


def _clear_of_standard_streams(channel: socket.socket) -> socket.socket:
    """In a daemon that has closed descriptors 0 to 2, a new socket would become one of them."""
    if channel.fileno() > 2:
        return channel
    with channel:
        return socket.socket(fileno=fcntl.fcntl(channel, fcntl.F_DUPFD_CLOEXEC, 3))
