"""Follows one execution, and passes its figures to the history, the metrics and the screen."""

from __future__ import annotations

import itertools
import time
from typing import Any

from sunglint.core import uris
from sunglint.data._execution.figures import ExecutionFigures, Snapshot
from sunglint.data._execution.submitter import Submitter
from sunglint.data._insight.metrics import Exporter
from sunglint.data._insight.progress import Progress
from sunglint.data._insight.stats import slowest
from sunglint.history.events import LibraryEvent

_LOOK_EVERY_S = 0.1
_RECORD_EVERY_S = 1.0
_RECORD_GAP_SHARE = 0.05
"""Records grow further apart as an execution ages, so a day's work leaves only some hundreds."""


class Observer:
    def __init__(self, snapshot: Snapshot, submitter: Submitter) -> None:
        self._snapshot = snapshot
        self._submitter = submitter
        self._sequence = itertools.count()
        self._exporter = Exporter()
        self._progress = Progress() if submitter.context.enable_progress_bars else None
        self._next_look = time.monotonic() + _LOOK_EVERY_S
        self._next_record_s = _RECORD_EVERY_S
        self._record("data.state", snapshot())

    def tick(self) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + _LOOK_EVERY_S
        figures = self._snapshot()
        self._exporter.update(figures)
        if self._progress:
            self._progress.show(figures)
        if figures.wall_s >= self._next_record_s:
            gap_s = max(_RECORD_EVERY_S, figures.wall_s * _RECORD_GAP_SHARE)
            self._next_record_s = figures.wall_s + gap_s
            self._record("data.progress", figures)

    def end(self) -> None:
        figures = self._snapshot()
        self._record("data.state", figures)
        self._exporter.update(figures)
        if self._progress:
            self._progress.end(figures)

    def _record(self, kind: str, figures: ExecutionFigures) -> None:
        if not self._submitter.connected:
            return
        bottleneck, me = slowest(figures), self._submitter.engine.identity()
        fields: dict[str, Any] = vars(figures) | {
            "error": figures.error and uris.scrub(figures.error),
            "operators": [vars(operator) for operator in figures.operators],
            "slowest": bottleneck and bottleneck.name,
            # If that process is killed, the execution cannot record its own end.
            **({"worker_id": me.worker_id} if me.task_id or me.actor_id else {"job_id": me.job_id}),
        }
        event = LibraryEvent(kind, fields.pop("id"), next(self._sequence), time.time(), fields)
        self._submitter.engine.record([event])
