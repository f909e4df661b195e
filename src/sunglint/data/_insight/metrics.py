"""Turns an execution's figures into Data's Prometheus metrics."""

from __future__ import annotations

import threading
from collections import Counter
from typing import NamedTuple

from sunglint.data._execution.figures import ExecutionFigures
from sunglint.metrics.definitions import data as metric
from sunglint.util import metrics

BY_FIGURE = {
    "rows_in": metric.ROWS_IN,
    "rows_out": metric.ROWS_OUT,
    "bytes_out": metric.BYTES_OUT,
    "tasks_done": metric.TASKS_DONE,
    "retries": metric.RETRIES,
    "busy_s": metric.BUSY_TIME,
    "held_back_s": metric.HELD_BACK_TIME,
    "tasks_in_flight": metric.TASKS_IN_FLIGHT,
    "actors": metric.ACTORS,
    "held_bytes": metric.HELD_BYTES,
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
    tags = {metric.DATASET: series.dataset, metric.OPERATOR: series.operator}
    if isinstance(instrument, metrics.Gauge):
        with _levels_lock:
            if level := _levels.pop(series, 0) + change:
                _levels[series] = level
            instrument.set(level, tags)
    elif change > 0:
        instrument.inc(change, tags)
