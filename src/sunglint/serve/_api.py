"""Starting and stopping Serve and its applications."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from sunglint.core import session
from sunglint.core.actor_handle import kill
from sunglint.core.objects import get, wait
from sunglint.core.spelling import suggestion
from sunglint.exceptions import RayActorError
from sunglint.serve._definition.build import Builder
from sunglint.serve._definition.checks import (
    check_name,
    check_route_prefix,
    refuse_others,
)
from sunglint.serve._definition.deployment import Application, Deployment
from sunglint.serve._routing import client as _client
from sunglint.serve._routing.table import AppRoutes, Destination
from sunglint.serve.config import HTTPOptions, ProxyLocation
from sunglint.serve.exceptions import RayServeException
from sunglint.serve.handle import DeploymentHandle
from sunglint.serve.schema import ServeStatus

logger = logging.getLogger("sunglint.serve")

_PROGRESS_S = 30.0


def start(
    proxy_location: ProxyLocation | str | None = None,
    http_options: HTTPOptions | Mapping[str, Any] | None = None,
    *,
    logging_config: Mapping[str, Any] | None = None,
    **others: Any,
) -> None:
    """Start Serve with these settings. Without this call, `run` starts it with the defaults."""
    unsupported = dict.fromkeys(("grpc_options", "tracing_config", "controller_options"))
    valid = ("proxy_location", "http_options", "logging_config")
    refuse_others(others, "serve.start()", valid, unsupported | {"detached": True})
    if isinstance(http_options, Mapping):
        http_options = HTTPOptions(**http_options)
    elif not isinstance(http_options, HTTPOptions | None):
        raise TypeError(f"http_options must be a dict or HTTPOptions, not {http_options!r}.")
    locations = [each.value for each in ProxyLocation]
    if proxy_location not in (None, *locations):
        hint = suggestion(str(proxy_location), locations)
        raise ValueError(f"There is no proxy_location {proxy_location!r}. {hint}")
    if proxy_location == "EveryNode" and sum(node.alive for node in session.engine().nodes()) > 1:
        raise ValueError(
            'Sunglint does not support proxy_location="EveryNode" on several nodes. '
            "There is one ingress, on the node that starts Serve."
        )
    if proxy_location == "Disabled":
        _start_http(None, only_if_unset=False)
    else:
        _start_http(http_options or HTTPOptions(), only_if_unset=http_options is None)


def run(
    target: Application,
    blocking: bool = False,
    name: str = "default",
    route_prefix: str | None = "/",
    logging_config: Mapping[str, Any] | None = None,
    **others: Any,
) -> DeploymentHandle:
    """Deploy an application, and return a handle to it once every replica is ready.

    One of the same name is replaced without losing a request. If the new one cannot start, this
    raises RuntimeError and the old one goes on. With `blocking`, it returns only on Ctrl-C, or
    once Serve has been shut down from elsewhere.
    """
    unsupported = {"_local_testing_mode": False, "external_scaler_enabled": False}
    valid = ("blocking", "name", "route_prefix", "logging_config")
    refuse_others(others, "serve.run()", valid, unsupported | {"controller_options": None})
    if not isinstance(target, Application):
        hint = f" Call {target.name}.bind()." if isinstance(target, Deployment) else ""
        raise TypeError(f"serve.run() takes an application, not {target!r}.{hint}")
    check_name(name, "name")
    check_route_prefix(route_prefix)
    client = _client.connect(start=True)
    assert client is not None
    spec = Builder(name, route_prefix, client.engine.identity().environment).build(target)
    if route_prefix is not None:
        _start_http(HTTPOptions(), only_if_unset=True)
    ended = client.controller.deploy.remote(spec)
    while not wait([ended], timeout=_PROGRESS_S)[0]:
        if overview := status().applications.get(name):
            logger.warning("Application %r is still deploying. %s", name, overview.message)
    error, table = get(ended)
    client.apply(table)
    if error is not None:
        raise RuntimeError(f"Deploying application {name!r} failed. {error}")
    if blocking:
        try:
            with contextlib.suppress(RayActorError):
                get(client.controller.until_dead.remote())
            logger.warning("Serve has stopped, so serve.run(blocking=True) returns.")
        except KeyboardInterrupt:
            shutdown()
    return DeploymentHandle(Destination(name, spec.ingress))


def delete(name: str, _blocking: bool = True) -> None:
    """Remove an application, if it exists. The requests that it has accepted finish first."""
    check_name(name, "name")
    if client := _client.connect(start=False):
        ended = client.controller.delete.remote(name)
        if _blocking:
            client.apply(get(ended))


def shutdown() -> None:
    """Delete every application and close the HTTP port. Accepted requests finish first."""
    if client := _client.connect(start=False):
        dead = client.controller.until_dead.remote()
        try:
            get(client.controller.close.remote())
        except RayActorError:
            pass  # Another process was shutting it down too.
        finally:
            client.close()
            kill(client.controller)
        wait([dead])


def status() -> ServeStatus:
    """The state of the ingress, and of each application and its deployments."""
    if client := _client.connect(start=False):
        overview: ServeStatus = get(client.controller.status.remote())
        return overview
    return ServeStatus()


def get_app_handle(name: str) -> DeploymentHandle:
    """A handle to an application's ingress deployment."""
    return DeploymentHandle(Destination(name, _routes(name).ingress))


def get_deployment_handle(deployment_name: str, app_name: str | None = None) -> DeploymentHandle:
    """A handle to any deployment. Inside a replica, `app_name` defaults to its own."""
    app_name = app_name or _client.own_application
    if app_name is None:
        raise RayServeException("Outside a deployment, get_deployment_handle() needs an app_name.")
    deployments = _routes(app_name).deployments
    if deployment_name not in deployments:
        raise KeyError(
            f"Application {app_name!r} has no deployment {deployment_name!r}. "
            f"{suggestion(str(deployment_name), deployments)}"
        )
    return DeploymentHandle(Destination(app_name, deployment_name))


def _start_http(options: HTTPOptions | None, *, only_if_unset: bool) -> None:
    client = _client.connect(start=True)
    assert client is not None
    if error := get(client.controller.start_http.remote(options, only_if_unset)):
        raise error


def _routes(name: str) -> AppRoutes:
    client = _client.connect(start=False)
    table = None if client is None else get(client.controller.table.remote())
    apps = {} if table is None else {k: app for k, app in table.apps.items() if app.ingress}
    if name not in apps:
        hint = suggestion(str(name), apps) if apps else "None is running."
        raise RayServeException(f"There is no application named {name!r}. {hint}")
    routes: AppRoutes = apps[name]
    return routes
