"""A path on any filesystem, and the few operations that mean the same on all of them.

Local paths go through `os`, which can flush to disk and needs no pyarrow.
"""

from __future__ import annotations

import contextlib
import io
import os
import posixpath
import re
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, BinaryIO
from urllib.parse import quote

from sunglint.core import uris
from sunglint.core.storage import local_files

_OBJECT_STORES = frozenset({"s3", "s3a", "gcs", "gs", "abfs", "az"})
_TRANSFERS = 8
_MOST_READINGS = 100


def check_filesystem(filesystem: Any, what: str) -> Any:
    """`filesystem` as one of pyarrow's, or None for the local one."""
    if filesystem is None:
        return None
    from pyarrow import fs

    if (fsspec := sys.modules.get("fsspec")) and isinstance(filesystem, fsspec.AbstractFileSystem):
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    if not isinstance(filesystem, fs.FileSystem):
        kind = type(filesystem).__name__
        raise TypeError(f"{what} must be a pyarrow or fsspec filesystem, not a {kind}.")
    is_local = isinstance(filesystem, fs.LocalFileSystem) or "file" in _protocols(filesystem)
    return None if is_local else filesystem


def _driver(filesystem: Any) -> Any:
    """The fsspec filesystem that one of pyarrow's wraps, or None."""
    return getattr(getattr(filesystem, "handler", None), "fs", None)


def _protocols(filesystem: Any) -> set[str]:
    names = getattr(_driver(filesystem), "protocol", filesystem.type_name)
    return {names} if isinstance(names, str) else set(names)


def check_path(path: Any, what: str) -> str:
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str):
        raise TypeError(f"{what} must be a path or a URI, not a {type(path).__name__}.")
    # The path stays out of the message: a URI may hold a secret.
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise ValueError(f"{what} holds a NUL or half of a character, which no path can.")
    return text


