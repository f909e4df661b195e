"""Sessions' folders on disk: which exist, which are being written, and their removal."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import sys

from msgspec import Struct

from sunglint.history.home import history_dir

STORE_FILE = "history.sqlite3"
LOCK_FILE = "writer.lock"
_INCOMPLETE_FILE = "incomplete"

_NETWORK_TYPES = re.compile(
    r"nfs|cifs|smb|afs|afpfs|webdav|9p|virtiofs|ceph|lustre|gpfs|beegfs|wekafs|panfs|gfs2|ocfs2"
    r"|glusterfs|fuse(?!blk|\.fuse-overlayfs)|macfuse|osxfuse"
)


class Folder(Struct, frozen=True):
    path: str
    size: int
    written_at: float

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def as_utf8(text: str) -> str:
    """A path may hold bytes that are not UTF-8, which no JSON or link can."""
    return text.encode(errors="backslashreplace").decode()


def session_folders() -> list[Folder]:
    """Every session's folder, the one written longest ago first."""
    folders = []
    with contextlib.suppress(FileNotFoundError), os.scandir(history_dir()) as entries:
        folders = [folder for entry in entries if (folder := measure(entry.path))]
    return sorted(folders, key=lambda folder: folder.written_at)


def measure(path: str) -> Folder | None:
    """None unless `path` is a session's folder."""
    # Another process may be removing it, and strangers' files are not ours to count.
    with contextlib.suppress(OSError), os.scandir(path) as files:
        size = sum(each.stat().st_size for each in files if each.name.startswith(STORE_FILE))
        return Folder(path, size, os.stat(os.path.join(path, STORE_FILE)).st_mtime)
    return None


def claim(folder: str) -> int:
    """Mark `folder` as being written, until the returned descriptor closes or this process dies."""
    descriptor = os.open(os.path.join(folder, LOCK_FILE), os.O_CREAT | os.O_RDWR, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def has_writer(folder: str) -> bool:
    try:
        with open(os.path.join(folder, LOCK_FILE), "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def mark_incomplete(folder: str, incomplete: bool) -> None:
    """Tell readers whether the store lacks events. An empty file fits even on a full disk."""
    path = os.path.join(folder, _INCOMPLETE_FILE)
    with contextlib.suppress(OSError):
        if incomplete:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        else:
            os.unlink(path)


def is_incomplete(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _INCOMPLETE_FILE))


def remove(folder: Folder) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder.path)


def prune(total_bytes: int, max_sessions: int) -> list[Folder]:
    """Remove the oldest ended sessions until the rest fit. Return those that remain."""
    remaining = session_folders()
    size = sum(folder.size for folder in remaining)
    for folder in list(remaining):
        if size <= total_bytes and len(remaining) <= max_sessions:
            break
        with contextlib.suppress(OSError):
            if not has_writer(folder.path):
                remove(folder)
                remaining.remove(folder)
                size -= folder.size
    return remaining


def is_on_network(path: str) -> bool:
    """Whether other machines may open `path`. WAL's shared memory does not reach them."""
    path = os.path.join(os.path.realpath(path), "")
    longest, kind = -1, ""
    for mount_point, file_system in mounts():
        if path.startswith(os.path.join(mount_point, "")) and len(mount_point) >= longest:
            longest, kind = len(mount_point), file_system
    return _NETWORK_TYPES.match(kind) is not None


def mounts() -> list[tuple[str, str]]:
    """Each mount point and the type of its file system."""
    if sys.platform == "linux":
        # psutil would do, but importing it takes longer than a short session's whole record.
        with contextlib.suppress(OSError), open("/proc/self/mounts", errors="replace") as table:
            return [
                (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point), kind)
                for _, point, kind, *_ in (line.split(" ") for line in table)
            ]
    import psutil

    return [(each.mountpoint, each.fstype) for each in psutil.disk_partitions(all=True)]
