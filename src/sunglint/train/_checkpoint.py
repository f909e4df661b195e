"""A handle to a folder of saved training state."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any, NoReturn

from sunglint.train import _files

_METADATA = ".metadata.json"


class Checkpoint:
    """Names a folder. Making or pickling one copies no files."""

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        _files.check_filesystem(filesystem, "a checkpoint's filesystem")
        self.path = _files.local_path(path, "a checkpoint's path")

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        return cls(path)

    @property
    def filesystem(self) -> Any:
        """The pyarrow filesystem that holds `path`."""
        return _files.local_filesystem()

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or into a new temporary folder, and return its path."""
        self._require_folder()
        if path is None:
            path = tempfile.mkdtemp(prefix="checkpoint_")
        target = _files.local_path(path, "path")
        if not _files.is_within(target, self.path):
            _files.copy_folder(self.path, target)
        elif not _files.is_within(self.path, target):
            raise ValueError(f"Cannot copy the checkpoint {self.path} into itself ({target}).")
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """Give a local folder with the files, to read and not to change."""
        self._require_folder()
        yield self.path

    def get_metadata(self) -> dict[str, Any]:
        try:
            with open(os.path.join(self.path, _METADATA), "rb") as file:
                return dict(json.load(file))
        except FileNotFoundError:
            self._require_folder()
            return {}

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Replace the JSON dict that is stored with the checkpoint."""
        if not isinstance(metadata, dict):
            raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}.")
        with _files.replacing(os.path.join(self.path, _METADATA)) as file:
            file.write(json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        self.set_metadata(self.get_metadata() | metadata)

    def _require_folder(self) -> None:
        if os.path.isfile(self.path):
            raise NotADirectoryError(f"A checkpoint is a folder, and {self.path} is a file.")
        if not os.path.isdir(self.path):
            raise FileNotFoundError(f"The checkpoint's folder {self.path} does not exist.")

    def __fspath__(self) -> NoReturn:
        raise TypeError("A Checkpoint is not a path. Use checkpoint.as_directory() to read it.")

    def __repr__(self) -> str:
        return f"Checkpoint(filesystem=local, path={self.path})"
