"""What an HTTP ingress measures and logs."""

from __future__ import annotations

from collections import defaultdict
from time import perf_counter

from sunglint.core import session
from sunglint.core.cluster import get_node_ip_address
from sunglint.metrics.definitions import serve as definitions
from sunglint.metrics.reporter import flush_all
from sunglint.serve._definition.settings import LoggingConfig
from sunglint.serve._telemetry import logs, traffic
from sunglint.serve._telemetry.deferred import Deferred
from sunglint.serve._telemetry.log_lines import Access
from sunglint.serve._telemetry.measure import is_exported, measure, measure_all

_METHODS = frozenset(
    ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "CONNECT", "TRACE", "WS")
)
"""A client may send any word as its method, and must not make a series of each."""


class IngressTelemetry:
    def __init__(self, config: LoggingConfig | None) -> None:
        node_id, address = session.engine().identity().node_id, get_node_ip_address()
        self._node = {"node_id": node_id, "node_ip_address": address}
        self._is_exported = is_exported()
        self._ongoing = 0
        self._ended: list[tuple[Access, str, str]] = []
        self._later = Deferred(self._report)
        self.configure(config)

    def configure(self, config: LoggingConfig | None) -> None:
        self._log = logs.configure(config, "proxy", self._node["node_ip_address"])
        self._is_on = self._is_exported or self._log.takes_accesses

    def began(self) -> float:
        self._ongoing += 1
        if self._is_exported:
            self._later.arm()
        return perf_counter()

    def ended(
        self,
        started: float,
        request_id: str,
        method: str,
        path: str,
        route: str,
        app: str,
        deployment: str,
        status: int,
    ) -> None:
        self._ongoing -= 1
        if self._is_on:
            access = (started, perf_counter(), request_id, route, method, path, status)
            self._ended.append((access, app, deployment))
            self._later.arm()

    def flush(self) -> None:
        """For a process that is about to be killed."""
        self._report()
        flush_all()
        traffic.flush_all()

    def _report(self) -> bool:
        ended, self._ended = self._ended, []
        self._log.write_accesses([each[0] for each in ended])
        if self._is_exported:
            _measure(ended)
            measure(definitions.HTTP_ONGOING, self._ongoing, **self._node)
        return False


def _measure(ended: list[tuple[Access, str, str]]) -> None:
    groups: dict[tuple[str, str, str, str, int | str], list[float]] = defaultdict(list)
    for (start, end, _, route, method, _, status), app, deployment in ended:
        groups[route, method, app, deployment, status].append((end - start) * 1000)
    for (route, method, app, deployment, status), latencies in groups.items():
        tags = {"route": route, "method": method if method in _METHODS else "OTHER"}
        tags["application"] = app
        count, code = len(latencies), str(status)
        measure(definitions.HTTP_REQUESTS, count, status_code=code, **tags)
        measure_all(definitions.HTTP_LATENCY, latencies, status_code=code, **tags)
        if _is_error(int(status)):
            measure(definitions.HTTP_ERRORS, count, error_code=code, **tags)
            if deployment:
                tags["deployment"] = deployment
                measure(definitions.DEPLOYMENT_HTTP_ERRORS, count, error_code=code, **tags)


def _is_error(status: int) -> bool:
    """A WebSocket's status is its close code, of which 1000 and 1001 are the orderly ones."""
    return status >= 400 and status not in (1000, 1001)
