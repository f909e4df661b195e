"""A handle to a folder of saved training state."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from typing import Any, NoReturn

from sunglint.core.storage import local_files
from sunglint.core.storage.location import Location

METADATA = ".metadata.json"


class Checkpoint:
    """Names a folder: by a local path, by a URI, or by a path on a pyarrow or fsspec `filesystem`.

    Making or pickling one copies no files.
    """

    def __init__(self, path: str | os.PathLike[str], filesystem: Any = None) -> None:
        self._location = Location.parse(path, filesystem, "a checkpoint's path")

    @classmethod
    def from_directory(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """The checkpoint in a local folder."""
        return cls(path)

    @classmethod
    def _at(cls, location: Location) -> Checkpoint:
        checkpoint = cls.__new__(cls)
        checkpoint._location = location
        return checkpoint

    @property
    def path(self) -> str:
        """The folder's path on `filesystem`."""
        return self._location.path

    @property
    def filesystem(self) -> Any:
        """The pyarrow filesystem that holds `path`."""
        return self._location.filesystem

    def to_directory(self, path: str | os.PathLike[str] | None = None) -> str:
        """Copy the files into `path`, or into a new temporary folder, and return its path."""
        self._require_folder()
        if path is None:
            path = tempfile.mkdtemp(prefix="checkpoint_")
        target = local_files.local_path(path, "path")
        if not (self._location.is_local and local_files.is_within(target, self.path)):
            self._location.copy_into(Location(target))
        elif not local_files.is_within(self.path, target):
            raise ValueError(f"Cannot copy the checkpoint {self.path} into itself ({target}).")
        return target

    @contextlib.contextmanager
    def as_directory(self) -> Iterator[str]:
        """Give a local folder with the files, to read and not to change.

        A checkpoint that is not local is downloaded, and that copy is deleted afterwards.
        """
        if self._location.is_local:
            self._require_folder()
            yield self.path
        else:
            with tempfile.TemporaryDirectory(prefix="checkpoint_") as folder:
                yield self.to_directory(folder)

    def get_metadata(self) -> dict[str, Any]:
        """The JSON dict that is stored with the checkpoint; empty if none was set."""
        file = self._location / METADATA
        try:
            return dict(json.loads(file.read()))
        except (FileNotFoundError, NotADirectoryError):
            self._require_folder()
            return {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{file} does not hold a JSON object: {error}") from None

    def set_metadata(self, metadata: dict[str, Any]) -> None:
        """Replace the JSON dict that is stored with the checkpoint."""
        if not isinstance(metadata, dict):
            raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}.")
        self._require_folder()
        (self._location / METADATA).write(json.dumps(metadata).encode())

    def update_metadata(self, metadata: dict[str, Any]) -> None:
        """Add these keys to the stored metadata, or change their values."""
        self.set_metadata(self.get_metadata() | metadata)

    def _require_folder(self) -> None:
        if self._location.is_folder():
            return
        if self._location.is_file():
            raise NotADirectoryError(f"A checkpoint is a folder, and {self._location} is a file.")
        raise FileNotFoundError(f"The checkpoint's folder {self._location} does not exist.")

    def __fspath__(self) -> NoReturn:
        raise TypeError("A Checkpoint is not a path. Use checkpoint.as_directory() to read it.")

    def __repr__(self) -> str:
        kind = "local" if self._location.is_local else self.filesystem.type_name
        return f"Checkpoint(filesystem={kind}, path={self.path})"
