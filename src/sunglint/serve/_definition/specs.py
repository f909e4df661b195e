"""Checked, immutable descriptions of an application: what `serve.run` hands to the controller."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from sunglint.core.specs import Placement
from sunglint.serve._definition.settings import BackpressureConfig, LoggingConfig

if TYPE_CHECKING:
    from sunglint.serve._autoscaling.config import AutoscalingConfig, AutoscalingPolicy


class DeploymentSpec(Struct, frozen=True):
    name: str
    code: bytes = b""
    """The pickled class or function, with its `args` and `kwargs`. Only replicas load it."""
    code_version: str = ""
    """Equal in two specs when they have the same code, arguments and `actor_options`."""
    user_config: bytes | None = None
    """Pickled, and equal in two specs that give the same value in YAML."""
    num_replicas: int = 1
    """With `autoscaling_config`, how many to begin with, which may be 0."""
    autoscaling_config: AutoscalingConfig | None = None
    max_ongoing_requests: int = 5
    max_queued_requests: int = -1
    backpressure_config: BackpressureConfig = field(default_factory=BackpressureConfig)
    logging_config: LoggingConfig | None = None
    """Its own, or else its application's. None leaves it to `serve.start`."""
    actor_options: dict[str, Any] = {}
    placement: Placement = Placement()
    """What `actor_options` ask of a node."""
    preload: tuple[str, ...] = ()
    """The slow imports of its code."""
    max_replicas_per_node: int | None = None
    calls: frozenset[str] = frozenset()
    """The deployments that are bound into its arguments."""
    health_check_period_s: float = 10.0
    health_check_timeout_s: float = 30.0
    graceful_shutdown_timeout_s: float = 20.0
    max_constructor_retry_count: int | None = None
    rolling_update_percentage: float | None = None
    max_surge_percent: int | None = None
    """These three are None unless the user set them."""


class AppSpec(Struct, frozen=True):
    name: str
    version: str
    """New for each deploy."""
    route_prefix: str | None
    deployments: tuple[DeploymentSpec, ...]
    """Each comes after those that it calls, so the last one is the ingress."""
    import_paths: tuple[str, ...] = ()
    alias_ray: bool = False
    """How the deploying program imports. The controller may be another program's."""
    code_version: str = ""
    """What bound handles ask for. It is `version`, except that from YAML it stays the same for
    as long as `import_path`, `args` and `runtime_env` do."""
    autoscaling_policy: AutoscalingPolicy | None = None
    external_scaler_enabled: bool = False
    config: dict[str, Any] | None = None
    """Its entry in the YAML file that it came from."""

    @property
    def ingress(self) -> str:
        return self.deployments[-1].name
