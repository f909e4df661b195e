"""What a replica measures and logs of its calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from time import perf_counter

from sunglint.metrics.definitions import serve as definitions
from sunglint.metrics.reporter import flush_all
from sunglint.serve._definition.settings import LoggingConfig
from sunglint.serve._ids import ReplicaID
from sunglint.serve._telemetry import logs, traffic
from sunglint.serve._telemetry.deferred import Deferred
from sunglint.serve._telemetry.log_lines import Access
from sunglint.serve._telemetry.measure import is_exported, measure, measure_all

_UTILIZATION_WINDOW_S = 1.0


class ReplicaTelemetry:
    def __init__(self, replica: ReplicaID, slots: int) -> None:
        self.slots = slots
        self._replica = replica
        self._tags = replica._tags()
        self._log: logs.Log | None = None
        self._is_on = self._is_exported = is_exported()
        self._traffic = traffic.ReplicaTraffic(self._tags["application"], self._tags["deployment"])
        self._ended: list[Access] = []
        self._errors: Counter[tuple[str, str]] = Counter()
        self._later = Deferred(self._report)
        self._window = Deferred(self._end_window, _UTILIZATION_WINDOW_S)
        self._window_start = 0.0
        self._busy_before_s = 0.0

    def configure(self, config: LoggingConfig | None) -> None:
        self._report()
        self._log = logs.configure(config, "replica", self._replica)
        self._is_on = self._is_exported or self._log.takes_accesses

    def began(self) -> float:
        now, tally = perf_counter(), self._traffic
        tally.running += 1
        tally.busy_s -= now
        if not tally.is_open:
            tally.open()
        if self._is_exported:
            self._later.arm()
            if not self._window.is_armed:
                self._window_start = now
                self._window.arm()
        return now

    def ended(
        self,
        started: float,
        request_id: str,
        route: str,
        method: str,
        target: str,
        status: int | str,
        error: BaseException | None,
    ) -> None:
        now, tally = perf_counter(), self._traffic
        tally.running -= 1
        tally.busy_s += now
        tally.seconds.append(now - started)
        if len(tally.seconds) >= traffic.MOST_UNSORTED:
            tally.sort_seconds()
        if error is not None or (type(status) is int and 500 <= status < 600):
            tally.errors += 1
        if not self._is_on:
            return
        self._ended.append((started, now, request_id, route, method, target, status))
        self._later.arm()
        if self._is_exported and error is not None:
            self._errors[route, type(error).__name__] += 1

    def flush(self) -> None:
        """For a process that is about to be killed."""
        self._report()
        flush_all()
        traffic.flush_all()

    def _report(self) -> bool:
        ended, self._ended = self._ended, []
        if self._log:
            self._log.write_accesses(ended)
        if self._is_exported:
            self._measure(ended)
        return False

    def _measure(self, ended: list[Access]) -> None:
        by_route: dict[str, list[float]] = defaultdict(list)
        for start, end, _, route, _, _, _ in ended:
            by_route[route].append((end - start) * 1000)
        successes = {route: len(latencies) for route, latencies in by_route.items()}
        for (route, kind), count in self._errors.items():
            successes[route] -= count
            measure(definitions.ERRORS, count, route=route, exception_type=kind, **self._tags)
        self._errors.clear()
        for route, latencies in by_route.items():
            measure(definitions.REQUESTS, successes[route], route=route, **self._tags)
            measure_all(definitions.PROCESSING_LATENCY, latencies, route=route, **self._tags)
        measure(definitions.PROCESSING, self._traffic.running, **self._tags)

    def _end_window(self) -> bool:
        now, before = perf_counter(), self._busy_before_s
        self._busy_before_s = self._traffic.all_busy_s()
        busy_s = self._busy_before_s - before
        share = busy_s / (self.slots * (now - self._window_start))
        measure(definitions.UTILIZATION, min(100.0, 100 * share), **self._tags)
        self._window_start = now
        return busy_s > 0 or self._traffic.running > 0
