"""Moves a deployment's size towards what it needs, at the user's pace or else at ours. Pure.

A factor or a delay that the user set means what it does in Ray. Without a delay, growth is
immediate, and shrinking goes only as far as the highest recent need.
"""

from __future__ import annotations

import math
from collections import deque

from sunglint.serve._autoscaling.config import AutoscalingConfig, bounded
from sunglint.serve._autoscaling.decision import Observation
from sunglint.serve._autoscaling.ray_rule import LOOK_AGAIN_S, Delay, damped

_SETTLE_S = 10.0
_LAST_REPLICA_S = 30.0
_RESERVE_S, _RESERVE_STARTUPS, _LONGEST_RESERVE_S = 35.0, 8, 600.0


class _Highest:
    """The highest of some sizes, each of which counts until its own time."""

    def __init__(self) -> None:
        self._kept: deque[tuple[float, float]] = deque()

    def add(self, size: float, until: float) -> None:
        while self._kept and self._kept[-1][0] <= size:
            self._kept.pop()
        self._kept.append((size, until))

    def at(self, now: float) -> tuple[float, float]:
        """The size, and until when it counts."""
        while self._kept and self._kept[0][1] <= now:
            self._kept.popleft()
        return self._kept[0] if self._kept else (0.0, now)


class Pace:
    def __init__(self, config: AutoscalingConfig, tolerance: float = 0.0) -> None:
        """It does not shrink for a need within the share `tolerance` of the size."""
        given = config.model_fields_set
        self._config, self._tolerance = config, tolerance
        self._holds = "downscale_delay_s" not in given
        self._holds_last = self._holds and "downscale_to_zero_delay_s" not in given
        self._delay = Delay(
            config.upscale_delay_s if "upscale_delay_s" in given else 0.0,
            0.0 if self._holds else config.downscale_delay_s,
            _LAST_REPLICA_S if self._holds_last else config.downscale_to_zero_delay_s,
        )
        self._needs, self._reserves = _Highest(), _Highest()
        self._settled_at: float | None = None
        self.due_at: float | None = None
        """When the last answer may change even if the need does not."""
        self.remark = ""
        """What stood between the need and the last answer, to end a decision's reason."""

    def size(self, observation: Observation, now: float, need: float, reserve: float = 0) -> int:
        """The size to have now. A `reserve` is a need that is remembered for longer."""
        config, target, ready = self._config, observation.target, observation.ready
        self._remember(observation, now, need, reserve)
        self.due_at, self.remark = None, ""
        size = damped(need, ready, config)
        if size != math.ceil(need):
            self.remark = f"; the factor makes {size} of {math.ceil(need)}"
        if size < target and (self._holds if target > 1 else self._holds_last):
            size = self._held(observation, now, need)
        wish = size
        if ready or size <= target:
            size = self._delay.apply(size, target, now)
            self.due_at = self._delay.due_at or self.due_at
        size, within = bounded(size, config), bounded(wish, config)
        if within != wish:
            self.remark = f"; {'max' if wish > within else 'min'}_replicas is {within}"
            if within == target:
                self.due_at = None
        if size != target:
            self._settled_at, self.due_at = now + _SETTLE_S, now + LOOK_AGAIN_S
        return size

    def _remember(self, observation: Observation, now: float, need: float, reserve: float) -> None:
        # The longer a replica takes to get back, the more it is worth keeping.
        startup_s = observation.startup_s or 0.0
        if self._settled_at is None:
            # Whatever called for the present size was before this object's time.
            self._settled_at, need = now, max(need, observation.target)
        self._needs.add(need, now + _SETTLE_S + startup_s)
        reserve_s = min(_RESERVE_S + _RESERVE_STARTUPS * startup_s, _LONGEST_RESERVE_S)
        self._reserves.add(reserve, now + reserve_s)

    def _held(self, observation: Observation, now: float, need: float) -> int:
        assert self._settled_at is not None
        highest, until = max(self._needs.at(now), self._reserves.at(now))
        if math.ceil(highest) > math.ceil(need):
            self.remark = f"; the highest recent need is {math.ceil(highest)}"
        if now < self._settled_at:
            self.due_at = self._settled_at
            return observation.target
        self.due_at = until if highest > need else None
        if math.ceil(highest) >= observation.target * (1 - self._tolerance):
            return observation.target
        return damped(highest, max(observation.ready, math.ceil(highest)), self._config)
