"""The class to derive from, to write a dataset anywhere."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import pyarrow as pa

__all__ = ["Datasink", "TaskContext", "WriteResult", "WriteReturnType"]

WriteReturnType = TypeVar("WriteReturnType")


@dataclass
class TaskContext:
    """Which write task is running. A retry has the same `task_idx`."""

    task_idx: int
    op_name: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Holds "write_uuid", which all tasks of one write share."""


@dataclass
class WriteResult(Generic[WriteReturnType]):
    """What the tasks of a write were given, and what each returned, in the dataset's order."""

    num_rows: int
    size_bytes: int
    write_returns: list[WriteReturnType]

    @classmethod
    def combine(cls, *wrs: WriteResult[WriteReturnType]) -> WriteResult[WriteReturnType]:
        """The result of several writes taken together."""
        returns = [each for result in wrs for each in result.write_returns]
        return cls(sum(r.num_rows for r in wrs), sum(r.size_bytes for r in wrs), returns)


class Datasink(Generic[WriteReturnType]):
    """A destination for `Dataset.write_datasink`. Only `write` must be defined.

    Delivery is at least once: a task whose worker dies is run again with the same rows. Only the
    attempt that finished is in the `WriteResult`, so a sink that stages rows in `write` and
    publishes them in `on_write_complete` has each row once.
    """

    def on_write_start(self, schema: pa.Schema | None = None) -> None:
        """Runs in the driver, before the sink is copied to its tasks."""

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> WriteReturnType:
        """Store one task's rows. Runs in a worker."""
        raise NotImplementedError(f"{type(self).__name__} must define write(blocks, ctx).")

    def on_write_complete(self, write_result: WriteResult[WriteReturnType]) -> None:
        """Runs in the driver, once every task has succeeded."""

    def on_write_failed(self, error: Exception) -> None:
        """Runs in the driver, before `error` is raised."""

    def get_name(self) -> str:
        """The name by which messages know this sink."""
        return type(self).__name__.lstrip("_").removesuffix("Datasink")

    @property
    def supports_distributed_writes(self) -> bool:
        """With False, the write tasks run on the driver's node."""
        return True

    @property
    def min_rows_per_write(self) -> int | None:
        """Give each task but the last at least this many rows."""
        return None

    @property
    def min_bytes_per_write(self) -> int | None:
        """Give each task but the last at least this many bytes, as held in memory."""
        return None
