"""Turns the paths that a user gives into a filesystem and a list of files."""

from __future__ import annotations

import fnmatch
import glob
import os
import posixpath
import re
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pyarrow.fs as pafs

from sunglint.core import uris

T = TypeVar("T")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
PathFilter = Callable[[list[str]], Sequence[str]]

CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4", "br": "brotli"}
REQUESTS_AT_ONCE = 8
"""How many requests one task has in flight to a remote store, to hide its latency."""


class File(NamedTuple):
    path: str
    size: int


def locate(path: Any, filesystem: Any) -> tuple[pafs.FileSystem, str]:
    """A path in the form that its filesystem takes. A local one becomes absolute."""
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise ValueError(f"A path must be a string or a Path, and not empty. This is {path!r}.")
    if text.startswith("local://"):
        raise ValueError(f"local:// paths are not supported. Write {text[len('local://') :]!r}.")
    if not uris.is_uri(text):
        filesystem = pafs.LocalFileSystem() if filesystem is None else filesystem
    elif text.startswith(("http://", "https://")):
        from sunglint.data._sources.web import WebHandler  # urllib is slow to import.

        return _as_arrow(filesystem or pafs.PyFileSystem(WebHandler())), text
    elif filesystem is None:
        filesystem, text = uris.resolve(text, "the path")
    else:
        text = uris.path_in(text)
    if is_local(filesystem := _as_arrow(filesystem)):
        return filesystem, os.path.abspath(os.path.expanduser(text))
    return filesystem, text.rstrip("/")


def _as_arrow(filesystem: Any) -> pafs.FileSystem:
    if isinstance(filesystem, pafs.FileSystem):
        return filesystem
    if not hasattr(filesystem, "protocol"):
        raise TypeError(f"filesystem must be pyarrow's or fsspec's, not a {type(filesystem)}.")
    return pafs.PyFileSystem(pafs.FSSpecHandler(filesystem))


def _locate_all(paths: Sequence[Any], given: Any) -> tuple[pafs.FileSystem, list[str]]:
    filesystem, first = locate(paths[0], given)
    store = _store_of(paths[0]) if given is None else None
    # Opening a store can take a request, so its other URIs are only cut down to their paths.
    plain = store is not None and _key_of(paths[0]) == first
    located = [first]
    for path in paths[1:]:
        if plain and _store_of(path) == store:
            located.append(_key_of(path))
            continue
        other, text = locate(path, None if given is None else filesystem)
        if not other.equals(filesystem):
            raise ValueError(
                f"{uris.scrub(text)} and {uris.scrub(first)} are on different filesystems, or "
                "have different credentials. Read them separately, and union() the datasets."
            )
        located.append(text)
    return filesystem, located


def _store_of(path: Any) -> tuple[str, ...] | None:
    """All of a URI but its path."""
    match = re.fullmatch(r"(\w+://[^/?]+)[^?]*(.*)", path) if isinstance(path, str) else None
    return match.groups() if match else None


def _key_of(uri: str) -> str:
    return urllib.parse.unquote(uris.path_in(uri)).rstrip("/")


def is_local(filesystem: pafs.FileSystem) -> bool:
    return isinstance(filesystem, pafs.LocalFileSystem)


def _path_of(entry: pafs.FileInfo) -> str:
    """As `os` gives it. Arrow lists a name that is not UTF-8, but cannot decode or open it."""
    try:
        return str(entry.path)
    except UnicodeDecodeError as error:
        return os.fsdecode(error.object)


def _refuse_unless_utf8(path: str) -> None:
    try:
        path.encode()
    except UnicodeEncodeError:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise ValueError(
            f"{shown} cannot be read, because its name is not UTF-8. Rename it."
        ) from None


def is_hidden(relative_path: str) -> bool:
    """Markers such as _SUCCESS, an editor's dot files, and a write that is not yet committed."""
    parts = relative_path.split("/")
    return any(p.startswith(".") or (p.startswith("_") and "=" not in p) for p in parts)


def map_requests(
    function: Callable[[Any], T], items: Sequence[Any], filesystem: pafs.FileSystem
) -> list[T]:
    """`function` of each item, several at a time where each call waits for a server."""
    if is_local(filesystem) or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return list(threads.map(function, items))


