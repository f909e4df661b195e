"""Turns a graph of bound applications into the spec that the controller runs."""

from __future__ import annotations

import hashlib
import io
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from sunglint.core import pickling, ray_alias
from sunglint.core.environment import as_dict, overlay
from sunglint.core.options import Kind, Options
from sunglint.core.preloading import slow_modules, slow_modules_are_installed
from sunglint.core.specs import Environment
from sunglint.serve._autoscaling.config import first_size
from sunglint.serve._definition.deployment import Application, Deployment
from sunglint.serve._definition.settings import LoggingConfig
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import Destination
from sunglint.serve.batching import _shortfalls
from sunglint.serve.handle import DeploymentHandle

_PASSED_ON = (
    *("autoscaling_config", "max_ongoing_requests", "max_queued_requests", "backpressure_config"),
    *("health_check_period_s", "health_check_timeout_s", "graceful_shutdown_timeout_s"),
    *("max_constructor_retry_count", "rolling_update_percentage", "max_surge_percent"),
    "max_replicas_per_node",
)


class _BindingPickler(pickling.Pickler):
    """Pickles each application, however deep it lies in an argument, as a handle."""

    def __init__(self, file: io.BytesIO, bind: Callable[[Application], Destination]) -> None:
        super().__init__(file)
        self._bind = bind
        self.error_of_child: Exception | None = None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Application):
            try:
                return DeploymentHandle, (self._bind(value),)
            except Exception as error:
                self.error_of_child = error
                raise
        return super().reducer_override(value)


@dataclass
class Builder:
    """Builds one application, with the settings that it has beside its deployments' own."""

    name: str
    route_prefix: str | None
    environment: Environment = field(default_factory=Environment)
    """What each deployment's own `runtime_env` is laid over."""
    logging_config: LoggingConfig | None = None
    external_scaler_enabled: bool = False
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Options that replace those in the code, by deployment."""
    code_version: str = ""
    """Left empty, it is new, and so every replica is."""
    deployments: dict[str, Deployment] = field(default_factory=dict, init=False)
    """What `build` found, by the names that it gave them, with the overrides applied."""
    _names: dict[Application, str] = field(default_factory=dict, init=False)
    _begun: set[Application] = field(default_factory=set, init=False)
    _specs: dict[Application, DeploymentSpec] = field(default_factory=dict, init=False)

    def build(self, root: Application) -> AppSpec:
        version = os.urandom(6).hex()
        self.code_version = self.code_version or version
        self._add(root)
        return AppSpec(
            self.name,
            version,
            self.route_prefix,
            tuple(self._specs.values()),
            import_paths=tuple(os.path.abspath(path) for path in sys.path if is_users(path)),
            alias_ray=ray_alias.is_installed(),
            code_version=self.code_version,
            external_scaler_enabled=self.external_scaler_enabled,
        )

    def warnings(self) -> list[str]:
        """What is allowed in the application that was built, but is unlikely to be meant."""
        return [
            warning
            for name, each in self.deployments.items()
            for warning in _shortfalls(name, each.func_or_class, each.max_ongoing_requests)
        ]

    def _add(self, application: Application) -> None:
        bound = application._bound_deployment
        self._begun.add(application)
        calls = set()

        def bind(child: Application) -> Destination:
            if child not in self._begun:
                self._add(child)
            # One that is still being built is a global that a class mentions, not a dependency.
            if child in self._specs:
                calls.add(self._name(child))
            return Destination(self.name, self._name(child), self.code_version)

        def pickled(value: Any) -> bytes:
            file = io.BytesIO()
            pickler = _BindingPickler(file, bind)
            try:
                pickler.dump(value)
            except Exception as error:
                if error is pickler.error_of_child:
                    raise
                raise TypeError(
                    f"Deployment {bound.name!r} or its arguments cannot be pickled: {error}\n"
                    "Create such objects in the constructor."
                ) from error
            return file.getvalue()

        code = pickled((bound.func_or_class, bound.init_args, bound.init_kwargs))
        # After those that it calls, as in Ray: a config's overrides go by these names.
        name = self._name(application)
        deployment = bound.options(**{**self.overrides.get(name, {}), "name": name})
        if self.external_scaler_enabled and deployment.autoscaling_config is not None:
            raise ValueError(
                f"Deployment {name!r} autoscales, so its application cannot have "
                "external_scaler_enabled. Choose one of the two."
            )
        user_config = None if deployment.user_config is None else pickled(deployment.user_config)
        self._specs[application] = self._spec(deployment, code, user_config, frozenset(calls))
        self.deployments[name] = deployment

    def _name(self, application: Application) -> str:
        if application not in self._names:
            wanted = application._bound_deployment.name
            self._names[application] = _unused(wanted, set(self._names.values()))
        return self._names[application]

    def _spec(
        self, deployment: Deployment, code: bytes, user_config: bytes | None, calls: frozenset[str]
    ) -> DeploymentSpec:
        checked = Options().updated(Kind.ACTOR, deployment.ray_actor_options)
        # Paths are resolved here, while they mean what the program's author meant.
        environment = overlay(self.environment, checked["runtime_env"])
        placement = checked.placed(1)["placement"]
        scaling = deployment.autoscaling_config
        sent = (deployment.func_or_class, deployment.init_args, deployment.init_kwargs)
        return DeploymentSpec(
            name=deployment.name,
            code=code,
            code_version=digest(self.code_version, sorted(calls), placement, environment),
            user_config=user_config,
            num_replicas=deployment.num_replicas if scaling is None else first_size(scaling),
            logging_config=deployment.logging_config or self.logging_config,
            actor_options=deployment.ray_actor_options | {"runtime_env": as_dict(environment)},
            placement=placement,
            preload=slow_modules(sent, apart=(Application,))
            if slow_modules_are_installed()
            else (),
            calls=calls,
            **{name: getattr(deployment, name) for name in _PASSED_ON},
        )


def digest(*values: Any) -> str:
    """A version that is the same in every process for equal values of plain data."""
    return hashlib.sha256(msgspec.msgpack.encode(values, order="deterministic")).hexdigest()[:12]


def _unused(name: str, taken: set[str]) -> str:
    candidates = (f"{name}_{n}" if n else name for n in range(len(taken) + 1))
    return next(candidate for candidate in candidates if candidate not in taken)


def is_users(path: Any) -> bool:
    """Whether a path lies outside Python's own folders and those of installed packages."""
    own = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    return isinstance(path, str) and not path.startswith(own)
