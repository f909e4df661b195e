"""The settings of Serve and its deployments, under Ray's names."""

from typing import TYPE_CHECKING

from sunglint.serve._autoscaling.config import (
    AggregationFunction,
    AutoscalingConfig,
    AutoscalingContext,
    AutoscalingPolicy,
)
from sunglint.serve._definition.settings import (
    BackpressureConfig,
    HTTPOptions,
    LoggingConfig,
    ProxyLocation,
)
from sunglint.serve._ids import DeploymentID, ReplicaID

__all__ = [
    "AggregationFunction",
    "AutoscalingConfig",
    "AutoscalingContext",
    "AutoscalingPolicy",
    "BackpressureConfig",
    "DeploymentID",
    "HTTPOptions",
    "LoggingConfig",
    "ProxyLocation",
    "ReplicaID",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"Sunglint does not provide serve.config.{name}. docs/serve.md lists what it does."
        )
