"""What routers and replicas call as requests come and go. Only autoscaled deployments have them.

A meter is written by one event loop and read by the sender's thread, without a lock: the loop only
appends and counts up, and the thread takes what it has seen. Each change is kept with its time, so
a burst between two reports is not missed.
"""

from __future__ import annotations

import uuid
from collections import deque
from time import monotonic

from sunglint.serve._autoscaling import sender
from sunglint.serve._autoscaling.reports import QUEUED, RUNNING, UNREAD, Load, Steps
from sunglint.serve._autoscaling.series import StepSeries

_FINEST_SLOT_S = 0.05
_SLOTS_IN_A_REPORT = 4
_UNSENT_STATS = 64
_NEWS_OF_A_START_S = 0.02
"""A replica has been counting a call for up to this long when its router hears that it began."""


class Meter:
    def __init__(self, app: str, deployment: str, source: str, counts: str) -> None:
        self.source = source
        self.closed = False
        self._subject = app, deployment
        self._counts = counts
        self._value = 0
        self._changes: list[float] = []
        """Times and values in turn."""
        self._unsent = StepSeries()
        self._stirred = False
        self._sender = sender.current()

    @property
    def busy(self) -> bool:
        return self._value > 0

    def set(self, value: int) -> None:
        """The count is now `value`."""
        if value != self._value:
            self._value = value
            self._changes += (monotonic(), value)
            if not self._stirred:
                self._stir()

    def close(self) -> None:
        self.closed = True
        self._stir()

    def gather(self) -> None:
        """Shrink the changes so far to a few steps. For the sender's thread."""
        count = len(self._changes)
        changes = self._changes[:count]
        del self._changes[:count]
        unsent = self._unsent
        for time, value in zip(changes[::2], changes[1::2], strict=True):
            unsent.set(time, value)
        if unsent:
            span = unsent.times[-1] - unsent.times[0]
            unsent.thin(max(_FINEST_SLOT_S, span / _SLOTS_IN_A_REPORT))

    def take(self) -> Load:
        """All that has happened since the last time, and the present count. For the sender."""
        self._stirred = False
        now, value = monotonic(), self._value
        self.gather()
        steps, self._unsent = self._unsent or StepSeries([now], [value]), StepSeries()
        counts = {self._counts: (steps.times, steps.values)}
        return Load(*self._subject, self.source, counts, last=self.closed)

    def _stir(self) -> None:
        self._stirred = True
        self._sender.stir(self)


class QueueMeter(Meter):
    """A router's. `set` takes the number of calls that wait in it."""

    def __init__(self, app: str, deployment: str) -> None:
        super().__init__(app, deployment, uuid.uuid4().hex, QUEUED)
        self._rejected = self._rejected_told = 0
        self._unread = self._fewest_unread = self._unread_told = 0
        self._taken_at = monotonic()
        self._first_read_at: float | None = None
        self._sender.add(self, is_router=True)

    @property
    def busy(self) -> bool:
        return self._value + self._unread > 0

    def reject(self) -> None:
        self._rejected += 1
        if not self._stirred:
            self._stir()

    def sent(self) -> None:
        """A call has left for a replica."""
        self._unread += 1
        if not self._stirred:
            self._stir()

    def read(self, count: int = 1) -> None:
        """Calls that were sent have been started, refused or lost."""
        self._unread -= count
        if self._unread < self._fewest_unread:
            self._fewest_unread = self._unread
            self._first_read_at = self._first_read_at or monotonic()
            if not self._stirred:
                self._stir()

    def take(self) -> Load:
        load, now, rejected = super().take(), monotonic(), self._rejected
        load.rejected, self._rejected_told = rejected - self._rejected_told, rejected
        # A replica whose loop is blocked cannot count the calls in its socket. Those that lay there
        # all the time since the last report were not running then, so they count once, from here.
        unread = self._unread
        fewest, self._fewest_unread = min(self._fewest_unread, unread), unread
        read_at, self._first_read_at = self._first_read_at, None
        if fewest < self._unread_told and read_at:
            load.counts[UNREAD] = [max(self._taken_at, read_at - _NEWS_OF_A_START_S)], [fewest]
        elif fewest or self._unread_told:
            load.counts[UNREAD] = [self._taken_at], [fewest]
        self._taken_at, self._unread_told = now, fewest
        if unread != fewest:
            self._stir()
        return load


class RunningMeter(Meter):
    """A replica's. `set` takes the number of calls that hold a slot."""

    def __init__(self, app: str, deployment: str, replica_id: str) -> None:
        super().__init__(app, deployment, replica_id, RUNNING)
        self._finished = self._finished_told = 0
        self._stats: deque[tuple[float, dict[str, float]]] = deque(maxlen=_UNSENT_STATS)
        self._stats_problem: str | None = None
        self._sender.add(self, is_router=False)
        self._stir()  # A replica that has said "none" is not one that has said nothing.

    def set(self, value: int) -> None:
        if value < self._value:
            self._finished += self._value - value
        Meter.set(self, value)

    def note_stats(self, values: dict[str, float], problem: str | None) -> None:
        self._stats_problem = problem
        self._stats.append((monotonic(), values))
        self._stir()

    def take(self) -> Load:
        load, finished = super().take(), self._finished
        load.finished, self._finished_told = finished - self._finished_told, finished
        stats: dict[str, Steps] = {}
        while self._stats:
            time, sample = self._stats.popleft()
            for name, value in sample.items():
                times, values = stats.setdefault(name, ([], []))
                times.append(time)
                values.append(value)
        load.stats, load.stats_problem = stats, self._stats_problem
        return load
