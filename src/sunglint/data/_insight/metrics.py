"""Data's Prometheus metrics. Series go by a dataset's name, so that epochs add no new ones."""

from __future__ import annotations

import threading
from collections import Counter
from typing import NamedTuple

from sunglint.data._execution.figures import ExecutionFigures
from sunglint.metrics.definition import Definition
from sunglint.util import metrics

_TAGS = ("dataset", "operator")

BY_FIGURE = {
    figure: Definition(f"data_{name}", kind, unit, description, _TAGS)  # type: ignore[arg-type]
    for figure, name, kind, unit, description in [
        ("rows_in", "input_rows", "counter", "count", "Rows that an operator has taken."),
        ("rows_out", "output_rows", "counter", "count", "Rows that an operator has given."),
        ("bytes_out", "output_bytes", "counter", "bytes", "Bytes that an operator has given."),
        ("tasks_done", "tasks_finished", "counter", "count", "An operator's finished tasks."),
        ("retries", "task_retries", "counter", "count", "Inputs that were tried again."),
        ("busy_s", "busy_seconds", "counter", "seconds", "Time in an operator's finished tasks."),
        ("held_back_s", "held_back_seconds", "counter", "seconds", "Time waiting for a reader."),
        ("tasks_in_flight", "tasks_in_flight", "gauge", "count", "Tasks submitted and unfinished."),
        ("actors", "actors", "gauge", "count", "The size of an operator's pool."),
        ("held_bytes", "current_bytes", "gauge", "bytes", "Output that has not been taken yet."),
    ]
}
"""Keyed by the field of `OperatorFigures` that each one follows."""

_INSTRUMENTS = {
    figure: (metrics.Counter if each.kind == "counter" else metrics.Gauge)(
        each.name, each.description, each.tag_keys
    )
    for figure, each in BY_FIGURE.items()
}


class _Series(NamedTuple):
    figure: str
    dataset: str
    operator: str


_levels: dict[_Series, float] = {}
"""The gauges' values: sums over this process's executions, which may share a name."""
_levels_lock = threading.RLock()


class Exporter:
    """Exports what has changed in one execution's figures."""

    def __init__(self) -> None:
        self._exported: dict[_Series, float] = {}

    def update(self, figures: ExecutionFigures) -> None:
        now: Counter[_Series] = Counter()
        for operator in figures.operators:
            for figure, definition in BY_FIGURE.items():
                ended = definition.kind == "gauge" and figures.state != "RUNNING"
                series = _Series(figure, figures.name or "unnamed", operator.name)
                now[series] += 0 if ended else getattr(operator, figure)
        for series, value in now.items():
            if change := value - self._exported.get(series, 0):
                self._exported[series] = value
                _export(series, change)


def _export(series: _Series, change: float) -> None:
    instrument = _INSTRUMENTS[series.figure]
    tags = {"dataset": series.dataset, "operator": series.operator}
    if isinstance(instrument, metrics.Gauge):
        with _levels_lock:
            if level := _levels.pop(series, 0) + change:
                _levels[series] = level
            instrument.set(level, tags)
    elif change > 0:
        instrument.inc(change, tags)
