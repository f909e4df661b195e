"""A deployment's load and scaling decisions as events in the history, written and read back."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from sunglint.serve._autoscaling.load import ONGOING, DeploymentLoad
from sunglint.serve._autoscaling.reports import QUEUED
from sunglint.serve._autoscaling.series import StepSeries

if TYPE_CHECKING:
    from sunglint.history.reader import History

DECISION = "serve.autoscaling"
LOAD = "serve.load"
WRITE_EVERY_S = 5.0

_STEP_S = 1.0
_COLUMNS = ("running", "queued", "peak", "replicas", "arrivals", "finished", "rejected")


class Interval(NamedTuple):
    start: float
    length_s: float
    running: float
    queued: float
    peak: float
    """The most requests that were running or queued at once."""
    replicas: float
    arrivals: int
    finished: int
    rejected: int


class RecordedLoad(NamedTuple):
    intervals: list[Interval]
    """In order. Those without any request are absent."""
    config: dict[str, Any]
    max_ongoing_requests: int
    startup_s: float | None


class LoadJournal:
    """Turns a deployment's load into a row for each second. Pure."""

    def __init__(self, load: DeploymentLoad) -> None:
        self._replicas = StepSeries([load.now], [0])
        self._load = load
        self._written_until = load.now
        self._present = 0
        """The requests that have arrived, by the rows so far, and have not left."""

    def count_replicas(self, count: int, now: float) -> None:
        self._replicas.set(now, count)
        self._replicas.prune(now - self._load.store.keep_s)

    def skip_idle_time(self, now: float) -> None:
        self._written_until = max(self._written_until, now - _STEP_S)
        self._present = 0

    def rows(self, now: float, *, last: bool) -> dict[str, Any] | None:
        """An event's fields for the seconds since the last call, if any of them had requests.

        The latest second waits for the next call, since not every source has reported it yet.
        """
        start = max(self._written_until, now - self._load.store.keep_s)
        steps = (now - start) / _STEP_S
        count = math.ceil(steps) if last else max(0, math.floor(steps) - 1)
        rows = [self._row(start + step * _STEP_S, now) for step in range(count)]
        self._written_until = start + count * _STEP_S
        if not any(row.peak or row.arrivals or row.finished for row in rows):
            return None
        finished = sum(row.finished for row in rows)
        busy_s = sum(row.running for row in rows) * _STEP_S
        return {
            "start": start,
            "step_s": _STEP_S,
            **{name: [getattr(row, name) for row in rows] for name in _COLUMNS},
            "service_s": round(busy_s / finished, 6) if finished else None,
        }

    def _row(self, start: float, now: float) -> Interval:
        load, end = self._load, start + _STEP_S
        ongoing, queued = load.store.total(ONGOING, now), load.store.total(QUEUED, now)
        finished = round(load.finishes.between(start, end))
        rejected = round(load.rejections.between(start, end))
        # Counting arrivals would cost each request something, and they follow from the rest.
        admitted = max(0, round(ongoing.at(end) or 0) - self._present + finished)
        self._present += admitted - finished
        waiting = queued.mean(start, end) or 0
        return Interval(
            start,
            _STEP_S,
            running=round(max(0, (ongoing.mean(start, end) or 0) - waiting), 4),
            queued=round(waiting, 4),
            peak=round(ongoing.max(start, end) or 0),
            replicas=round(self._replicas.mean(start, end) or 0, 2),
            arrivals=admitted + rejected,
            finished=finished,
            rejected=rejected,
        )


def recorded_load(history: History, app: str) -> dict[str, RecordedLoad]:
    """The load of each autoscaled deployment of `app`, with the settings that it had last."""
    found: dict[str, RecordedLoad] = {}
    for _, fields in events(history, LOAD, app):
        name, step_s = fields["deployment"], fields["step_s"]
        intervals = found[name].intervals if name in found else []
        for step, row in enumerate(zip(*(fields[column] for column in _COLUMNS), strict=True)):
            interval = Interval(fields["start"] + step * step_s, step_s, *row)
            if interval.peak or interval.arrivals or interval.finished:
                intervals.append(interval)
        settings = fields["config"], fields["max_ongoing_requests"], fields["startup_s"]
        found[name] = RecordedLoad(intervals, *settings)
    return found


def events(history: History, kind: str, app: str) -> Iterator[tuple[float, dict[str, Any]]]:
    query = "SELECT at, fields FROM library_events WHERE subject = ? AND kind = ? ORDER BY sequence"
    for at, fields in history.execute(query, (f"serve/{app}", kind)):
        yield at, json.loads(fields)
