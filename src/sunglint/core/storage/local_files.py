"""Local file operations that leave the old contents or the new, whenever they are cut short."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

PARTIAL = ".partial-"
_LONGEST_NAME = 255


def local_path(value: Any, name: str) -> str:
    """The absolute form of a path or a file:// URI."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    path: str = os.fspath(value).removeprefix("file://")
    if scheme := re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path):
        raise ValueError(f"{name} must be a local folder, and this one begins with {scheme[0]}.")
    return os.path.abspath(os.path.expanduser(path))


def check_folder_name(value: Any, name: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {value!r}.")
    if not value or value.startswith(".") or "/" in value or "\0" in value:
        raise ValueError(
            f"{name} must be one folder's name, with no '/' and no leading '.', not {value!r}."
        )
    check_length(value, name)


def check_length(value: str, name: str) -> None:
    try:
        encoded = os.fsencode(value)
    except UnicodeEncodeError:
        raise ValueError(f"{name} has a character that no file's name can: {value!r}.") from None
    if len(encoded) > _LONGEST_NAME:
        raise ValueError(f"{name} must be at most {_LONGEST_NAME} bytes long.")


def partial_name() -> str:
    return PARTIAL + os.urandom(8).hex()


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write a file under another name, then flush it to disk and move it into place."""
    partial = os.path.join(os.path.dirname(path), partial_name())
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(partial)
        if isinstance(error, OSError) and error.errno and error.filename in (None, partial):
            error.filename = path  # A full disk's error names no file.
        raise


def sync(path: str) -> None:
    """Flush a file, or a folder's list of names, to disk, where the filesystem has a way to."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            error.filename = path
            raise
    finally:
        os.close(descriptor)


def sync_each(folder: str, names: Iterable[str]) -> None:
    for name in names:
        if os.path.isdir(path := os.path.join(folder, name)) or os.path.isfile(path):
            sync(path)


def not_a_file(path: str) -> OSError:
    return shutil.SpecialFileError(f"Cannot copy {path}: it is a broken link, a pipe or a device.")


def copy_folder(source: str, target: str) -> None:
    """Merge `source` into `target`. Of several processes' copies of one file, a whole one wins."""
    with os.scandir(source) as listing:
        entries = list(listing)
    os.makedirs(target, exist_ok=True)
    for entry in entries:
        destination = os.path.join(target, entry.name)
        if entry.is_dir():
            copy_folder(entry.path, destination)
        elif entry.is_file():
            with open(entry.path, "rb") as original, replacing(destination) as copy:
                shutil.copyfileobj(original, copy, 1 << 20)
        else:
            raise not_a_file(entry.path)


def tree(folder: str, prefix: str = "") -> dict[str, int | None]:
    """Everything below `folder`, by relative path: a file's size, or None for a folder."""
    found: dict[str, int | None] = {}
    # A live run may delete anything meanwhile.
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as listing:
        for entry in listing:
            if entry.is_dir():
                found[prefix + entry.name] = None
                found |= tree(entry.path, f"{prefix}{entry.name}/")
            else:
                found[prefix + entry.name] = entry.stat(follow_symlinks=entry.is_file()).st_size
    return found


def remove(path: str) -> None:
    """Delete a file, a link or a folder, which other processes may be deleting too."""
    if os.path.islink(path) or not os.path.isdir(path):
        os.remove(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    if os.path.exists(path):
        shutil.rmtree(path)  # Now with its error.


def is_within(path: str, folder: str) -> bool:
    path, folder = os.path.realpath(path), os.path.realpath(folder)
    return os.path.commonpath([path, folder]) == folder
