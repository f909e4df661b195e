"""What `report()` sends to the controller, and the barrier at which the ranks meet. No I/O.

A report takes one meeting, or two if any rank has a checkpoint:

    every rank sends Report    ->  all are answered Proceed, or Upload
    every rank sends Uploaded  ->  the controller commits, and all are answered Proceed
"""

from __future__ import annotations

from typing import NamedTuple

from sunglint.train._checkpoint import Checkpoint
from sunglint.train._errors import WorkerGroupError, name_ranks
from sunglint.train._metrics import Metrics


class Report(NamedTuple):
    metrics: Metrics
    has_checkpoint: bool
    folder_name: str | None


class Uploaded(NamedTuple):
    pass


class Upload(NamedTuple):
    folder: str


class Proceed(NamedTuple):
    checkpoint: Checkpoint | None


Message = Report | Uploaded
Reply = Upload | Proceed

_RULE = "Every rank must call report() the same number of times, with or without a checkpoint."


class Barrier:
    def __init__(self, size: int) -> None:
        self._size = size
        self._waiting: dict[int, Message] = {}
        self._returned: set[int] = set()
        self._calls = [0] * size

    @property
    def waiting(self) -> list[int]:
        return sorted(self._waiting)

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._waiting]

    def arrive(self, rank: int, message: Message) -> list[Message] | None:
        """Return every rank's message, in order, if this was the last to arrive."""
        self._waiting[rank] = message
        self._calls[rank] += isinstance(message, Report)
        self._check_can_meet()
        if len(self._waiting) < self._size:
            return None
        return [self._waiting.pop(each) for each in range(self._size)]

    def leave(self, rank: int) -> None:
        """The rank's training loop has returned."""
        self._returned.add(rank)
        self._check_can_meet()

    def mismatch(self, ranks: list[int], doing: str) -> WorkerGroupError:
        """The error for `ranks`, which will never join those that wait."""
        calls = max(self._calls)
        message = (
            f"{name_ranks(self.waiting).capitalize()} called report() {_times(calls)}, but "
            f"{name_ranks(ranks)} called it {_times(self._calls[ranks[0]])} and then {doing}. "
            f"{_RULE}"
        )
        return WorkerGroupError(message, {rank: RuntimeError(message) for rank in ranks})

    def _check_can_meet(self) -> None:
        if self._waiting and self._returned:
            raise self.mismatch(sorted(self._returned), "returned")


def _times(count: int) -> str:
    return "1 time" if count == 1 else f"{count} times"
