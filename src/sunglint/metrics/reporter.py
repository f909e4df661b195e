"""Gathers one process's measurements, and reports what has changed."""

from __future__ import annotations

import atexit
import bisect
import os
import threading
import time
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from sunglint.history.events import MetricSeries

_PAUSE_S = 0.1
"""A change is reported at once, unless a report went out this recently."""


_open: set[Reporter] = set()


def flush_all() -> None:
    """Report what is still waiting. An engine calls this where a worker exits without `atexit`."""
    for reporter in list(_open):
        reporter.flush()


atexit.register(flush_all)
os.register_at_fork(after_in_child=_open.clear)


class Instrument(Struct, frozen=True, cache_hash=True):
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    description: str
    boundaries: tuple[float, ...] = ()


class Reporter:
    """Thread-safe. Its thread sleeps until something changes."""

    def __init__(self, report: Callable[[int, list[MetricSeries]], None]) -> None:
        """`report` takes a rising sequence number and the changes."""
        self._report = report
        self._changes: dict[tuple[Instrument, frozenset[tuple[str, str]]], MetricSeries] = {}
        # Re-entrant, because a signal handler or a `__del__` may measure something too.
        self._changed = threading.Condition(threading.RLock())
        self._reporting = threading.Lock()
        self._sequence = 0
        self._is_closed = False
        _open.add(self)
        threading.Thread(target=self._run, name="sunglint-metrics", daemon=True).start()

    def measure(self, instrument: Instrument, tags: dict[str, str], *values: float) -> None:
        key = (instrument, frozenset(tags.items()))
        with self._changed:
            series = self._changes.get(key)
            if series is None:
                labels = {_sendable(name): _sendable(text) for name, text in tags.items()}
                series = self._changes[key] = MetricSeries(
                    instrument.kind, instrument.name, _sendable(instrument.description), labels, 0.0
                )
                if instrument.kind == "histogram":
                    series.boundaries = list(instrument.boundaries)
                    series.bucket_counts = [0] * (len(instrument.boundaries) + 1)
                self._changed.notify()
            series.value = values[-1] if instrument.kind == "gauge" else series.value + sum(values)
            if instrument.kind == "histogram":
                counts, boundaries = series.bucket_counts, instrument.boundaries
                for value in values:
                    counts[bisect.bisect_left(boundaries, value)] += 1

    def flush(self) -> None:
        with self._reporting:
            with self._changed:
                changes, self._changes = self._changes, {}
            if changes:
                self._sequence += 1
                self._report(self._sequence, list(changes.values()))

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self.flush()
        _open.discard(self)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._changes or self._is_closed)
                if self._is_closed:
                    return
            self.flush()
            time.sleep(_PAUSE_S)


def _sendable(text: str) -> str:
    """Spell out lone surrogates, which the name of a file may hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
