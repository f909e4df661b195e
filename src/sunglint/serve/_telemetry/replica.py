"""What a replica measures and logs of its calls."""

from __future__ import annotations

from collections import Counter, defaultdict
from time import perf_counter

from sunglint.metrics.reporter import flush_all
from sunglint.serve._definition.settings import LoggingConfig
from sunglint.serve._ids import ReplicaID
from sunglint.serve._telemetry import definitions, logs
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
        self._running = 0
        self._ended: list[Access] = []
        self._errors: Counter[tuple[str, str]] = Counter()
        self._later = Deferred(self._report)
        self._window = Deferred(self._end_window, _UTILIZATION_WINDOW_S)
        self._window_start = 0.0
        self._busy_s = 0.0
        """The window's ends less its starts. Adding the time for each running call completes it."""

    def configure(self, config: LoggingConfig | None) -> None:
        self._report()
        self._log = logs.configure(config, "replica", self._replica)
        self._is_on = self._is_exported or self._log.takes_accesses

    def began(self) -> float:
        now = perf_counter()
        if self._is_exported:
            self._running += 1
            self._busy_s -= now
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
        if not self._is_on:
            return
        now = perf_counter()
        self._ended.append((started, now, request_id, route, method, target, status))
        self._later.arm()
        if self._is_exported:
            self._running -= 1
            self._busy_s += now
            if error is not None:
                self._errors[route, type(error).__name__] += 1

    def flush(self) -> None:
        """For a process that is about to be killed."""
        self._report()
        flush_all()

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
        measure(definitions.PROCESSING, self._running, **self._tags)

    def _end_window(self) -> bool:
        now = perf_counter()
        busy_s = self._busy_s + self._running * now
        share = busy_s / (self.slots * (now - self._window_start))
        measure(definitions.UTILIZATION, min(100.0, 100 * share), **self._tags)
        self._window_start, self._busy_s = now, -self._running * now
        return busy_s > 0 or self._running > 0
