"""The actor that programs call to deploy, to delete and to ask. No request passes through it.

If its process dies, the engine restarts it and repeats the calls that were pending. So each method
here can be called twice to the same effect.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from sunglint.core import session
from sunglint.core.spelling import suggestion
from sunglint.serve._control import messages as m
from sunglint.serve._control.status import overview
from sunglint.serve._control.supervisor import Supervisor
from sunglint.serve._definition.settings import HTTPOptions, LoggingConfig, ProxyLocation
from sunglint.serve._definition.specs import AppSpec
from sunglint.serve._routing.table import Table
from sunglint.serve._telemetry import logs
from sunglint.serve.schema import ServeStatus

if TYPE_CHECKING:
    from sunglint.core.refs import ObjectRef
    from sunglint.serve._autoscaling.reports import Receipt, Report

_RESTORE_S = 10.0
"""How long a deploy that has failed waits for the old `user_config` to be back."""
_LAST_RECORDS_S = 10.0
_CLOSING = "Serve is shutting down."


class ServeController:
    @functools.cached_property
    def _supervisor(self) -> Supervisor:
        # Not in the constructor, which need not run on the event loop.
        supervisor = Supervisor(session.engine())
        if supervisor.saved.logging_config is not None:
            _configure_logs(supervisor.saved.logging_config)
        return supervisor

    async def start_http(
        self,
        options: HTTPOptions | None,
        only_if_unset: bool,
        location: ProxyLocation | None = None,
    ) -> Exception | None:
        """Start the ingresses, or with no options decide on having none. Return what went wrong."""
        if self._supervisor.saved.closing:
            return RuntimeError(_CLOSING)
        return await self._supervisor.ingresses.open(options, location, only_if_unset)

    async def http_options(self) -> HTTPOptions | None:
        return self._supervisor.saved.http

    async def set_logging(self, config: LoggingConfig) -> None:
        """For the controller, the ingresses, and the replicas that start from now on."""
        _configure_logs(config)  # First, so that one that is refused is not kept.
        self._supervisor.saved.logging_config = config
        self._supervisor.reconcile()
        await self._supervisor.ingresses.catch_up()

    async def deploy(self, spec: AppSpec) -> tuple[str | None, Table]:
        """Return, once the version is serving or has failed, its error and the table."""
        [error], table = await self.deploy_all([spec])
        return error, table

    async def deploy_all(
        self, specs: Sequence[AppSpec], deleting: Sequence[str] = ()
    ) -> tuple[list[str | None], Table]:
        """If any of them is refused, nothing changes, and each is given that refusal."""
        supervisor = self._supervisor
        if supervisor.saved.closing:
            return [_CLOSING] * len(specs), supervisor.publisher.table
        apps, outcomes = supervisor.reconciler.apps, supervisor.reconciler.outcomes
        light = [supervisor.checkpoint.set_code_aside(spec) for spec in specs]
        supervisor.reconcile(m.NodesChanged(session.engine().nodes()), m.Deploy(light, deleting))
        errors = []
        for spec in light:
            version = spec.version
            await supervisor.news.until(functools.partial(outcomes.__contains__, version))
            errors.append(outcomes[version])
        failed = [apps[s.name] for s, e in zip(light, errors, strict=True) if e and s.name in apps]
        await supervisor.news.until(lambda: not any(a.restoring for a in failed), _RESTORE_S)
        return errors, await self._once_deleted(deleting)

    async def refusal(self, specs: Sequence[AppSpec], deleting: Sequence[str] = ()) -> str | None:
        """What `deploy_all` would refuse. This changes nothing."""
        self._supervisor.reconcile(m.NodesChanged(session.engine().nodes()))
        return self._supervisor.reconciler.refusal(specs, deleting)

    async def scale(self, name: str, deployment: str, count: int) -> str | None:
        """Set a deployment's size for an external scaler, or say why not."""
        apps = self._supervisor.reconciler.apps
        if name not in apps or apps[name].deleting or (target := apps[name].target) is None:
            return f"No application named {name!r} is running."
        if deployment not in target.goals:
            hint = suggestion(deployment, target.goals)
            return f"Application {name!r} has no deployment {deployment!r}. {hint}"
        if not target.spec.external_scaler_enabled:
            return f"Application {name!r} was not deployed with external_scaler_enabled."
        if count < 0:
            return f"The number of replicas must be 0 or more, not {count}."
        self._supervisor.reconcile(m.Scale(name, deployment, count))
        return None

    async def delete(self, name: str) -> Table:
        self._supervisor.reconcile(m.Delete(name))
        return await self._once_deleted([name])

    async def close(self) -> None:
        supervisor = self._supervisor
        supervisor.saved.closing = True
        names = list(supervisor.reconciler.apps)
        supervisor.reconcile(*map(m.Delete, names))
        await self._once_deleted(names)
        await supervisor.ingresses.close()
        supervisor.retire()
        # This process is killed next, and on Ray its last records would go with it.
        await asyncio.to_thread(session.engine().sync_history, _LAST_RECORDS_S)

    async def table(self, after: int = -1) -> Table:
        """Return the table as soon as its revision is above `after`."""
        return await self._supervisor.publisher.after(after)

    async def status(self) -> ServeStatus:
        supervisor = self._supervisor
        applications = {name: overview(app) for name, app in supervisor.reconciler.apps.items()}
        for name, application in applications.items():
            for deployment, shown in application.deployments.items():
                if error := supervisor.autoscaler.error(name, deployment):
                    shown.message = f"{shown.message} {error}".strip()
        return ServeStatus(dict(supervisor.ingresses.statuses), applications)

    async def configs(self) -> dict[str, dict[str, Any]]:
        """The entry in its YAML file of each application that came from one."""
        apps = [app for app in self._supervisor.reconciler.apps.values() if not app.deleting]
        # After a deploy that has failed, what runs is the release before it.
        specs = [app.target.spec if app.target else app.asked for app in apps]
        return {spec.name: spec.config for spec in specs if spec.config is not None}

    async def report_load(self, report: Report) -> Receipt:
        return self._supervisor.autoscaler.report(report)

    async def attend_load(self, reporter: str, life: str, lifeline: list[ObjectRef[None]]) -> None:
        await self._supervisor.autoscaler.attend(reporter, life, lifeline)

    async def until_released(self, ward: str) -> None:
        await self._supervisor.wards.until_released(ward)

    async def until_dead(self) -> None:
        """Return, or fail, when Serve has stopped for good. This outlasts any restart."""
        await self._supervisor.news.until(lambda: self._supervisor.retired)

    async def until_killed(self) -> None:
        await asyncio.Event().wait()

    async def _once_deleted(self, names: Sequence[str]) -> Table:
        supervisor = self._supervisor
        apps = supervisor.reconciler.apps
        await supervisor.news.until(lambda: not any(apps[n].deleting for n in names if n in apps))
        await supervisor.ingresses.catch_up()
        return supervisor.publisher.table


def _configure_logs(config: LoggingConfig) -> None:
    logs.configure(config, "controller", session.engine().identity().node_id)
