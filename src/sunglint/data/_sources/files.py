"""Turns the paths that a user gives into a filesystem and a list of files."""

from __future__ import annotations

import glob
import os
import posixpath
import urllib.parse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.data._blocks.block import Block

T = TypeVar("T")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4", "br": "brotli"}
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class File(NamedTuple):
    path: str
    size: int


def locate(path: Any, filesystem: Any) -> tuple[pafs.FileSystem, str]:
    """A path in the form that its filesystem takes. A local one becomes absolute."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise ValueError(f"A path must be a string or a Path, and not empty. This is {path!r}.")
    scheme, is_uri, rest = text.partition("://")
    if is_uri and scheme == "local":
        raise ValueError(f"local:// paths are not supported. Write {rest!r}.")
    if filesystem is None:
        filesystem, text = (
            pafs.FileSystem.from_uri(text) if is_uri else (pafs.LocalFileSystem(), text)
        )
    else:
        text = rest if is_uri else text
        if not isinstance(filesystem, pafs.FileSystem):
            filesystem = pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))
    if is_local(filesystem):
        return filesystem, os.path.abspath(os.path.expanduser(text))
    return filesystem, text.rstrip("/")


def is_local(filesystem: pafs.FileSystem) -> bool:
    return isinstance(filesystem, pafs.LocalFileSystem)


def is_hidden(relative_path: str) -> bool:
    """Markers such as _SUCCESS, an editor's dot files, and a write that is not yet committed."""
    parts = relative_path.split("/")
    return any(p.startswith(".") or (p.startswith("_") and "=" not in p) for p in parts)


@dataclass(frozen=True)
class FileSet:
    """The files that a read names, and the columns that come from their paths."""

    filesystem: pafs.FileSystem
    paths: tuple[str, ...]
    extensions: tuple[str, ...] | None
    ignore_missing: bool
    hive: bool
    include_paths: bool

    @classmethod
    def parse(
        cls,
        paths: Paths,
        filesystem: Any,
        extensions: Sequence[str] | None,
        ignore_missing: bool,
        partitioning: str | None,
        include_paths: bool,
    ) -> FileSet:
        given = list(paths) if isinstance(paths, list | tuple) else [paths]
        if not given:
            raise ValueError("paths is an empty list. Name a file or a folder.")
        if partitioning not in ("hive", None):
            raise ValueError(f'partitioning must be "hive" or None, not {partitioning!r}.')
        located = [locate(path, filesystem) for path in given]
        filesystem = located[0][0]
        if any(other.type_name != filesystem.type_name for other, _ in located):
            raise ValueError("All of a read's paths must be on the same filesystem.")
        for _, path in located if is_local(filesystem) and not ignore_missing else ():
            if not os.path.exists(path) and not glob.has_magic(path):
                raise FileNotFoundError(f"There is no file or folder at {path}.")
        if extensions is not None:
            listed = [extensions] if isinstance(extensions, str) else extensions
            extensions = tuple(f".{each.lstrip('.').lower()}" for each in listed)
        resolved = tuple(path for _, path in located)
        hive = partitioning is not None
        return cls(filesystem, resolved, extensions, ignore_missing, hive, include_paths)

    def list(self) -> Sequence[File]:
        """In the order of the paths, and by name within a folder."""
        files: list[File] = []
        for path in self.paths:
            info = self.filesystem.get_file_info(path)
            found = [info]
            if info.type == pafs.FileType.NotFound:
                matches = glob.glob(path, recursive=True) if is_local(self.filesystem) else []
                if not matches and not self.ignore_missing:
                    raise FileNotFoundError(f"There is no file or folder at {path}.")
                found = self.filesystem.get_file_info(sorted(matches))
                if "**" in path:
                    # The pattern has walked the folders itself.
                    fixed = len(posixpath.dirname(path[: path.index("*")])) + 1
                    found = [f for f in found if f.is_file and not is_hidden(f.path[fixed:])]
                else:
                    found = [f for f in found if f.is_file or not is_hidden(f.base_name)]
            for each in found:
                files += [File(each.path, each.size)] if each.is_file else self._walk(each.path)
        if not files:
            wanted = f" ending in {' or '.join(self.extensions)}" if self.extensions else ""
            hint = " Pass file_extensions=None to read any file." if self.extensions else ""
            raise FileNotFoundError(f"There are no files{wanted} in {', '.join(self.paths)}.{hint}")
        return files

    def _walk(self, folder: str) -> Sequence[File]:
        entries = self.filesystem.get_file_info(pafs.FileSelector(folder, recursive=True))
        return sorted(
            File(entry.path, entry.size)
            for entry in entries
            if entry.is_file
            and not is_hidden(entry.path[len(folder) :].lstrip("/"))
            and self._has_extension(entry.base_name.lower())
        )

    def _has_extension(self, name: str) -> bool:
        stem, _, last = name.rpartition(".")
        if self.extensions is None or name.endswith(self.extensions):
            return True
        return last in CODECS and stem.endswith(self.extensions)

    def add_path_columns(self, block: Block, path: str) -> Block:
        """Add the `key=value` folders above a file as text columns, unless the file has them."""
        values: dict[str, str | None] = {}
        for folder in path.split("/")[:-1] if self.hive else ():
            key, equals, value = map(urllib.parse.unquote, folder.partition("="))
            if key and equals and key not in block.column_names:
                values[key] = None if value == _NULL_PARTITION else value
        if self.include_paths:
            if "path" in block.column_names:
                raise ValueError(f"{path} has a column 'path', which include_paths would replace.")
            values["path"] = path
        for key, text in values.items():
            column = pa.repeat(pa.scalar(text, pa.string()), block.num_rows)
            block = block.append_column(key, column)
        return block


def group_evenly(items: Sequence[T], sizes: Sequence[int], count: int) -> list[list[T]]:
    """Consecutive groups of about the same total size: `count`, or one for each item."""
    count = min(count, len(items))
    groups: list[list[T]] = [[]]
    left, filled = sum(sizes), 0
    for position, (item, size) in enumerate(zip(items, sizes, strict=True)):
        to_open = count - len(groups)
        full = filled + size / 2 > (filled + left) / (to_open + 1)
        if groups[-1] and to_open and (full or len(items) - position == to_open):
            groups.append([])
            filled = 0
        groups[-1].append(item)
        left, filled = left - size, filled + size
    return groups
