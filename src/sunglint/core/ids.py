"""The id values that Ray's API hands out."""

from __future__ import annotations


class BaseID:
    __slots__ = ("_hex",)

    def __init__(self, hex_id: str) -> None:
        self._hex = hex_id

    def hex(self) -> str:
        """The id as the state API and the command line show it."""
        return self._hex

    def binary(self) -> bytes:
        """The bytes that `hex()` spells."""
        return bytes.fromhex(self._hex)

    def is_nil(self) -> bool:
        """Whether this id is empty, and so names nothing."""
        return not self._hex

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._hex == other._hex

    def __hash__(self) -> int:
        return hash(self._hex)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._hex})"


class ActorID(BaseID):
    """Names an actor."""


class JobID(BaseID):
    """Names a driver and all that it started."""


class NodeID(BaseID):
    """Names a node."""


class PlacementGroupID(BaseID):
    """Names a placement group."""


class TaskID(BaseID):
    """Names a task."""


class WorkerID(BaseID):
    """Names a worker process."""
