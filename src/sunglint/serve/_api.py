"""Starting and stopping Serve and its applications."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sunglint.core import session
from sunglint.core.objects import get
from sunglint.core.specs import Environment
from sunglint.core.spelling import suggestion
from sunglint.serve import _deploying, _hosting
from sunglint.serve._control.ending import stop_serve
from sunglint.serve._definition.build import Builder
from sunglint.serve._definition.checks import (
    check_flag,
    check_name,
    check_route_prefix,
    refuse_others,
)
from sunglint.serve._definition.deployment import Application, Deployment
from sunglint.serve._definition.settings import (
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
    check_proxy_location,
)
from sunglint.serve._routing import client as _client
from sunglint.serve._routing.table import AppRoutes, Destination
from sunglint.serve.exceptions import RayServeException
from sunglint.serve.handle import DeploymentHandle
from sunglint.serve.schema import ServeStatus

logger = logging.getLogger("sunglint.serve")

_UNSUPPORTED_IN_START = {"detached": True} | dict.fromkeys(
    ("grpc_options", "tracing_config", "controller_options")
)
_UNSUPPORTED_IN_RUN = {"_local_testing_mode": False, "controller_options": None}


@dataclass(frozen=True)
class RunTarget:
    """One application for `run_many`, with the arguments that `run` would take for it."""

    target: Application
    name: str = "default"
    route_prefix: str | None = "/"
    logging_config: LoggingConfig | Mapping[str, Any] | None = None
    external_scaler_enabled: bool = False


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | Mapping[str, Any] | None = None,
    *,
    logging_config: LoggingConfig | Mapping[str, Any] | None = None,
    **others: Any,
) -> None:
    """Start Serve with these settings. Without this call, `run` starts it with the defaults."""
    valid = ("proxy_location", "http_options", "logging_config")
    refuse_others(others, "serve.start()", valid, _UNSUPPORTED_IN_START)
    settings = _deploying.Settings(
        None if proxy_location is None else check_proxy_location(proxy_location),
        None if http_options is None else HTTPOptions._parse(http_options, "http_options"),
        _logging(logging_config),
    )
    _deploying.start(settings)


def run(
    target: Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: LoggingConfig | Mapping[str, Any] | None = None,
    *,
    external_scaler_enabled: bool = False,
    **others: Any,
) -> DeploymentHandle[Any]:
    """Deploy an application, and return a handle to it once every replica is ready.

    One of the same name is replaced without losing a request. If the new one cannot start, this
    raises RuntimeError and the old one goes on. With `blocking`, it returns only once Ctrl-C or
    SIGTERM has shut Serve down, or another process has.
    """
    valid = ("blocking", "name", "route_prefix", "logging_config", "external_scaler_enabled")
    refuse_others(others, "serve.run()", valid, _UNSUPPORTED_IN_RUN)
    only = RunTarget(target, name, route_prefix, logging_config, external_scaler_enabled)
    return run_many([only], blocking)[0]


def run_many(
    targets: Sequence[RunTarget],
    blocking: bool = False,
    wait_for_ingress_deployment_creation: bool = True,
    wait_for_applications_running: bool = True,
    **others: Any,
) -> list[DeploymentHandle[Any]]:
    """Deploy several applications side by side. If they do not fit together, none is deployed.

    The handles take calls at once, whichever way the two `wait_for` arguments are set. Without
    `wait_for_applications_running`, only `status()` tells of a constructor that failed.
    """
    valid = ("blocking", "wait_for_ingress_deployment_creation", "wait_for_applications_running")
    refuse_others(others, "serve.run_many()", valid, _UNSUPPORTED_IN_RUN)
    _hosting.refuse_during_import("run")
    targets = list(targets)
    builders = [_builder(each) for each in targets]
    _check_distinct(targets)
    inherited = Environment(env_vars=session.engine().identity().environment.env_vars)
    specs = []
    for builder, each in zip(builders, targets, strict=True):
        builder.environment = inherited
        specs.append(builder.build(each.target))
        for warning in builder.warnings():
            logger.warning("%s", warning)
    _deploying.deploy(specs, until_running=wait_for_applications_running)
    if blocking:
        if _deploying.block():
            shutdown()
        else:
            logger.warning("Serve has stopped, so serve.run(blocking=True) returns.")
    return [DeploymentHandle(Destination(spec.name, spec.ingress)) for spec in specs]


def delete(name: str, _blocking: bool = True) -> None:
    """Remove an application, if it exists. The requests that it has accepted finish first."""
    check_name(name, "name")
    _hosting.refuse_during_import("delete")
    if client := _client.connect(start=False):
        client.hand_over()
        ended = client.controller.delete.remote(name)
        if _blocking:
            client.apply(get(ended))


def shutdown() -> None:
    """Delete every application and close the HTTP port. Accepted requests finish first."""
    _hosting.refuse_during_import("shutdown")
    if client := _client.connect(start=False):
        try:
            client.hand_over()
            stop_serve(client.controller)
        finally:
            client.close()


async def shutdown_async() -> None:
    """`shutdown`, for a caller whose event loop must go on meanwhile."""
    await asyncio.to_thread(shutdown)


def status() -> ServeStatus:
    """The state of the ingress, and of each application and its deployments."""
    if client := _client.connect(start=False):
        overview: ServeStatus = get(client.controller.status.remote())
        return overview
    return ServeStatus()


def get_app_handle(name: str) -> DeploymentHandle[Any]:
    """A handle to an application's ingress deployment."""
    return DeploymentHandle(Destination(name, _routes(name).ingress))


