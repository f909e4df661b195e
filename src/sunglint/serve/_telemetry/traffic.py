"""Sums up one process's share of a deployment's requests, as `serve.traffic` events.

Windows begin at whole multiples of their length, so that those of all processes line up. The
first request opens one, and an empty one ends the series, so an idle process does nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any

from sunglint.core import session
from sunglint.exceptions import RayError
from sunglint.history import durations
from sunglint.history.events import LibraryEvent
from sunglint.serve._telemetry.deferred import Deferred

_SHORT_WINDOW_S, _LONG_WINDOW_S = 1, 10
_SHORT_WINDOWS = 600
"""After so many, windows are long: a short trial has detail, and a day's traffic stays small."""
_LAST_RECORD_S = 1.0
MOST_UNSORTED = 2000
"""Sorting a whole window's durations at once would hold up the loop."""
_LOOK_AT_QUEUE_EVERY_S = 0.05

_open: set[Traffic] = set()


def flush_all() -> None:
    """For a process that is about to end."""
    if unwritten := list(_open):
        _open.difference_update(unwritten)
        for traffic in unwritten:
            traffic.write()
        if (engine := session.current) is not None:
            with contextlib.suppress(OSError, RayError):
                engine.sync_history(_LAST_RECORD_S)


class Traffic:
    def __init__(self, app: str, deployment: str) -> None:
        self.is_open = False
        self._names = {"application": app, "deployment": deployment}
        self._engine = session.current
        self._subject = f"serve-traffic/{uuid.uuid4().hex[:16]}"
        self._sequence = itertools.count()
        self._written = 0
        self._start = 0.0
        self._step_s = _SHORT_WINDOW_S
        self._totals: dict[str, int] = {}

    def open(self) -> None:
        now = time.time()
        self._step_s = _SHORT_WINDOW_S if self._written < _SHORT_WINDOWS else _LONG_WINDOW_S
        self._start, self.is_open = now - now % self._step_s, True
        _open.add(self)
        # A little late, since a timer that came early would open the same window again.
        delay_s = self._start + self._step_s - now + 0.002
        asyncio.get_running_loop().call_later(delay_s, self._end_window)

    def write(self) -> bool:
        """Record what has happened since the last time, and return whether anything has."""
        if (fields := self._take()) is None:
            return False
        now, self._written = time.time(), self._written + 1
        for name in fields.keys() & {"requests", "errors", "turned_away"}:
            self._totals[name] = self._totals.get(name, 0) + fields[name]
        # A handler that blocks the loop makes a window last for several steps.
        steps = max(1, round((now - self._start) / self._step_s))
        fields |= {"start": self._start, "step_s": self._step_s, "steps": steps}
        fields |= {**self._names, "totals": dict(self._totals)}
        event = LibraryEvent("serve.traffic", self._subject, next(self._sequence), now, fields)
        if self._engine is not None and self._engine is session.current:
            with contextlib.suppress(OSError, RayError):  # The session may be ending.
                self._engine.record([event])
        return True

    def _take(self) -> dict[str, Any] | None:
        raise NotImplementedError

    def _end_window(self) -> None:
        if self.write():
            self.open()
        else:
            self.is_open = False
            _open.discard(self)


class ReplicaTraffic(Traffic):
    """Its owner writes to the attributes, since a method would cost each request more."""

    def __init__(self, app: str, deployment: str) -> None:
        super().__init__(app, deployment)
        self.seconds: list[float] = []
        """How long each call took that has ended since `sort_seconds`."""
        self._buckets: Counter[int] = Counter()
        self.errors = 0
        self.running = 0
        self.busy_s = 0.0
        """All calls' ends less their starts. The time for each running call completes it."""
        self._busy_told_s = 0.0

    def all_busy_s(self) -> float:
        return self.busy_s + self.running * time.perf_counter()

    def sort_seconds(self) -> None:
        seconds, self.seconds = self.seconds, []
        self._buckets.update(dict(durations.into_buckets(seconds)))

    def _take(self) -> dict[str, Any] | None:
        self.sort_seconds()
        if not self._buckets and not self.running:
            return None
        buckets, errors, self._buckets, self.errors = self._buckets, self.errors, Counter(), 0
        before, self._busy_told_s = self._busy_told_s, self.all_busy_s()
        return {
            "requests": buckets.total(),
            "errors": errors,
            "running_s": round(self._busy_told_s - before, 6),
            "durations": list(buckets.items()),
        }


class RouterTraffic(Traffic):
    """It hears only of calls that wait or fail, so the others cost nothing."""

    _flushed_with: object = None

    def __init__(self, app: str, deployment: str, queued: Callable[[], int]) -> None:
        super().__init__(app, deployment)
        self._queued = queued
        self._looks = Deferred(self._look, _LOOK_AT_QUEUE_EVERY_S)
        self._looked_at = self._queued_s = 0.0
        self._most_queued = self._turned_away = 0
        if RouterTraffic._flushed_with is not self._engine:
            RouterTraffic._flushed_with = self._engine
            session.before_shutdown(flush_all)

    def enqueued(self, size: int) -> None:
        if size > self._most_queued:
            self._most_queued = size
        if not self._looks.is_armed:
            self._looked_at = time.monotonic()
            self._looks.arm()
            if not self.is_open:
                self.open()

    def turn_away(self) -> None:
        """A call has failed without an answer from a replica."""
        self._turned_away += 1
        if not self.is_open:
            self.open()

    def _look(self) -> bool:
        size, before, self._looked_at = self._queued(), self._looked_at, time.monotonic()
        self._queued_s += size * (self._looked_at - before)
        return size > 0

    def _take(self) -> dict[str, Any] | None:
        if not self._most_queued and not self._turned_away:
            return None
        fields = {
            "queued_s": round(self._queued_s, 6),
            "most_queued": self._most_queued,
            "turned_away": self._turned_away,
        }
        self._queued_s, self._most_queued, self._turned_away = 0.0, self._queued(), 0
        return fields
