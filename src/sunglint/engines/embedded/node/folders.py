"""A session's private folders, and the sweeping of those that a crash left behind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from typing import NamedTuple

from sunglint.engines.embedded import fork_server

_SHARED_MEMORY = "/dev/shm"
_LONGEST_SOCKET_PATH = 100
_SWEEP_AFTER_S = 60


class Folders(NamedTuple):
    name: str
    session: str
    """Spilled objects and the node's own log."""
    memory: str
    socket: str

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple({self.session, self.memory, self.socket})

    @property
    def socket_path(self) -> str:
        return f"{self.socket}/node.sock"


def create(temp_dir: str | None) -> Folders:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    if temp_dir is not None:
        os.makedirs(temp_dir, exist_ok=True)
        session = _make(temp_dir, name)
    else:
        session = _make_in_first([os.environ.get("TMPDIR") or "/tmp", "/tmp", "/var/tmp"], name)
    memory = socket = session
    if len(os.fsencode(f"{session}/node.sock")) > _LONGEST_SOCKET_PATH:
        socket = _make_in_first(["/tmp", "/var/tmp", _SHARED_MEMORY], name)
    with contextlib.suppress(OSError):
        memory = _make(_SHARED_MEMORY, name)
    return Folders(name, session, memory, socket)


def lock(folders: Folders) -> list[int]:
    """Mark the folders as in use for as long as the descriptors that this returns are open."""
    descriptors = [os.open(path, os.O_RDONLY) for path in folders.paths]
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptors


def sweep(folders: Folders) -> None:
    """Delete the folders of this user's sessions whose processes were all killed at once."""
    for parent in {os.path.dirname(path) for path in folders.paths}:
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                if re.fullmatch(r"sunglint-\d{8}-\d{6}-[0-9a-f]{8}", entry.name):
                    with contextlib.suppress(OSError):
                        _remove_if_abandoned(entry)


def _remove_if_abandoned(entry: os.DirEntry[str]) -> None:
    status = entry.stat(follow_symlinks=False)
    if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _SWEEP_AFTER_S:
        descriptor = os.open(entry.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fork_server.remove_all((entry.path,))
        finally:
            os.close(descriptor)


def _make(parent: str, name: str) -> str:
    # Whoever can reach the socket or the objects can run code as this user.
    path = os.path.join(os.path.abspath(parent), f"sunglint-{name}")
    os.mkdir(path, 0o700)
    return path


def _make_in_first(parents: list[str], name: str) -> str:
    for parent in parents[:-1]:
        with contextlib.suppress(OSError):
            return _make(parent, name)
    return _make(parents[-1], name)