@dataclass(frozen=True)
class FileSet:
    """The files that a read names. Nothing is listed until `list` is called."""

    filesystem: pafs.FileSystem
    paths: tuple[str, ...]
    extensions: tuple[str, ...] | None = None
    ignore_missing: bool = False
    path_filter: PathFilter | None = None
    skipped: frozenset[str] = frozenset()

    @classmethod
    def parse(
        cls,
        paths: Paths,
        filesystem: Any = None,
        extensions: Sequence[str] | None = None,
        ignore_missing: bool = False,
        path_filter: PathFilter | None = None,
        skip_paths: Paths | None = None,
    ) -> FileSet:
        if not (given := _as_list(paths)):
            raise ValueError("paths is an empty list. Name a file or a folder.")
        if path_filter is not None and not callable(path_filter):
            raise TypeError(f"partition_filter must be a PathPartitionFilter, not {path_filter!r}.")
        filesystem, located = _locate_all(given, filesystem)
        skipped = frozenset(locate(path, filesystem)[1] for path in _as_list(skip_paths or []))
        for path in located if is_local(filesystem) and not ignore_missing else ():
            if not (os.path.exists(path) or glob.has_magic(path) or path in skipped):
                raise FileNotFoundError(f"There is no file or folder at {path}.")
        if extensions is not None:
            listed = [extensions] if isinstance(extensions, str) else extensions
            extensions = tuple(f".{each.lstrip('.').lower()}" for each in listed)
        return cls(filesystem, tuple(located), extensions, ignore_missing, path_filter, skipped)

    def list(self) -> Sequence[File]:
        """In the order of the paths, and by name within a folder."""
        paths = [path for path in self.paths if path not in self.skipped]
        found = map_requests(self._expand, paths, self.filesystem)
        files = [file for each in found for file in each if file.path not in self.skipped]
        for file in files:
            _refuse_unless_utf8(file.path)
        more = f" and {len(self.paths) - 3} more paths" if len(self.paths) > 3 else ""
        where = uris.scrub(", ".join(self.paths[:3])) + more
        if not files:
            wanted = f" ending in {' or '.join(self.extensions)}" if self.extensions else ""
            hint = " Pass file_extensions=None to read any file." if self.extensions else ""
            raise FileNotFoundError(f"There are no files{wanted} in {where}.{hint}")
        if self.path_filter is None:
            return files
        if not (kept := set(self.path_filter([file.path for file in files]))):
            raise ValueError(
                f"partition_filter keeps none of the {len(files)} files in {where}, such as "
                f"{uris.scrub(files[0].path)}. Values are text unless field_types says otherwise."
            )
        return [file for file in files if file.path in kept]

    def _expand(self, path: str) -> Sequence[File]:
        _refuse_unless_utf8(path)
        try:
            info = self.filesystem.get_file_info(path)
            if info.type != pafs.FileType.NotFound:
                return [File(path, info.size or 0)] if info.is_file else self._walk(path)
            found = self._glob(path) if glob.has_magic(path) else []
        except OSError as error:
            raise type(error)(uris.scrub(f"{path} cannot be listed: {error}")) from None
        if not found and not self.ignore_missing:
            raise FileNotFoundError(uris.scrub(f"There is no file or folder at {path}."))
        return found

    def _glob(self, pattern: str) -> Sequence[File]:
        parts = pattern.split("/")
        fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
        root = "/".join(parts[:fixed]) or ("/" if fixed else "")
        return sorted(set(self._matches(root, parts[fixed:])))

    def _matches(self, folder: str, parts: Sequence[str]) -> Iterator[File]:
        """Only the folders that the pattern can reach are listed."""
        _refuse_unless_utf8(folder)
        if not parts or list(parts) == ["**"]:
            yield from self._walk(folder)
            return
        part, rest = parts[0], parts[1:]
        if part == "**":
            yield from self._matches(folder, rest)
        elif not rest:
            self._refuse_broken_links(folder, lambda name: self._ends_pattern(name, part))
        selector = pafs.FileSelector(folder, allow_not_found=True)
        for entry in self.filesystem.get_file_info(selector):
            path = _path_of(entry)
            name = posixpath.basename(path.rstrip("/"))
            if is_hidden(name) and not part.startswith(name[0]):
                continue
            if name != part and not fnmatch.fnmatchcase(name, part):
                continue
            if entry.type == pafs.FileType.Directory:
                yield from self._matches(path, parts if part == "**" else rest)
            elif entry.is_file and not rest and self._ends_pattern(name, part):
                yield File(path, entry.size)

    def _ends_pattern(self, name: str, part: str) -> bool:
        matches = name == part or fnmatch.fnmatchcase(name, part)
        return matches and (part[-1] != "*" or self._has_extension(name))

    def _walk(self, folder: str) -> Sequence[File]:
        selector = pafs.FileSelector(folder, recursive=True, allow_not_found=True)
        start = len(folder.lstrip("/"))
        entries = [
            (path, entry)
            for entry in self.filesystem.get_file_info(selector)
            if not is_hidden((path := _path_of(entry)).lstrip("/")[start:].lstrip("/"))
        ]
        for each in (folder, *(path for path, entry in entries if not entry.is_file)):
            self._refuse_broken_links(each, self._has_extension)
        files = (File(path, entry.size) for path, entry in entries if entry.is_file)
        return sorted(file for file in files if self._has_extension(posixpath.basename(file.path)))

    def _refuse_broken_links(self, folder: str, is_wanted: Callable[[str], bool]) -> None:
        """Arrow leaves them out of a listing, and their rows would be missing in silence."""
        if self.ignore_missing or not (is_local(self.filesystem) and os.path.isdir(folder)):
            return
        with os.scandir(folder) as listing:
            for link in (entry for entry in listing if entry.is_symlink()):
                wanted = is_wanted(link.name) and link.path not in self.skipped
                if wanted and not (is_hidden(link.name) or os.path.exists(link.path)):
                    raise FileNotFoundError(
                        f"{link.path} links to {os.readlink(link.path)}, which is missing. "
                        "To read the other files, pass ignore_missing_paths=True."
                    )

    def _has_extension(self, name: str) -> bool:
        stem, _, last = name.lower().rpartition(".")
        if self.extensions is None or name.lower().endswith(self.extensions):
            return True
        return last in CODECS and stem.endswith(self.extensions)


def _as_list(paths: Any) -> list[Any]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]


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
