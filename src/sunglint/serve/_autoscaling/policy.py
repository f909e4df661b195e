"""Chooses the pure object that sizes one deployment, in production and in a replay alike."""

from __future__ import annotations

from typing import Protocol

from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._autoscaling.decision import Decision, Observation
from sunglint.serve._autoscaling.ray_rule import RayRule


class Policy(Protocol):
    def decide(self, observation: Observation, now: float) -> Decision:
        """Called when load is reported or the replicas change, and at the last `again_at`."""


def policy_for(config: AutoscalingConfig) -> Policy:
    return RayRule(config)


def history_needed_s(config: AutoscalingConfig) -> float:
    """The longest window that a policy will ask its `Load` about."""
    return config.look_back_period_s
