"""The one way in which settings and built applications reach the controller."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from sunglint.core import session
from sunglint.core.objects import get, wait
from sunglint.serve._control.capacity import Room
from sunglint.serve._control.ending import wait_until_stopped
from sunglint.serve._definition.settings import HTTPOptions, LoggingConfig, ProxyLocation
from sunglint.serve._definition.specs import AppSpec
from sunglint.serve._routing import client as _client

logger = logging.getLogger("sunglint.serve")

PROGRESS_S = 30.0


class Settings(NamedTuple):
    """Those of Serve as a whole. None leaves one as it is, or gives it its default."""

    proxy_location: ProxyLocation | None = None
    http_options: HTTPOptions | None = None
    logging_config: LoggingConfig | None = None


def start(settings: Settings, *, needs_http: bool = True) -> None:
    controller = _started().controller
    location, options = settings.proxy_location, settings.http_options
    is_chosen = location is not None or options is not None
    if location is ProxyLocation.Disabled:
        options = None
    elif options is None:
        options = (get(controller.http_options.remote()) if is_chosen else None) or HTTPOptions()
    if (needs_http or is_chosen) and (
        error := get(controller.start_http.remote(options, not is_chosen, location))
    ):
        raise error
    if settings.logging_config is not None:
        get(controller.set_logging.remote(settings.logging_config))


def deploy(
    specs: Sequence[AppSpec],
    deleting: Sequence[str] = (),
    settings: Settings = Settings(),  # noqa: B008
    *,
    until_running: bool = True,
) -> None:
    """Raise RuntimeError if the applications do not fit together, or one of them fails.

    Those in `deleting` stay until the others run, unless their route or their room is needed.
    """
    client = _started()
    controller = client.controller
    if refusal := get(controller.refusal.remote(specs, deleting)):
        raise RuntimeError(_failure([spec.name for spec in specs], refusal))
    start(settings, needs_http=any(spec.route_prefix is not None for spec in specs))
    if not until_running:
        controller.deploy_all.remote(specs, deleting)
        client.apply(get(controller.table.remote()))
        return
    first, last = ((), deleting) if deleting and _fit_beside_all(specs) else (deleting, ())
    if errors := _carry_out(specs, first):
        lines = [_failure([name], error) for name, error in errors.items()]
        lines += [f"Application {s.name!r} is deployed." for s in specs if s.name not in errors]
        lines += [f"Application {name!r} was deleted to make way." for name in first]
        lines += [f"Application {name!r} is not deleted." for name in last]
        raise RuntimeError("\n".join(lines))
    if last:
        _carry_out((), last)


def _fit_beside_all(specs: Sequence[AppSpec]) -> bool:
    if get(_started().controller.refusal.remote(specs)):
        return False
    engine = session.engine()
    if not engine.capabilities.can_grow:
        return True
    # Nothing is refused for lack of room here, but the nodes that it would wait for may never come.
    room = Room(engine.nodes(), free_now=True)
    wanted = [(s.name, each) for s in specs for each in s.deployments]
    return all(room.take(app, each) for app, each in wanted for _ in range(each.num_replicas))


def _carry_out(specs: Sequence[AppSpec], deleting: Sequence[str]) -> dict[str, str]:
    """Return the error of each application that failed."""
    client = _started()
    ended = client.controller.deploy_all.remote(specs, deleting)
    while not wait([ended], timeout=PROGRESS_S)[0]:
        overviews = get(client.controller.status.remote()).applications
        for name in (*(spec.name for spec in specs), *deleting):
            if name in overviews and (state := overviews[name].status) != "RUNNING":
                logger.warning(
                    "Application %r is %s. %s", name, state.value, overviews[name].message
                )
    errors, table = get(ended)
    client.apply(table)
    return {spec.name: error for spec, error in zip(specs, errors, strict=True) if error}


def block() -> bool:
    """Wait for Ctrl-C or SIGTERM, and return True; or for Serve to stop, and return False."""
    client = _client.connect(start=False)
    return client is not None and wait_until_stopped(client.controller)


def scale(application: str, deployment: str, count: int) -> None:
    if refusal := get(_started().controller.scale.remote(application, deployment, count)):
        raise ValueError(refusal)


def http_address() -> str | None:
    """Such as "http://127.0.0.1:8000", if there is an ingress."""
    options: HTTPOptions | None = get(_started().controller.http_options.remote())
    if options is None:
        return None
    host = f"[{options.host}]" if ":" in options.host else options.host
    return f"{'https' if options.ssl_certfile else 'http'}://{host}:{options.port}"


def configs() -> dict[str, dict[str, Any]]:
    """The YAML entry of each application that came from one."""
    client = _client.connect(start=False)
    return {} if client is None else dict(get(client.controller.configs.remote()))


def _started() -> _client.Client:
    client = _client.connect(start=True)
    assert client is not None
    return client


def _failure(names: Sequence[str], reason: str) -> str:
    noun = "application" if len(names) == 1 else "applications"
    return f"Deploying {noun} {', '.join(map(repr, names))} failed. {reason}"
