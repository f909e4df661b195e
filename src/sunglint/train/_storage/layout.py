"""Where a run is stored, what its folder's files are called, and how a worker writes there."""

from __future__ import annotations

import os
import posixpath
import re
from datetime import datetime
from typing import Any, NamedTuple

from sunglint.core import uris
from sunglint.core.storage import local_files
from sunglint.core.storage.location import Location, check_filesystem, check_path
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._storage.outages import outlast_outage

INDEX = "run.json"
JOURNAL = "journal.jsonl"
LOGS = "logs"
STAGING = ".upload-"
_RESERVED = re.compile(rf"{re.escape(INDEX)}|{re.escape(JOURNAL)}(\.\d+)?|{LOGS}")


class Upload(NamedTuple):
    """A checkpoint on its way. Both fields are relative to the run's folder."""

    name: str
    folder: str
    """Where the ranks put its files: `name`, or a staging folder."""


def check_storage_path(path: Any, filesystem: Any) -> str:
    """`path`, made absolute if it is local. No server is asked."""
    text = check_path(path, "storage_path")
    is_remote = check_filesystem(filesystem, "storage_filesystem") is not None
    if is_remote or (uris.is_uri(text) and not text.startswith("file://")):
        return text
    return Location.parse(text).path


def check_checkpoint_name(name: Any, what: str = "checkpoint_dir_name") -> None:
    """Refuse a name that would leave the run's folder, or take the place of one of its files."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, not {name!r}.")
    first, *others = name.split("/")
    if not first or first[0] == "." or "\0" in name or {"", ".", ".."}.intersection(others):
        raise ValueError(
            f"{what} must name a folder inside the run's, with no leading '.', not {name!r}."
        )
    if _RESERVED.fullmatch(first.lower()):
        raise ValueError(f"{what} cannot be {name!r}: the run uses that name.")
    for part in (first, *others):
        local_files.check_length(part, what)


def default_checkpoint_name() -> str:
    return f"checkpoint_{datetime.now():%Y-%m-%d_%H-%M-%S.%f}"


def log_file(folder: Location, attempt: int, rank: int) -> Location:
    return folder / f"{LOGS}/attempt-{attempt}/rank-{rank}.log"


class Storage:
    """A run's folder, as a pyarrow filesystem and paths on it."""

    def __init__(self, storage_path: Any, name: str, filesystem: Any = None) -> None:
        self._root = Location.parse(storage_path, filesystem, "storage_path")
        self.experiment_dir_name = name
        self.folder = self._root / name
        self._seen_by: int | None = None

    @property
    def storage_filesystem(self) -> Any:
        return self.folder.filesystem

    @property
    def storage_fs_path(self) -> str:
        """`RunConfig.storage_path`, as a path on `storage_filesystem`."""
        return self._root.path

    @property
    def experiment_fs_path(self) -> str:
        """The run's folder, as a path on `storage_filesystem`."""
        return self.folder.path

    @property
    def local_path(self) -> str | None:
        """The run's folder, if it is on a local or mounted disk."""
        return self.folder.path if self.folder.is_local else None

    def build_checkpoint_path_from_name(self, checkpoint_name: str) -> str:
        """Where the checkpoint of that name belongs, as a path on `storage_filesystem`."""
        return (self.folder / checkpoint_name).path

    def check_source(self, checkpoint: Checkpoint) -> None:
        """Raise unless `checkpoint` can be uploaded."""
        checkpoint._require_folder()
        if _relative(self.folder, checkpoint._location) is not None:
            raise ValueError(
                f"The checkpoint {checkpoint.path} holds the run's own folder, so it cannot be "
                "copied there. Save each checkpoint in a folder of its own."
            )

    def upload(self, checkpoint: Checkpoint, upload: Upload) -> None:
        """Add this rank's files to those of the others."""
        source, target = checkpoint._location, self.folder / upload.folder
        outlast_outage(self.folder, self._require_folder)
        if _relative(source, self.folder) != upload.folder:
            outlast_outage(self.folder, lambda: source.copy_into(target))

    def name_of(self, checkpoint: Checkpoint) -> str:
        """The name of a checkpoint that the user's own code has put in the run's folder."""
        if not (name := _relative(checkpoint._location, self.folder)):
            raise ValueError(
                f"A checkpoint that Sunglint does not upload must be inside the run's folder, "
                f"{self.folder}, and {checkpoint} is not. "
                "get_context().get_storage() has that folder's filesystem and path."
            )
        check_checkpoint_name(name, "A checkpoint's folder")
        return name

    def delete_source(self, checkpoint: Checkpoint) -> None:
        """Delete an uploaded checkpoint's original, unless that is in the run's folder."""
        source = checkpoint._location
        if _relative(source, self.folder) is None and _relative(self.folder, source) is None:
            source.remove()

    def _require_folder(self) -> None:
        if self._seen_by != os.getpid() and not (self.folder / INDEX).is_file():
            raise FileNotFoundError(
                f"This worker does not see the run's folder, {self.folder}, so its checkpoints "
                "would be lost. Use storage that the driver and every worker share."
            )
        self._seen_by = os.getpid()

    def __repr__(self) -> str:
        return str(self.folder)


def _relative(place: Location, folder: Location) -> str | None:
    """The way from `folder` down to `place`: "" if they are one, and None if there is none."""
    if place.is_local and folder.is_local:
        inner, outer = os.path.realpath(place.path), os.path.realpath(folder.path)
    # Two clients of one store may differ in their settings, so only their kinds are compared.
    elif place.is_local or folder.is_local or place.remote.type_name != folder.remote.type_name:
        return None
    else:
        inner, outer = posixpath.normpath(place.path), posixpath.normpath(folder.path)
    inner, outer = inner.rstrip("/") + "/", outer.rstrip("/") + "/"
    return inner.removeprefix(outer).rstrip("/") if inner.startswith(outer) else None
