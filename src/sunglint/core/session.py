"""This process's connection to an engine: `init`, `shutdown` and the choice of engine."""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from sunglint.core.engine import Engine, EngineModule, SessionConfig
from sunglint.core.environment import parse_environment
from sunglint.core.resources import node_spec
from sunglint.core.spelling import suggestion
from sunglint.history.limits import Limits

if TYPE_CHECKING:
    from sunglint.core.dashboard import Dashboard

ENGINES = ("embedded", "ray")

# Arguments of Ray's `init` that only tune Ray's own processes and logs.
NO_EFFECT = frozenset(
    {"configure_logging", "logging_level", "logging_format", "_system_config"}
    | {"_plasma_directory", "_node_ip_address"}
)

current: Engine | None = None
"""The connected engine. Hot paths compare it by identity to see that a session has changed."""

variables_at_start: dict[str, str] = {}
"""This process's environment when it connected. Workers do not see later changes to it."""

_lock = threading.RLock()
_in_worker = False
_was_forked = False
_shutdown_hooks: list[Callable[[], None]] = []
_dashboard: Dashboard | None = None
_on_second_init: Callable[[], None] | None = None


class RayContext:
    """What `init` returns. As a context manager, it shuts down on exit."""

    def __init__(self, connected: Engine) -> None:
        self.address_info: dict[str, str] = {
            "address": connected.session.address,
            "gcs_address": connected.session.address,
            "session_dir": connected.session.temp_dir,
            "node_id": connected.identity().node_id,
        }
        self.metrics_url = connected.session.metrics_url
        self.dashboard_url = None if _dashboard is None else _dashboard.url

    def __getitem__(self, key: str) -> str:
        return self.address_info[key]

    def disconnect(self) -> None:
        shutdown()

    def __enter__(self) -> RayContext:
        return self

    def __exit__(self, *exc_info: object) -> None:
        shutdown()

    def __repr__(self) -> str:
        return f"RayContext(address={self['address']!r})"


def init(
    address: str | None = None,
    *,
    num_cpus: float | None = None,
    num_gpus: int | None = None,
    resources: Mapping[str, float] | None = None,
    labels: Mapping[str, str] | None = None,
    object_store_memory: int | None = None,
    namespace: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    ignore_reinit_error: bool = False,
    log_to_driver: bool | None = True,
    include_dashboard: bool | None = None,
    dashboard_host: str | None = None,
    dashboard_port: int | None = None,
    engine: str | None = None,
    metrics_export_port: int | None = None,
    _metrics_export_port: int | None = None,
    _memory: int | None = None,
    _temp_dir: str | None = None,
    **others: Any,
) -> RayContext:
    """Start a session, or join one. The first remote call does this if the program has not.

    With no `address`, this joins the session of `sunglint start` if there is one. "local" always
    starts a new session, and "auto" always joins one.
    """
    global current, variables_at_start
    _refuse_unsupported(others)
    if namespace is not None and (not isinstance(namespace, str) or not namespace):
        raise ValueError(f"namespace must be a string that is not empty, not {namespace!r}.")
    if address is not None and not isinstance(address, str):
        raise TypeError(f"address must be a string, not {address!r}.")
    config = SessionConfig(
        address=address,
        node=node_spec(num_cpus, num_gpus, _memory, object_store_memory, resources, labels),
        namespace=namespace,
        environment=parse_environment({} if runtime_env is None else runtime_env),
        log_to_driver=log_to_driver is None or bool(log_to_driver),
        temp_dir=None if _temp_dir is None else os.path.abspath(_temp_dir),
        metrics_port=_metrics_port(metrics_export_port, _metrics_export_port),
    )
    Limits.from_environment()  # A bad setting is reported here, and not in a background process.
    with _lock:
        if current is None:
            module = load_engine(engine, address)
            variables_at_start = dict(os.environ)
            if include_dashboard:
                current = _connect_with_dashboard(module, config, dashboard_host, dashboard_port)
            else:
                current = module.connect(config)
            # Registered anew, to run before the exit handlers of modules imported since.
            atexit.unregister(shutdown)
            atexit.register(shutdown)
        elif not ignore_reinit_error:
            if _on_second_init is None:
                raise RuntimeError(
                    "init() was called twice. Call shutdown() first, "
                    "or pass ignore_reinit_error=True."
                )
            _on_second_init()
        return RayContext(current)


