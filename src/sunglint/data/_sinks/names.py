"""Checks and numbers the names of written files. Pure."""

from __future__ import annotations

import posixpath
from typing import Any

from sunglint.data._sources.files import CODECS
from sunglint.data.datasource.filename_provider import FilenameProvider

_LONGEST_NAME = 255


def check_provider(provider: Any) -> FilenameProvider:
    if not isinstance(provider, FilenameProvider):
        raise TypeError(f"filename_provider must be a FilenameProvider, not {provider!r}.")
    if type(provider).get_filename_for_task is FilenameProvider.get_filename_for_task:
        for method in ("get_filename_for_block", "get_filename_for_row"):
            if hasattr(provider, method):
                raise ValueError(
                    f"{type(provider).__name__}.{method} would never be called. "
                    "Define get_filename_for_task(write_uuid, task_index) instead."
                )
    return provider


def stays_inside(name: str) -> bool:
    """Whether a folder's path joined with `name` is a path below that folder."""
    return "\0" not in name and not {"", ".", ".."} & set(name.split("/"))


def check_name(name: Any) -> str:
    """`name`, if it is a path that stays inside the output folder."""
    if not isinstance(name, str) or not stays_inside(name):
        raise ValueError(f"A file's name must be a path inside the output folder, not {name!r}.")
    for part in name.split("/"):
        if len(part.encode()) > _LONGEST_NAME:
            raise ValueError(
                f"The name {part[:60]!r}... is longer than the {_LONGEST_NAME} bytes that a file "
                "or folder may have. Shorten the partition's value, or the file's name."
            )
    return name


def codec_of(name: str) -> str | None:
    return CODECS.get(posixpath.splitext(name)[1][1:].lower())


def numbered(name: str, *numbers: int) -> str:
    """`name` with numbers before its extension. It sorts after `name`, and by those numbers."""
    stem, extension = posixpath.splitext(name)
    if codec_of(name):
        stem, inner = posixpath.splitext(stem)
        extension = inner + extension
    return stem + "".join(f"_{number:06}" for number in numbers) + extension
