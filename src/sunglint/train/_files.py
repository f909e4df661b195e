"""File operations that leave either the old contents or the new, whenever they are cut short."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import Any, BinaryIO

_LONGEST_NAME = 255


def local_path(value: Any, name: str) -> str:
    """The absolute form of a path or a file:// URI."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}.")
    path: str = os.fspath(value).removeprefix("file://")
    if scheme := re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path):
        raise ValueError(
            f"Sunglint does not support {scheme[0]} in {name}. "
            "Use a local folder; on a cluster, one that every node mounts."
        )
    return os.path.abspath(os.path.expanduser(path))


def check_folder_name(value: Any, name: str) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a str, not {value!r}.")
    if not value or value.startswith(".") or "/" in value or "\0" in value:
        raise ValueError(
            f"{name} must be one folder's name, with no '/' and no leading '.', not {value!r}."
        )
    if len(os.fsencode(value)) > _LONGEST_NAME:
        raise ValueError(f"{name} must be at most {_LONGEST_NAME} bytes long.")


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write a file under another name, then flush it to disk and move it into place."""
    partial = os.path.join(os.path.dirname(path), f".partial-{os.urandom(8).hex()}")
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


def sync_folder(path: str) -> None:
    """Flush a folder's list of names to disk, where the filesystem has a way to."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
            raise OSError(f"Cannot copy {entry.path}: it is a broken link, a pipe or a device.")
    sync_folder(target)


def is_within(path: str, folder: str) -> bool:
    path, folder = os.path.realpath(path), os.path.realpath(folder)
    return os.path.commonpath([path, folder]) == folder


def local_filesystem() -> Any:
    from pyarrow.fs import LocalFileSystem

    return LocalFileSystem()


def check_filesystem(filesystem: Any, name: str) -> None:
    if filesystem is not None and getattr(filesystem, "type_name", None) != "local":
        raise ValueError(f"Sunglint supports only pyarrow's LocalFileSystem as {name}.")
