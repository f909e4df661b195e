"""Checked, immutable descriptions of an application: what `serve.run` hands to the controller."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from sunglint.core.specs import Placement


class DeploymentSpec(Struct, frozen=True):
    name: str
    code: bytes = b""
    """The pickled class or function, its arguments and its `user_config`. Only replicas load it."""
    num_replicas: int = 1
    max_ongoing_requests: int = 5
    actor_options: dict[str, Any] = {}
    placement: Placement = Placement()
    """What `actor_options` ask of a node."""
    calls: frozenset[str] = frozenset()
    """The deployments that are bound into its arguments."""
    health_check_period_s: float = 10.0
    health_check_timeout_s: float = 30.0
    graceful_shutdown_timeout_s: float = 20.0


class AppSpec(Struct, frozen=True):
    name: str
    version: str
    """New for each `serve.run`."""
    route_prefix: str | None
    deployments: tuple[DeploymentSpec, ...]
    """Each comes after those that it calls, so the last one is the ingress."""
    import_paths: tuple[str, ...] = ()
    alias_ray: bool = False
    """How the deploying program imports. The controller may be another program's."""

    @property
    def ingress(self) -> str:
        return self.deployments[-1].name
