"""Ray's rule, and its meaning of factors and delays, which the other rules share. Pure."""

from __future__ import annotations

import math

from sunglint.serve._autoscaling.config import AutoscalingConfig, bounded
from sunglint.serve._autoscaling.decision import Decision, Observation, covered_s

# How often a rule looks at a window that old load is still sliding out of.
LOOK_AGAIN_S = 0.5
# Subtracting two large times can come out a little short.
_CLOCK_ERROR_S = 1e-6


def wanted_by_ray(ongoing: float, ready: int, target: int, config: AutoscalingConfig) -> float:
    if ready:
        # Not simplified, so that it rounds as Ray's does.
        return ready * (ongoing / (config.target_ongoing_requests * ready))
    return max(math.ceil(config.get_upscaling_factor()), target) if ongoing else target


def damped(wanted: float, ready: int, config: AutoscalingConfig) -> int:
    """The step from `ready` to `wanted`, times its factor. A step down is at least one."""
    if not ready:
        return math.ceil(wanted)
    factor = config.get_upscaling_factor() if wanted > ready else config.get_downscaling_factor()
    size = math.ceil(ready + factor * (wanted - ready))
    return max(0, size - 1 if size == ready > math.ceil(wanted) else size)


class Delay:
    """Lets a change through once the wish for it has kept its direction for the whole delay."""

    def __init__(self, up_s: float, down_s: float, to_zero_s: float | None) -> None:
        self._up_s = up_s
        self._down_s = down_s
        self._to_zero_s = down_s if to_zero_s is None else to_zero_s
        self._direction = 0
        self._since = 0.0
        self.due_at: float | None = None

    def apply(self, wanted: int, target: int, now: float) -> int:
        direction = (wanted > target) - (wanted < target)
        if direction != self._direction:
            self._direction, self._since = direction, now
        self.due_at = None
        if not direction:
            return target
        delay_s = self._up_s if direction > 0 else self._down_s if target > 1 else self._to_zero_s
        if now - self._since + _CLOCK_ERROR_S < delay_s:
            self.due_at = self._since + delay_s
            return target
        self._direction = 0
        # The last replica has a wait of its own.
        return max(1, wanted) if target > 1 else wanted


def without_data(observation: Observation, config: AutoscalingConfig) -> Decision:
    return Decision(bounded(observation.target, config), "no load has been reported", {}, None)


class RayRule:
    """Ray's default policy, with Ray's default for every setting that the user left out."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._delay = Delay(
            config.upscale_delay_s, config.downscale_delay_s, config.downscale_to_zero_delay_s
        )

    def decide(self, observation: Observation, now: float) -> Decision:
        config, load = self._config, observation.load
        target, ready = observation.target, observation.ready
        window_s, function = config.look_back_period_s, config.aggregation_function.value
        ongoing = load.ongoing(window_s, function)
        if ongoing is None:
            return without_data(observation, config)
        latest = load.ongoing(0, "mean") or 0.0
        if not ready:
            ongoing = ongoing or latest  # The first request has had no time to move the aggregate.
        size = damped(wanted_by_ray(ongoing, ready, target, config), ready, config)
        if ready or not size:
            size = self._delay.apply(size, target, now)
        size = bounded(size, config)
        if size != target or latest or load.ongoing(window_s, "mean"):
            again_at = min(now + LOOK_AGAIN_S, self._delay.due_at or math.inf) if ready else None
        else:
            again_at = self._delay.due_at if target > config.min_replicas else None
        window_s = covered_s(load, window_s)
        reason = (
            f"{ongoing:.1f} ongoing ({function}) over the last {window_s:g} s, "
            f"target {config.target_ongoing_requests:g}, by Ray's rule"
        )
        return Decision(size, reason, {"ongoing": ongoing, "window_s": window_s}, again_at)
