"""One deployment's load: takes its sources' reports, and answers a policy's questions. Pure.

A request is counted by its router until a replica starts it, and by that replica from then on.
"""

from __future__ import annotations

import math
from collections import deque

from sunglint.serve._autoscaling.reports import QUEUED, REPORT_EVERY_S, RUNNING, UNREAD, Load
from sunglint.serve._autoscaling.series import StepSeries
from sunglint.serve._autoscaling.store import Store, Summary

ONGOING = "ongoing"

_SUMS = {ONGOING: (QUEUED, UNREAD, RUNNING), QUEUED: (QUEUED, UNREAD)}
_ALL_HEARD_S = 1.5 * REPORT_EVERY_S
"""How long after a moment every source's report of it has arrived."""
_TALLY_SLOT_S = 0.05
_REMEMBERED_REPORTS = 64
_ROUNDING = 1e-6


class Tally:
    """How many times something has happened, and about when."""

    def __init__(self) -> None:
        self._so_far = StepSeries()
        self._count = 0

    def add(self, count: int, now: float, keep_s: float) -> None:
        self._count += count
        times = self._so_far.times
        if times and now - times[-1] < _TALLY_SLOT_S:
            self._so_far.values[-1] = self._count
        else:
            self._so_far.set(now, self._count)
            self._so_far.prune(now - keep_s)

    def between(self, start: float, end: float) -> float:
        return (self._so_far.at(end) or 0) - (self._so_far.at(start) or 0)


class _Source:
    __slots__ = ("metrics", "numbers", "reporter")

    def __init__(self, reporter: str) -> None:
        self.reporter = reporter
        self.numbers: deque[int] = deque(maxlen=_REMEMBERED_REPORTS)
        self.metrics: set[str] = set()


class DeploymentLoad:
    """Questions are about the windows that end at `now`, which the owner sets."""

    def __init__(self, keep_s: float, now: float) -> None:
        self.now = now
        self.store = Store(keep_s, now, _SUMS)
        self.finishes, self.rejections = Tally(), Tally()
        self.stats_problems: dict[str, str] = {}
        """By replica."""
        self._sources: dict[str, _Source] = {}
        self._replicas: frozenset[str] = frozenset()
        self._any_ready = False

    def set_replicas(self, alive: frozenset[str], any_ready: bool, now: float) -> None:
        for replica in self._replicas - alive:
            self._end(replica, now)
        self._replicas, self._any_ready = alive, any_ready

    def take(self, load: Load, reporter: str, number: int, offset: float, now: float) -> bool:
        """Return False if it is from a replica that is not known to be alive."""
        name, store = load.source, self.store
        if RUNNING in load.counts and name not in self._replicas:
            return False
        source = self._sources.get(name)
        if source is None:
            source = self._sources[name] = _Source(reporter)
        elif number in source.numbers:
            return True
        source.numbers.append(number)
        for metric, (times, values) in load.counts.items():
            store.write((metric, name), times, values, offset)
        for stat, (times, values) in load.stats.items():
            source.metrics.add(stat)
            store.write((_stat_metric(stat), name), times, values, offset)
        if load.finished:
            self.finishes.add(load.finished, now, store.keep_s)
        if load.rejected:
            self.rejections.add(load.rejected, now, store.keep_s)
        if load.stats_problem is not None:
            self.stats_problems[name] = load.stats_problem
        elif name in self.stats_problems:
            del self.stats_problems[name]
        if load.last:
            self._end(name, now)
        return True

    def reporters(self) -> set[str]:
        return {source.reporter for source in self._sources.values()}

    def forget_reporter(self, reporter: str, now: float) -> bool:
        """Return whether it had a source here."""
        names = [name for name, source in self._sources.items() if source.reporter == reporter]
        for name in names:
            self._end(name, now)
        return bool(names)

    def known_s(self) -> float:
        return self.now - self.store.total(ONGOING, self.now).times[0]

    def ongoing(self, window_s: float, function: str) -> float | None:
        return self._aggregate(ONGOING, window_s, function)

    def queued(self, window_s: float, function: str) -> float | None:
        return self._aggregate(QUEUED, window_s, function)

    def finished(self, window_s: float) -> float:
        return self.finishes.between(self.now - window_s, math.inf)

    def rejected(self, window_s: float) -> float:
        return self.rejections.between(self.now - window_s, math.inf)

    def running_now(self, replicas: tuple[str, ...]) -> Summary | None:
        keys = ((RUNNING, replica) for replica in replicas)
        return self.store.summary(keys, "max", self.now, self.now)

    def stats(self, replicas: tuple[str, ...], window_s: float) -> dict[str, dict[str, StepSeries]]:
        """The custom metrics that have a sample in the window, by name and replica."""
        found: dict[str, dict[str, StepSeries]] = {}
        start = self.now - window_s
        for replica in replicas:
            for stat in self._sources[replica].metrics if replica in self._sources else ():
                series = self.store.series((_stat_metric(stat), replica), start, self.now)
                if series and series.times[-1] > start:
                    found.setdefault(stat, {})[replica] = series
        return found

    def _aggregate(self, name: str, window_s: float, function: str) -> float | None:
        if self._any_ready and not self._sources:
            return None
        now = self.now
        total = self.store.total(name, now)
        start = max(now - window_s, total.times[0])
        if name == ONGOING and start < now and (queued := self.store.total(QUEUED, now)).at(now):
            return _counted_once(total, queued, function, start, now)
        return total.aggregate(function, start, now)

    def _end(self, name: str, now: float) -> None:
        self.stats_problems.pop(name, None)
        if source := self._sources.pop(name, None):
            for metric in (*_SUMS[ONGOING], *map(_stat_metric, source.metrics)):
                self.store.end((metric, name), now)


def _counted_once(
    ongoing: StepSeries, queued: StepSeries, function: str, start: float, now: float
) -> float | None:
    """A replica may tell of a start before the router tells of its shorter queue.

    So until both must have been heard, a rise in running calls is taken to come from the queue.
    """
    heard = max(start, now - _ALL_HEARD_S)
    running = (ongoing.at(heard) or 0) - (queued.at(heard) or 0)
    if function == "mean":
        waited = queued.area(heard, now)
        rise = ongoing.area(heard, now) - waited - running * (now - heard)
        if (twice := min(rise, waited)) > _ROUNDING:
            return (ongoing.area(start, now) - twice) / (now - start)
    elif function == "max":
        latest = min(ongoing.max(heard, now) or 0, running + (queued.max(heard, now) or 0))
        return max(ongoing.max(start, heard) or 0, latest)
    return ongoing.aggregate(function, start, now)


def _stat_metric(name: str) -> str:
    """A user may call a metric "running" too."""
    return f"stat:{name}"