@dataclass(frozen=True, repr=False)
class Location:
    path: str
    remote: Any = None
    """A pyarrow filesystem, or None for the local one."""
    uri: str | None = None
    """The URI that names it, if it was given by one, without its secrets."""

    @classmethod
    def parse(cls, path: Any, filesystem: Any = None, what: str = "path") -> Location:
        text, uri = check_path(path, what), None
        if text.startswith("file://"):
            text = text.removeprefix("file://")
        elif uris.is_uri(text) and filesystem is None:
            uri = uris.without_secrets(text)
            filesystem, text = uris.resolve(text, what)
        elif uris.is_uri(text):
            text = uris.path_in(text)
        if (remote := check_filesystem(filesystem, f"The filesystem of {what}")) is None:
            return cls(os.path.abspath(os.path.expanduser(text)))
        return cls(text.rstrip("/") or text, remote, uri)

    def __truediv__(self, name: str) -> Location:
        uri = None
        if self.uri is not None:
            place, mark, options = self.uri.partition("?")
            escaped = re.sub("[%?#]", lambda match: quote(match[0]), name)
            uri = f"{place.rstrip('/')}/{escaped}{mark}{options}"
        return Location(posixpath.join(self.path, name), self.remote, uri)

    def __repr__(self) -> str:
        return self.path if self.uri is None else self.uri.partition("?")[0]

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(posixpath.dirname(self.path), self.remote)

    @property
    def filesystem(self) -> Any:
        from pyarrow.fs import LocalFileSystem

        return LocalFileSystem() if self.remote is None else self.remote

    @property
    def is_local(self) -> bool:
        return self.remote is None

    @property
    def on_object_store(self) -> bool:
        """Whether folders are only prefixes, and a file appears whole when it is closed."""
        base = self.remote
        while hasattr(base, "base_fs"):
            base = base.base_fs
        return base is not None and not _OBJECT_STORES.isdisjoint(_protocols(base))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else self._kind() == "Directory"

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else self._kind() == "File"

    def exists(self) -> bool:
        return os.path.lexists(self.path) if self.is_local else self._kind() != "NotFound"

    def names(self) -> list[str]:
        """What is directly in this folder; nothing if it does not exist."""
        if not self.is_local:
            return [name for name, _ in self._listing(recursive=False)]
        try:
            return os.listdir(self.path)
        except FileNotFoundError:
            return []

    def tree(self) -> dict[str, int | None]:
        """Everything below this folder, by relative path: a file's size, or None for a folder."""
        return local_files.tree(self.path) if self.is_local else dict(self._listing(recursive=True))

    def read(self) -> bytes:
        """One whole version of this file, even while it is being replaced."""
        for _ in range(_MOST_READINGS):
            with self._naming_errors(), self._opened() as file:
                data = file.read()
                # A store's stream asks for the size first, and cuts a newer version to it.
                if not self.on_object_store or self._still_has(file):
                    return data
        raise OSError(f"{self} was replaced during each of {_MOST_READINGS} tries to read it.")

    def lines(self) -> Iterator[bytes]:
        if self.is_local:
            with open(self.path, "rb") as file:
                yield from file
        else:
            yield from io.BytesIO(self.read())

    def write(self, data: bytes) -> None:
        """Replace this file. Whenever that is cut short, it holds the old bytes or the new."""
        if not self.on_object_store:
            self._write(data)
            return
        # A store's stream cannot be abandoned: Ctrl-C just after its opening would store an empty
        # file. No interrupt reaches another thread, and leaving the block waits for it.
        with ThreadPoolExecutor(1, "sunglint-transfer") as pool:
            pool.submit(self._write, data).result()

    def make_folder(self) -> None:
        """Make it possible to write files in this folder."""
        if self.is_local:
            os.makedirs(self.path, exist_ok=True)
        elif not self.on_object_store:
            self.remote.create_dir(self.path)

    def remove(self) -> None:
        """Delete this file or folder, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_local:
                local_files.remove(self.path)
            elif (kind := self._kind()) == "Directory":
                self.remote.delete_dir(self.path)
            elif kind == "File":
                self.remote.delete_file(self.path)

    def copy_into(self, target: Location) -> None:
        """Merge this folder into `target`."""
        if self.is_local and target.is_local:
            local_files.copy_folder(self.path, target.path)
            return
        tree = self.tree()
        if not tree and not self.is_folder():
            raise FileNotFoundError(f"The folder {self} does not exist.")
        if any(".." in name.split("/") for name in tree):
            raise ValueError(f"Cannot copy {self}: one of its keys has '..' in it.")
        files = [name for name, size in tree.items() if size is not None]
        folders = {"", *tree}.difference(files)
        if target.on_object_store:
            folders -= set(map(posixpath.dirname, tree))  # Only an empty one needs a marker.
        for name in sorted(folders):
            path = posixpath.join(target.path, name).rstrip("/")
            if target.is_local:
                os.makedirs(path, exist_ok=True)
            else:
                target.remote.create_dir(path)
        with ThreadPoolExecutor(_TRANSFERS, "sunglint-transfer") as pool:
            list(pool.map(lambda name: (self / name)._copy_file(target / name), files))

    def _write(self, data: bytes) -> None:
        with self._naming_errors(), self._replacing() as file:
            file.write(data)

    def _copy_file(self, target: Location) -> None:
        if self.is_local and not self.is_file():
            raise local_files.not_a_file(self.path)
        with self._opened() as original, target._naming_errors(), target._replacing() as copy:
            shutil.copyfileobj(original, copy, 8 << 20)

    def _opened(self) -> BinaryIO:
        if self.is_local:
            return open(self.path, "rb")
        self._drop_cache()
        # By default, pyarrow would decompress a file whose name ends in .gz.
        stream: BinaryIO = self.remote.open_input_stream(self.path, compression=None)
        return stream

    def _still_has(self, stream: Any) -> bool:
        again: Any = self._opened()
        with again:
            return bool(again.metadata() == stream.metadata())

    @contextlib.contextmanager
    def _replacing(self) -> Iterator[BinaryIO]:
        if self.is_local:
            with local_files.replacing(self.path) as file:
                yield file
        elif self.on_object_store:
            with self.remote.open_output_stream(self.path, compression=None) as file:
                yield file
        else:
            partial = self.parent / local_files.partial_name()
            try:
                with self.remote.open_output_stream(partial.path, compression=None) as file:
                    yield file
                self.remote.move(partial.path, self.path)
            except BaseException:
                with contextlib.suppress(Exception):
                    self.remote.delete_file(partial.path)
                raise

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno and error.filename is None:
                error.filename = str(self)
            raise

    def _kind(self) -> str:
        self._drop_cache()
        return str(self.remote.get_file_info(self.path).type.name)

    def _listing(self, recursive: bool) -> Iterator[tuple[str, int | None]]:
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.path, allow_not_found=True, recursive=recursive)
        # fsspec answers in each filesystem's own spelling of paths.
        prefix = getattr(_driver(self.remote), "_strip_protocol", str)(self.path)
        self._drop_cache()
        for info in self.remote.get_file_info(selector):
            if name := info.path.strip("/").removeprefix(prefix.strip("/")).lstrip("/"):
                yield name, info.size if info.is_file else None

    def _drop_cache(self) -> None:
        """fsspec remembers listings, and other processes write here too."""
        if hasattr(driver := _driver(self.remote), "invalidate_cache"):
            driver.invalidate_cache()