def get_deployment_handle(
    deployment_name: str,
    app_name: str | None = None,
    _check_exists: bool = True,
    _record_telemetry: bool = True,
) -> DeploymentHandle[Any]:
    """A handle to any deployment. Inside a replica, `app_name` defaults to its own."""
    app_name = app_name or _client.own_application
    if app_name is None:
        raise RayServeException("Outside a deployment, get_deployment_handle() needs an app_name.")
    check_name(deployment_name, "deployment_name")
    if _check_exists and deployment_name not in (deployments := _routes(app_name).deployments):
        raise KeyError(
            f"Application {app_name!r} has no deployment {deployment_name!r}. "
            f"{suggestion(deployment_name, deployments)}"
        )
    return DeploymentHandle(Destination(app_name, deployment_name))


def _logging(config: Any) -> LoggingConfig | None:
    return None if config is None else LoggingConfig._parse(config, "logging_config")


def _builder(run_target: RunTarget) -> Builder:
    if not isinstance(run_target, RunTarget):
        raise TypeError(f"serve.run_many() takes a list of serve.RunTarget, not {run_target!r}.")
    if not isinstance(target := run_target.target, Application):
        hint = f" Call {target.name}.bind()." if isinstance(target, Deployment) else ""
        raise TypeError(f"serve.run() takes an application, not {target!r}.{hint}")
    return Builder(
        check_name(run_target.name, "name"),
        check_route_prefix(run_target.route_prefix),
        logging_config=_logging(run_target.logging_config),
        external_scaler_enabled=check_flag(
            run_target.external_scaler_enabled, "external_scaler_enabled"
        ),
    )


def _check_distinct(targets: Sequence[RunTarget]) -> None:
    if not targets:
        raise ValueError("serve.run_many() needs at least one target.")
    for field in ("name", "route_prefix"):
        values = [getattr(each, field) for each in targets]
        for value in values:
            if value is not None and values.count(value) > 1:
                raise ValueError(f"Two targets have the {field} {value!r}. Give each its own.")


def _routes(name: str) -> AppRoutes:
    client = _client.connect(start=False)
    table = None if client is None else get(client.controller.table.remote())
    apps = {} if table is None else {k: app for k, app in table.apps.items() if app.ingress}
    if name not in apps:
        hint = suggestion(str(name), apps) if apps else "None is running."
        raise RayServeException(f"There is no application named {name!r}. {hint}")
    routes: AppRoutes = apps[name]
    return routes
