"""What a router measures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from sunglint.core import session
from sunglint.metrics.definitions import serve as definitions
from sunglint.serve._telemetry.deferred import Deferred
from sunglint.serve._telemetry.measure import is_exported, measure

Counts = Callable[[], tuple[int, int]]
"""Gives the calls that are queued, and those that are at replicas."""


def router_telemetry(app: str, deployment: str, counts: Counts) -> RouterTelemetry | None:
    return RouterTelemetry(app, deployment, counts) if is_exported() else None


class RouterTelemetry:
    def __init__(self, app: str, deployment: str, counts: Counts) -> None:
        me = session.engine().identity()
        self._tags = {
            "application": app,
            "deployment": deployment,
            # All of a process's handles share its router.
            "handle": me.worker_id,
            "actor_id": me.actor_id or "",
        }
        self._counts = counts
        self._requests: dict[str, int] = defaultdict(int)
        self._later = Deferred(self._report)

    def requested(self, route: str) -> None:
        self._requests[route] += 1
        self._later.arm()

    def _report(self) -> bool:
        for route, count in self._requests.items():
            measure(definitions.ROUTER_REQUESTS, count, route=route, **self._tags)
        self._requests.clear()
        queued, at_replicas = self._counts()
        measure(definitions.ROUTER_QUEUED, queued, **self._tags)
        measure(definitions.ROUTER_AT_REPLICAS, at_replicas, **self._tags)
        return bool(queued or at_replicas)
