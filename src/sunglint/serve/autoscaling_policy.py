"""Ray's autoscaling rule, to select as a deployment's policy or to call from a custom one."""

from __future__ import annotations

from typing import Any

from sunglint.serve._autoscaling.context import AutoscalingContext
from sunglint.serve._autoscaling.ray_rule import wanted_by_ray
from sunglint.serve._autoscaling.windows import TimeStampedValue, merge_windows

__all__ = [
    "TimeStampedValue",
    "default_autoscaling_policy",
    "merge_windows",
    "replica_queue_length_autoscaling_policy",
]


def replica_queue_length_autoscaling_policy(
    ctx: AutoscalingContext,
) -> tuple[float, dict[str, Any]]:
    """The ongoing requests divided by their target, before factors, delays and bounds."""
    ready, ongoing = ctx.current_num_replicas, ctx.total_num_requests
    wanted = wanted_by_ray(ongoing, ready, ctx.target_num_replicas, ctx.config)
    return wanted, ctx.policy_state if ongoing and not ready else {}


default_autoscaling_policy = replica_queue_length_autoscaling_policy
