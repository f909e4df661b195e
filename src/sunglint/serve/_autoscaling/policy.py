"""The pure objects that size one deployment, in production and in a replay alike."""

from __future__ import annotations

from typing import Protocol

from sunglint.serve._autoscaling.config import AutoscalingConfig, bounded
from sunglint.serve._autoscaling.decision import Decision, Observation
from sunglint.serve._autoscaling.default_rule import STEADY_S, DefaultRule
from sunglint.serve._autoscaling.pace import Pace
from sunglint.serve._autoscaling.ray_rule import RayRule, wanted_by_ray


class Policy(Protocol):
    def decide(self, observation: Observation, now: float) -> Decision:
        """Called when load is reported or the replicas change, and at the last `again_at`."""


def policy_for(config: AutoscalingConfig) -> Policy:
    return RayRule(config) if config.policy._is_ray_rule() else DefaultRule(config)


def history_needed_s(config: AutoscalingConfig) -> float:
    """The longest window that a policy will ask its `Load` about."""
    return max(config.look_back_period_s, STEADY_S)


class Proposals:
    """Applies the wake-up from zero, factors, delays and bounds to a custom policy's answers."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._pace = Pace(config)

    def decide(self, observation: Observation, now: float, proposed: float | None) -> Decision:
        """`proposed` is None while the policy has no answer."""
        config, target = self._config, observation.target
        waiting = 0.0 if observation.ready else observation.load.ongoing(0, "mean") or 0.0
        if waiting and (wake := wanted_by_ray(waiting, 0, target, config)) > (proposed or 0):
            need, reason = wake, f"{waiting:g} waiting and no replica ready"
        elif proposed is None:
            return Decision(bounded(target, config), "the policy gave no answer", {}, None)
        else:
            need, reason = max(0.0, proposed), f"the policy asked for {proposed:g}"
        size = self._pace.size(observation, now, need)
        inputs = {"need": need, "ready": observation.ready}
        return Decision(size, reason + self._pace.remark, inputs, self._pace.due_at)
