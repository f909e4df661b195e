"""The barrier at which the ranks meet, and the errors for ranks that never can. No I/O."""

from __future__ import annotations

from collections import Counter

from sunglint.train._errors import WorkerGroupError, name_ranks
from sunglint.train._faults import FaultKind, blame
from sunglint.train._worker.messages import Call, Meet, Report

Arrival = Report | Meet

_NEED_EVERY_RANK = (Call.BARRIER, Call.BROADCAST)


class Barrier:
    def __init__(self, size: int) -> None:
        self._expected = set(range(size))
        self._dropped: list[int] = []
        self._waiting: dict[int, Arrival] = {}
        self._returned: set[int] = set()
        self._meetings: Counter[Call] = Counter()
        self.since: float | None = None
        """When the first of the waiting ranks arrived."""
        self.last_call: dict[int, Arrival] = {}

    @property
    def waiting(self) -> list[int]:
        return sorted(self._waiting)

    @property
    def absent(self) -> list[int]:
        return sorted(self._expected - self._waiting.keys())

    @property
    def call(self) -> Call:
        """The call in which ranks are waiting."""
        return next(iter(self._waiting.values())).call

    def arrive(self, rank: int, arrival: Arrival, now: float) -> dict[int, Arrival] | None:
        """Return every rank's message, in rank order, if this was the last to arrive."""
        if self._waiting and arrival.call is not self.call:
            where = self._waiting[self.waiting[0]].where
            raise mismatch_error(
                f"{name_ranks(self.waiting).capitalize()} called {self.call.value} at {where}, "
                f"but rank {rank} called {arrival.call.value} at {arrival.where}. "
                "Every rank must make these calls in the same order.",
                [*self.waiting, rank],
                "calls",
            )
        if not self._waiting:
            self.since = now
        self._waiting[rank] = self.last_call[rank] = arrival
        return self._meet()

    def leave(self, rank: int) -> None:
        """The rank's training loop has returned."""
        self._returned.add(rank)
        self._meet()

    def drop(self, rank: int) -> dict[int, Arrival] | None:
        """Go on without a rank that was preempted. The others may now all be there."""
        self._expected.discard(rank)
        self._waiting.pop(rank, None)
        self._dropped.append(rank)
        if not self._waiting:
            self.since = None
        return self._meet()

    def can_never_meet(self) -> bool:
        """Whether ranks wait in a call that cannot do without those that were dropped."""
        return bool(self._waiting and self._dropped) and self.call in _NEED_EVERY_RANK

    def mismatch(self, ranks: list[int], doing: str) -> WorkerGroupError:
        """The error for `ranks`, which will never join those that wait."""
        call, count = self.call, self._meetings[self.call]
        return mismatch_error(
            f"{name_ranks(self.waiting).capitalize()} called {call.value} {_times(count + 1)}, but "
            f"{name_ranks(ranks)} called it {_times(count)} and then {doing}. Every rank must "
            f"call {call.value} the same number of times"
            f"{', with or without a checkpoint' if call is Call.REPORT else ''}. "
            f"The unmatched call is at {self._waiting[self.waiting[0]].where}.",
            ranks,
            call.value,
        )

    def _meet(self) -> dict[int, Arrival] | None:
        if not self._waiting or self.can_never_meet():
            return None
        if self._returned:
            raise self.mismatch(sorted(self._returned), "returned")
        if len(self._waiting) < len(self._expected):
            return None
        self._meetings[self.call] += 1
        self.since = None
        return {rank: self._waiting.pop(rank) for rank in self.waiting}


def ranks_ahead(counts: dict[int, int | None], waiting: list[int], absent: list[int]) -> list[int]:
    """The absent ranks that have begun a collective which some waiting rank has not."""
    known = [count for rank in waiting if (count := counts[rank]) is not None]
    return [rank for rank in absent if known and (counts[rank] or 0) > min(known)]


def mismatch_error(message: str, ranks: list[int], what: str) -> WorkerGroupError:
    cause = blame(RuntimeError(message), FaultKind.TRAINING_CODE, f"mismatched {what}")
    return WorkerGroupError(message, dict.fromkeys(sorted(ranks), cause))


def _times(count: int) -> str:
    return "1 time" if count == 1 else f"{count} times"
