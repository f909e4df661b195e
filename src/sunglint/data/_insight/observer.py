"""Follows one execution, and records it in the history."""

from __future__ import annotations

import time

from sunglint.data._execution.figures import Snapshot
from sunglint.data._execution.submitter import Submitter
from sunglint.history.events import LibraryEvent


class Observer:
    def __init__(self, snapshot: Snapshot, submitter: Submitter) -> None:
        self._snapshot = snapshot
        self._submitter = submitter
        self._record(0)

    def tick(self) -> None:
        pass

    def end(self) -> None:
        self._record(1)

    def _record(self, sequence: int) -> None:
        if self._submitter.connected:
            figures = self._snapshot()
            fields = {
                "state": figures.state,
                "error": figures.error,
                "label_selector": figures.label_selector,
                "operators": [{"name": o.name, "rows": o.rows_out} for o in figures.operators],
            }
            event = LibraryEvent("data.state", figures.id, sequence, time.time(), fields)
            self._submitter.engine.record([event])
