"""The settings with which a batch job resumes where it was killed."""

from __future__ import annotations

import enum
import os
from typing import Any

from sunglint.core.storage.location import Location
from sunglint.data._arguments import refuse, whole_number

__all__ = [
    "CheckpointBackend",
    "CheckpointConfig",
    "InvalidCheckpointingConfig",
    "InvalidCheckpointingOperators",
]
__path__: list[str] = []  # So that the alias can give Ray's `data.checkpoint.interfaces`.

_BUCKET_VARIABLE = "RAY_DATA_CHECKPOINT_PATH_BUCKET"


class InvalidCheckpointingConfig(ValueError):
    """A `CheckpointConfig` is incomplete, or does not fit the checkpoint or the data."""


class InvalidCheckpointingOperators(ValueError):
    """A plan cannot be resumed row by row."""


class CheckpointBackend(enum.Enum):
    """The kind of storage. Sunglint keeps the same files in both."""

    CLOUD_OBJECT_STORAGE = "CLOUD_OBJECT_STORAGE"
    FILE_STORAGE = "FILE_STORAGE"


class CheckpointConfig:
    """Set as `DataContext.checkpoint_config`, it makes a write skip the rows it has written before.

    Rows are known by `id_column`, whose integers or strings must be unique in the input; or by a
    `generated_id_column`, which is added as files are read. Every map must pass that column on.
    `override_backend` and `write_num_threads` have no effect.
    """

    def __init__(
        self,
        id_column: str | None = None,
        checkpoint_path: str | os.PathLike[str] | None = None,
        *,
        generated_id_column: str | None = None,
        delete_checkpoint_on_success: bool = True,
        override_filesystem: Any = None,
        override_backend: CheckpointBackend | None = None,
        write_num_threads: int = 3,
        checkpoint_path_partition_filter: Any = None,
        checkpoint_filter_cls: Any = None,
        checkpoint_manager_cls: Any = None,
    ) -> None:
        refuse(
            "CheckpointConfig",
            checkpoint_path_partition_filter=checkpoint_path_partition_filter,
            checkpoint_filter_cls=checkpoint_filter_cls,
            checkpoint_manager_cls=checkpoint_manager_cls,
        )
        given = [name for name in (id_column, generated_id_column) if name is not None]
        if len(given) != 1 or not isinstance(given[0], str) or not given[0]:
            raise InvalidCheckpointingConfig(
                "Give a column's name as exactly one of id_column and generated_id_column."
            )
        if checkpoint_path is None and (bucket := os.environ.get(_BUCKET_VARIABLE)):
            checkpoint_path = f"{bucket}/ray_data_checkpoint"
        if not checkpoint_path:
            raise InvalidCheckpointingConfig(
                "Give a checkpoint_path: a folder, or a URI, that only this job uses."
            )
        self.id_column: str = given[0]
        self.generated_id_column = generated_id_column
        self.delete_checkpoint_on_success = delete_checkpoint_on_success
        self.write_num_threads = whole_number(write_num_threads, "write_num_threads")
        self._place = Location.parse(checkpoint_path, override_filesystem, "checkpoint_path")
        in_cloud = self._place.on_object_store
        found = CheckpointBackend["CLOUD_OBJECT_STORAGE" if in_cloud else "FILE_STORAGE"]
        self.backend = CheckpointBackend(override_backend or found)

    @property
    def checkpoint_path(self) -> str:
        """The checkpoint's folder, on `filesystem`."""
        return self._place.path

    @property
    def filesystem(self) -> Any:
        """The pyarrow filesystem that holds the checkpoint."""
        return self._place.filesystem

    @property
    def has_generated_id_column(self) -> bool:
        """Whether the ids are made as the files are read."""
        return self.generated_id_column is not None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CheckpointConfig) and vars(self) == vars(other)

    def __deepcopy__(self, memo: dict[int, Any]) -> CheckpointConfig:
        # Every dataset copies its context, and copying a filesystem builds a new client.
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __repr__(self) -> str:
        kind = "generated_id_column" if self.has_generated_id_column else "id_column"
        return f"CheckpointConfig({kind}={self.id_column!r}, checkpoint_path='{self._place}')"
