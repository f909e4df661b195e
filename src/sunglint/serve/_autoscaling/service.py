"""The controller's autoscaler: hands each report and view to its deployment's scaler."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Sequence

from sunglint.core import session
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import RayError
from sunglint.metrics.definitions import serve as definitions
from sunglint.serve._autoscaling.custom import CustomPolicy
from sunglint.serve._autoscaling.intake import Intake
from sunglint.serve._autoscaling.reports import RUNNING, Receipt, Report
from sunglint.serve._autoscaling.scaler import Record, Scale, Scaler
from sunglint.serve._control.view import DeploymentView
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._telemetry.measure import is_exported, measure


class Autoscaler:
    """It lives on the controller's loop, and calls `scale` only from callbacks of its own."""

    def __init__(self, scale: Scale, record: Record) -> None:
        self._scale, self._record = scale, record
        self._life = uuid.uuid4().hex
        self._intake = Intake(session.engine().identity().node_id)
        self._scalers: dict[tuple[str, str], Scaler] = {}
        self._customs: dict[str, list[CustomPolicy]] = {}
        self._lifelines: dict[str, asyncio.Task[None]] = {}
        self._attending: dict[str, asyncio.Event] = {}
        self._alive: set[str] = set()
        self._replica_reporters: dict[str, str] = {}
        """By replica, since replicas have no lifelines: the views tell of their ends."""

    def observe(self, views: Sequence[DeploymentView]) -> None:
        """Take the present state of all deployments."""
        self._dismiss_dead_replicas(views)
        scaled = {
            (view.app.name, view.spec.name): view
            for view in views
            if view.spec.autoscaling_config is not None
        }
        redeployed = set()
        for key in self._scalers.keys() - scaled.keys():
            gone = self._scalers.pop(key)
            gone.close()
            # Should the deployment come back at once, it must hear of the calls that still wait.
            for reporter in gone.load.reporters():
                self._dismiss(reporter)
            redeployed.add(key[0])
        for key, view in scaled.items():
            scaler = self._scalers.get(key)
            if scaler is None:
                scaler = self._scalers[key] = Scaler(view, self._scale, self._record)
                redeployed.add(view.app.name)
            elif view.app.version != scaler.view.app.version:
                scaler.configure(view)
                redeployed.add(view.app.name)
            elif view == scaler.view:
                continue
            scaler.see(view)
        for app in redeployed:
            self._restart_custom_policies(app)

    def report(self, report: Report) -> Receipt:
        now, reporter, unknown = time.monotonic(), report.reporter, []
        if report.replica in self._alive:
            self._replica_reporters[report.replica] = reporter
        elif report.replica is not None:
            self._give_up(reporter)  # If it lives, as in a deleted deployment, it sends a lifeline.
        if not (is_dead := self._intake.is_dead(reporter)):
            self._watch(reporter, report.lifeline)
            offset = self._intake.offset(report, now)
            for load in report.loads:
                if RUNNING in load.counts and reporter not in self._lifelines:
                    self._replica_reporters[load.source] = reporter
                scaler = self._scalers.get((load.app, load.deployment))
                if scaler and scaler.load.take(load, reporter, report.number, offset, now):
                    scaler.stir()
                    if is_exported():
                        _measure_delay(
                            scaler, RUNNING in load.counts, now - report.sent_at - offset
                        )
                else:
                    unknown.append(load.source)
        return Receipt(self._life, self._intake.pause_s(reporter, now), unknown, is_dead)

    async def attend(self, reporter: str, life: str, lifeline: Sequence[ObjectRef[None]]) -> None:
        """Return when the reporter should say everything again, as to a restarted controller."""
        self._watch(reporter, lifeline)
        if life == self._life and not self._intake.is_dead(reporter):
            await self._attending.setdefault(reporter, asyncio.Event()).wait()

    def error(self, app: str, deployment: str) -> str | None:
        scaler = self._scalers.get((app, deployment))
        return None if scaler is None else scaler.error()

    def close(self) -> None:
        self.observe([])

    def _restart_custom_policies(self, app: str) -> None:
        for custom in self._customs.pop(app, ()):
            custom.stop()
        scalers = [scaler for key, scaler in self._scalers.items() if key[0] == app]
        together = [scaler for scaler in scalers if scaler.follows_app]
        groups = [together] if together else [[scaler] for scaler in scalers]
        for group in groups:
            if (policy := group[0].custom) is not None:
                custom = CustomPolicy(policy, group, for_app=bool(together))
                self._customs.setdefault(app, []).append(custom)

    def _watch(self, reporter: str, lifeline: Sequence[ObjectRef[None]]) -> None:
        if lifeline and reporter not in self._lifelines:
            self._lifelines[reporter] = spawn(self._outlive(reporter, lifeline[0]))

    async def _outlive(self, reporter: str, lifeline: ObjectRef[None]) -> None:
        with contextlib.suppress(RayError):
            await lifeline
        del self._lifelines[reporter]
        self._give_up(reporter)

    def _give_up(self, reporter: str) -> None:
        self._intake.bury(reporter)
        self._dismiss(reporter)
        for scaler in self._scalers.values():
            if scaler.load.forget_reporter(reporter, time.monotonic()):
                scaler.stir()

    def _dismiss_dead_replicas(self, views: Sequence[DeploymentView]) -> None:
        self._alive = {
            each for view in views for each in (*view.ready, *view.starting, *view.leaving)
        }
        for replica in self._replica_reporters.keys() - self._alive:
            self._give_up(self._replica_reporters.pop(replica))

    def _dismiss(self, reporter: str) -> None:
        """End its pending call. If it lives, it will say everything again."""
        if attending := self._attending.pop(reporter, None):
            attending.set()


def _measure_delay(scaler: Scaler, from_replica: bool, delay_s: float) -> None:
    delay = definitions.REPLICA_METRICS_DELAY if from_replica else definitions.HANDLE_METRICS_DELAY
    measure(delay, 1000 * delay_s, **scaler.id._tags())
