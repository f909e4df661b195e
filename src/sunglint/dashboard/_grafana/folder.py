"""Writes an export, and replaces only what an earlier export left untouched."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

import msgspec

from sunglint.core.storage.local_files import replacing

_RECEIPT = ".sunglint-export.json"
"""The SHA-256 of each file as it was written."""


def in_the_way(folder: Path, texts: Mapping[str, str]) -> list[str]:
    """The names among `texts` that hold someone else's file, or one that has been edited."""
    try:
        written = msgspec.json.decode((folder / _RECEIPT).read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):
        written = {}

    def is_ours(name: str) -> bool:
        path = folder / name
        if path.is_symlink() or not path.is_file():
            return False
        return _digest(path.read_bytes()) in (written.get(name), _digest(texts[name].encode()))

    return [name for name in texts if os.path.lexists(folder / name) and not is_ours(name)]


def write(folder: Path, texts: Mapping[str, str]) -> None:
    contents = {name: text.encode() for name, text in texts.items()}
    receipt = msgspec.json.encode({name: _digest(each) for name, each in contents.items()})
    for name in contents:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, content in (contents | {_RECEIPT: receipt}).items():
        with replacing(str(folder / name)) as file:
            file.write(content)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
