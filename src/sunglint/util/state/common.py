"""The records that the state API returns, at Ray's import path."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

from sunglint.history import resources

__all__ = [
    "ActorState",
    "ClusterEventState",
    "EventState",
    "JobState",
    "NodeState",
    "ObjectState",
    "PlacementGroupState",
    "Records",
    "RuntimeEnvState",
    "StateSchema",
    "TaskState",
    "WorkerState",
]


class StateSchema:
    """One row. Read a column as `row.state`, `row["state"]` or `row.get("state")`.

    A detail column is None unless the row was asked for with `detail=True`.
    """

    _resource: ClassVar[resources.Resource]

    def __init__(self, **columns: Any) -> None:
        self.__dict__.update(columns)

    @classmethod
    def list_columns(cls, detail: bool = True) -> list[str]:
        """The names of the columns. With `detail=False`, only those that every list has."""
        return [column.name for column in cls._resource.columns(detail)]

    def get(self, column: str, default: Any = None) -> Any:
        """A column's value, or `default` if there is no such column."""
        return getattr(self, column, default)

    def asdict(self) -> dict[str, Any]:
        """A deep copy of every column, with None for detail that was not asked for."""
        return dict.fromkeys(self.list_columns()) | copy.deepcopy(self.__dict__)

    def __getitem__(self, column: str) -> Any:
        return getattr(self, column)

    def __setitem__(self, column: str, value: Any) -> None:
        setattr(self, column, value)

    def __contains__(self, column: str) -> bool:
        return column in self.list_columns()

    def __getattr__(self, name: str) -> Any:
        if name in self.list_columns():
            return None
        raise AttributeError(
            f"{type(self).__name__} has no column {name!r}. "
            f"Choose from: {', '.join(sorted(self.list_columns()))}."
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.asdict() == other.asdict()

    def __repr__(self) -> str:
        columns = ", ".join(f"{name}={value!r}" for name, value in self.__dict__.items())
        return f"{type(self).__name__}({columns})"


class TaskState(StateSchema):
    """One attempt at a task."""

    _resource = resources.TASKS


class ActorState(StateSchema):
    """One actor, over all of its restarts."""

    _resource = resources.ACTORS


class JobState(StateSchema):
    """One driver's time in the session."""

    _resource = resources.JOBS


class NodeState(StateSchema):
    """One node, living or dead, with its resources and labels."""

    _resource = resources.NODES


class WorkerState(StateSchema):
    """One worker process, and how it ended if it has."""

    _resource = resources.WORKERS


class PlacementGroupState(StateSchema):
    """One placement group, also after its removal."""

    _resource = resources.PLACEMENT_GROUPS


class ObjectState(StateSchema):
    """One object that is alive now. Only the embedded engine lists them."""

    _resource = resources.OBJECTS


class RuntimeEnvState(StateSchema):
    """One `runtime_env` that was used, without its variables' values."""

    _resource = resources.RUNTIME_ENVS


class ClusterEventState(StateSchema):
    """The start or end of a node or a job, or the exit of a worker."""

    _resource = resources.CLUSTER_EVENTS


class EventState(StateSchema):
    """One step in the story of a training run, a dataset or a deployment."""

    _resource = resources.EVENTS


Record = TypeVar("Record", bound=StateSchema)


class Records(list[Record]):
    """A list of rows that also says what it leaves out."""

    def __init__(
        self, rows: Iterable[Record] = (), next_offset: int | None = None, dropped: int = 0
    ) -> None:
        super().__init__(rows)
        self.next_offset = next_offset
        """The `offset` of the next page, or None if this is the last."""
        self.dropped = dropped
        """How many rows that might have matched are no longer kept."""
