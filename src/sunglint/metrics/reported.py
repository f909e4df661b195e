"""The sum of what processes have reported. Pure.

Counters and histograms are totals over all processes, living or dead, so they never fall. A gauge
belongs to one process, and goes with it.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Set

from msgspec import Struct

from sunglint.history.events import (
    Event,
    JobState,
    MetricReport,
    MetricSeries,
    NodeState,
    WorkerState,
    hex_id,
)
from sunglint.metrics.samples import Family, Labels

MOST_SERIES = 100_000

_SUFFIXES = {
    "counter": ("", "_total"),
    "gauge": ("",),
    "histogram": ("", "_bucket", "_count", "_sum"),
}
_OWN_LABELS = {
    "counter": ("SessionName",),
    "gauge": ("SessionName", "WorkerId"),
    "histogram": ("SessionName", "le"),
}


class _Metric(Struct):
    first: MetricSeries
    series: dict[Labels, MetricSeries]


class _Process(Struct):
    job_id: str
    node_id: str
    sequence: int = 0
    gauges: set[tuple[str, Labels]] = set()


class Reported:
    """Owned by one thread."""

    def __init__(self, reserved_names: Set[str]) -> None:
        self.refused = 0
        """Measurements that clashed with another metric, or came past `MOST_SERIES`."""
        self._taken_names = set(reserved_names)
        self._metrics: dict[str, _Metric] = {}
        self._series_count = 0
        self._processes: dict[str, _Process] = {}
        self._known_workers: set[str] = set()
        self._ended: set[tuple[str, str]] = set()

    def add(self, event: Event) -> None:
        if isinstance(event, MetricReport):
            process = self._processes.setdefault(
                event.worker_id, _Process(event.job_id, event.node_id)
            )
            if event.sequence > process.sequence:
                process.sequence = event.sequence
                for series in event.series:
                    self._merge(event.worker_id, process, series)
                self._drop_gauges_if_dead(event.worker_id)
        elif isinstance(event, WorkerState):
            self._known_workers.add(worker_id := hex_id(event.worker_id))
            if not event.is_alive:
                self._ended.add(("worker", worker_id))
                self._drop_gauges_if_dead(worker_id)
        elif isinstance(event, JobState) and event.status != "RUNNING":
            self._end("job", hex_id(event.job_id))
        elif isinstance(event, NodeState) and event.state == "DEAD":
            self._end("node", hex_id(event.node_id))

    def families(self) -> Iterator[Family]:
        for name, metric in self._metrics.items():
            samples = [each for item in metric.series.items() for each in _samples(*item)]
            if samples:
                yield Family(name, metric.first.kind, metric.first.description, samples)

    def _merge(self, worker_id: str, process: _Process, change: MetricSeries) -> None:
        name = "ray_" + change.name.replace(":", "_")
        # To Prometheus, an empty label and an absent one are the same series.
        tags = {_label_name(key, change.kind): text for key, text in change.tags.items() if text}
        if change.kind == "gauge":
            tags["WorkerId"] = worker_id
        elif change.kind == "counter":
            name = name.removesuffix("_total")
        labels = tuple(sorted(tags.items()))
        metric = self._metrics.get(name) or self._claim(name, change)
        known = metric.series.get(labels) if metric else None
        if (
            metric is None
            or metric.first.kind != change.kind
            or (known is None and self._series_count >= MOST_SERIES)
            or (known is not None and known.boundaries != change.boundaries)
        ):
            self.refused += 1
        elif known is None or change.kind == "gauge":
            metric.series[labels] = change
            self._series_count += known is None
            if change.kind == "gauge":
                process.gauges.add((name, labels))
        else:
            known.value += change.value
            known.bucket_counts = [
                sum(pair) for pair in zip(known.bucket_counts, change.bucket_counts, strict=True)
            ]

    def _claim(self, name: str, first: MetricSeries) -> _Metric | None:
        # Prometheus rejects a whole scrape in which two metrics yield the same sample name.
        names = {name + suffix for suffix in _SUFFIXES[first.kind]}
        if names & self._taken_names or self._series_count >= MOST_SERIES:
            return None
        self._taken_names |= names
        return self._metrics.setdefault(name, _Metric(first, {}))

    def _end(self, kind: str, identifier: str) -> None:
        self._ended.add((kind, identifier))
        for worker_id in self._processes:
            self._drop_gauges_if_dead(worker_id)

    def _drop_gauges_if_dead(self, worker_id: str) -> None:
        process = self._processes.get(worker_id)
        if process is None or not process.gauges:
            return
        # A detached actor outlives its job. A driver, which has no worker's record, does not.
        is_driver = worker_id not in self._known_workers
        if (
            ("worker", worker_id) in self._ended
            or ("node", process.node_id) in self._ended
            or (is_driver and ("job", process.job_id) in self._ended)
        ):
            for name, labels in process.gauges:
                del self._metrics[name].series[labels]
            self._series_count -= len(process.gauges)
            process.gauges.clear()


def _label_name(key: str, kind: str) -> str:
    name = re.sub(r"[^a-zA-Z0-9_]", "_", key)
    return (
        name if re.match(r"_?[a-zA-Z]", name) and name not in _OWN_LABELS[kind] else f"tag_{name}"
    )


def _samples(labels: Labels, series: MetricSeries) -> Iterator[tuple[str, Labels, float]]:
    if series.kind != "histogram":
        yield "_total" if series.kind == "counter" else "", labels, series.value
        return
    bounds = [*map(repr, series.boundaries), "+Inf"]
    for bound, count in zip(bounds, itertools.accumulate(series.bucket_counts), strict=True):
        yield "_bucket", (*labels, ("le", bound)), count
    yield "_count", labels, sum(series.bucket_counts)
    yield "_sum", labels, series.value