def shutdown() -> None:
    """End this driver's tasks and actors, and the session too if this process started it."""
    global current, _dashboard
    with _lock:
        if current is None or _in_worker:
            return
        try:
            while _shutdown_hooks:
                _shutdown_hooks.pop()()
        finally:
            ending, current = current, None
            if _dashboard is not None:
                _dashboard.stop()
                _dashboard = None
            ending.shutdown()


def is_initialized() -> bool:
    """Whether this process is connected to a session."""
    return current is not None


def engine() -> Engine:
    """The connected engine, after an automatic `init` if need be."""
    while current is None:
        init(ignore_reinit_error=True)
    return current


def before_shutdown(hook: Callable[[], None]) -> None:
    """Run `hook` once, while the engine still works, when this driver shuts down."""
    _shutdown_hooks.append(hook)


def excuse_second_init(hook: Callable[[], None]) -> None:
    """Make `init` call `hook` where it would raise, for a worker that imports a user's program."""
    global _on_second_init
    _on_second_init = hook


def bind_worker(connected: Engine) -> None:
    """Called by an engine inside its worker, before any user code."""
    global current, _in_worker, variables_at_start
    current, _in_worker, variables_at_start = connected, True, dict(os.environ)


def choose_engine(name: str | None, address: str | None) -> str:
    """What the call says comes before what the environment says."""
    # Set only while the real Ray is connected here, as a worker or a driver.
    ray_worker = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    on_ray = not _was_forked and getattr(ray_worker, "connected", False)
    if on_ray and getattr(ray_worker, "mode", None) == sys.modules["ray"].WORKER_MODE:
        return "ray"
    if name:
        return name
    if address is not None and address not in ("local", "auto"):
        is_rays = ":" in address and not address.startswith("sunglint:")
        return "ray" if is_rays else "embedded"
    if chosen := os.environ.get("SUNGLINT_ENGINE"):
        return chosen
    wants_ray = address != "local" and (on_ray or os.environ.get("RAY_ADDRESS"))
    return "ray" if wants_ray else "embedded"


def load_engine(name: str | None, address: str | None = None) -> EngineModule:
    name = choose_engine(name, address)
    if name not in ENGINES:
        raise ValueError(f"There is no engine named {name!r}. {suggestion(name, ENGINES)}")
    return cast(EngineModule, importlib.import_module(f"sunglint.engines.{name}"))


def _connect_with_dashboard(
    module: EngineModule, config: SessionConfig, host: str | None, port: int | None
) -> Engine:
    global _dashboard
    from sunglint.core.dashboard import Dashboard

    with contextlib.ExitStack() as undo:
        dashboard = Dashboard.bind(host, port)  # First, so that a refusal starts no session.
        undo.callback(dashboard.stop)
        connected = module.connect(config)
        undo.callback(connected.shutdown)
        dashboard.start(connected.session.name)
        print(f"The dashboard is at {dashboard.url}", file=sys.stderr)
        undo.pop_all()
    _dashboard = dashboard
    return connected


def _metrics_port(port: int | None, rays_spelling: int | None) -> int | None:
    if port is None:
        port = rays_spelling
    elif rays_spelling not in (None, port):
        raise ValueError("Pass metrics_export_port or _metrics_export_port, not both.")
    if port is not None and (type(port) is not int or not 0 <= port <= 65535):
        raise ValueError(f"metrics_export_port must be a number from 0 to 65535, not {port!r}.")
    return port


def _refuse_unsupported(arguments: Mapping[str, Any]) -> None:
    rays_own = (
        *("local_mode", "job_config", "logging_config", "enable_resource_isolation"),
        *("cgroup_path", "system_reserved_cpu", "system_reserved_memory", "proxy_server_url"),
    )
    for name, value in arguments.items():
        if name in rays_own:
            if value not in (None, False):
                raise ValueError(f"Sunglint does not support init({name}=...).")
        elif name not in NO_EFFECT:
            valid = [each for each in init.__kwdefaults__ or () if each[0] != "_"]
            raise TypeError(f"init() has no argument {name!r}. {suggestion(name, valid)}")


def _forget_after_fork() -> None:
    # The connection is the parent's. A child that makes a remote call gets a session of its own.
    global current, _in_worker, _lock, _was_forked, _dashboard
    _was_forked = True
    current, _in_worker, _lock = None, False, threading.RLock()
    _shutdown_hooks.clear()
    if _dashboard is not None:
        _dashboard.let_go()
        _dashboard = None


os.register_at_fork(after_in_child=_forget_after_fork)
