"""What a custom autoscaling policy is told about a deployment."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

Value = TypeVar("Value")
ByMetricAndReplica = dict[str, dict[Any, Any]]


class AutoscalingContext:
    """A deployment's state and load. A measure may be given as a function, to be called if read.

    Request counts are aggregated over the look-back period. Times are Unix seconds.
    """

    def __init__(
        self,
        deployment_id: Any,
        deployment_name: str,
        app_name: str | None,
        current_num_replicas: int,
        target_num_replicas: int,
        running_replicas: list[Any],
        total_num_requests: float | Callable[[], float],
        total_queued_requests: float | Callable[[], float] | None,
        aggregated_metrics: ByMetricAndReplica | Callable[[], ByMetricAndReplica] | None,
        raw_metrics: ByMetricAndReplica | Callable[[], ByMetricAndReplica] | None,
        capacity_adjusted_min_replicas: int,
        capacity_adjusted_max_replicas: int,
        policy_state: dict[str, Any],
        last_scale_up_time: float | None,
        last_scale_down_time: float | None,
        current_time: float | None,
        config: Any,
    ) -> None:
        self.deployment_id = deployment_id
        self.deployment_name = deployment_name
        self.app_name = app_name
        self.current_num_replicas = current_num_replicas
        self.target_num_replicas = target_num_replicas
        self.running_replicas = running_replicas
        self._ongoing = total_num_requests
        self._queued = total_queued_requests
        self._aggregated = aggregated_metrics
        self._raw = raw_metrics
        self.capacity_adjusted_min_replicas = capacity_adjusted_min_replicas
        self.capacity_adjusted_max_replicas = capacity_adjusted_max_replicas
        self.policy_state = policy_state
        self.last_scale_up_time = last_scale_up_time
        self.last_scale_down_time = last_scale_down_time
        self.current_time = current_time
        self.config = config

    @cached_property
    def total_num_requests(self) -> float:
        """Requests that are running or queued."""
        return _value(self._ongoing)

    @cached_property
    def total_queued_requests(self) -> float:
        """The part of `total_num_requests` that waits at callers for a slot."""
        return _value(self._queued or 0.0)

    @property
    def total_running_requests(self) -> float:
        """The part of `total_num_requests` that is not queued at callers."""
        return max(0.0, self.total_num_requests - self.total_queued_requests)

    @cached_property
    def aggregated_metrics(self) -> ByMetricAndReplica | None:
        """One number for each key of `record_autoscaling_stats()` and each replica."""
        return None if self._aggregated is None else _value(self._aggregated)

    @cached_property
    def raw_metrics(self) -> ByMetricAndReplica | None:
        """The series behind `aggregated_metrics`."""
        return None if self._raw is None else _value(self._raw)


def _value(given: Value | Callable[[], Value]) -> Value:
    return given() if callable(given) else given
