"""Turns a graph of bound applications into the spec that the controller runs."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from typing import Any

from sunglint.core import pickling, ray_alias
from sunglint.core.environment import as_dict
from sunglint.core.options import Kind, Options
from sunglint.core.specs import Environment
from sunglint.serve._definition.deployment import Application
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import Destination
from sunglint.serve.handle import DeploymentHandle


class _BindingPickler(pickling.Pickler):
    """Pickles each application, however deep it lies in an argument, as a handle."""

    def __init__(self, file: io.BytesIO, bind: Callable[[Application], Destination]) -> None:
        super().__init__(file)
        self._bind = bind

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Application):
            return DeploymentHandle, (self._bind(value),)
        return super().reducer_override(value)


def build(
    root: Application, name: str, route_prefix: str | None, inherited: Environment
) -> AppSpec:
    version = os.urandom(6).hex()
    names: dict[Application, str] = {}
    specs: dict[Application, DeploymentSpec] = {}

    def add(application: Application) -> None:
        deployment = application._deployment
        calls = set()

        def bind(child: Application) -> Destination:
            if child not in names:
                add(child)
            # One that is still being built is a global that a class mentions, not a dependency.
            if child in specs:
                calls.add(names[child])
            return Destination(name, names[child], version)

        names[application] = _unused(deployment.name, set(names.values()))
        code = io.BytesIO()
        arguments = application._args, application._kwargs, deployment.user_config
        try:
            _BindingPickler(code, bind).dump((deployment.func_or_class, *arguments))
        except Exception as error:
            raise TypeError(
                f"Deployment {deployment.name!r} or its arguments cannot be pickled: {error}\n"
                "Create such objects in the constructor."
            ) from error
        actor_options = _with_environment(deployment.ray_actor_options, inherited)
        specs[application] = DeploymentSpec(
            name=names[application],
            code=code.getvalue(),
            num_replicas=deployment.num_replicas,
            max_ongoing_requests=deployment.max_ongoing_requests,
            actor_options=actor_options,
            placement=Options().updated(Kind.ACTOR, actor_options).placed(1)["placement"],
            calls=frozenset(calls),
            health_check_period_s=deployment.health_check_period_s,
            health_check_timeout_s=deployment.health_check_timeout_s,
            graceful_shutdown_timeout_s=deployment.graceful_shutdown_timeout_s,
        )

    add(root)
    import_paths = tuple(os.path.abspath(path) for path in sys.path if _is_users(path))
    return AppSpec(
        name, version, route_prefix, tuple(specs.values()), import_paths, ray_alias.is_installed()
    )


def _unused(name: str, taken: set[str]) -> str:
    candidates = (f"{name}_{n}" if n else name for n in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def _is_users(path: Any) -> bool:
    own = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return isinstance(path, str) and not path.startswith(own)


def _with_environment(options: dict[str, Any], inherited: Environment) -> dict[str, Any]:
    """Add this program's `env_vars`, and resolve paths while they mean what its author meant."""
    environment = as_dict(Options().updated(Kind.ACTOR, options)["runtime_env"])
    if variables := dict(inherited.env_vars) | environment.get("env_vars", {}):
        environment["env_vars"] = variables
    return options | {"runtime_env": environment}
