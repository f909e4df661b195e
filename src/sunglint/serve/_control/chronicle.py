"""Passes the controller's records on to the history, the metrics and the log."""

from __future__ import annotations

import itertools
import logging
import time
from collections.abc import Iterable, Sequence
from typing import Any

from sunglint.core.engine import Engine
from sunglint.history.events import LibraryEvent
from sunglint.metrics.definitions import serve as definitions
from sunglint.serve._control.messages import Record
from sunglint.serve._control.view import DeploymentView
from sunglint.serve._telemetry.measure import measure

logger = logging.getLogger("sunglint.serve")


class Chronicle:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # From the clock, so that a later controller's events follow these and replace none.
        self._sequence = itertools.count(time.time_ns() // 1000)
        self._since: dict[str, float] = {}
        """When each replica that is starting or stopping began to."""
        self._ready: dict[tuple[str, str], int] = {}

    def write(self, records: Sequence[Record]) -> None:
        now, events = time.time(), []
        for record in records:
            fields = {"application": record.app, **record.fields}
            subject = f"serve/{record.app}"
            events.append(LibraryEvent(record.kind, subject, next(self._sequence), now, fields))
            self._measure(record.kind, fields, now)
        if events:
            self._engine.record(events)

    def count_ready(self, views: Iterable[DeploymentView]) -> None:
        ready = {(view.app.name, view.spec.name): len(view.ready) for view in views}
        for (app, name), count in (dict.fromkeys(self._ready, 0) | ready).items():
            if self._ready.get((app, name)) != count:
                measure(definitions.REPLICA_HEALTHY, count, application=app, deployment=name)
        self._ready = ready

    def _measure(self, kind: str, fields: dict[str, Any], now: float) -> None:
        tags = {name: fields[name] for name in ("application", "deployment") if name in fields}
        if kind == "serve.application":
            code = definitions.APPLICATION_STATUS_CODES.get(fields["status"], 0)
            measure(definitions.APPLICATION_STATUS, code, **tags)
            if fields["status"] == "UNHEALTHY":
                logger.warning("Application %r: %s", fields["application"], fields["message"])
        elif kind == "serve.deployment":
            code = definitions.DEPLOYMENT_STATUS_CODES.get(fields["status"], 0)
            measure(definitions.DEPLOYMENT_STATUS, code, **tags)
        elif kind == "serve.replica":
            state, replica_id = fields["state"], fields["replica"]
            if fields.get("unhealthy"):
                measure(definitions.HEALTH_CHECK_FAILURES, 1, **tags)
            if state in ("PENDING", "STOPPING"):
                self._since[replica_id] = now
            elif state in ("STANDBY", "STOPPED") and replica_id in self._since:
                starting = state == "STANDBY"
                metric = (
                    definitions.REPLICA_STARTUP_LATENCY
                    if starting
                    else definitions.REPLICA_SHUTDOWN_DURATION
                )
                measure(metric, 1000 * (now - self._since.pop(replica_id)), **tags)
