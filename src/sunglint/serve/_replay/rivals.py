"""The rules that a replay shows beside the deployment's own: Knative's, and a fixed size."""

from __future__ import annotations

import math

from sunglint.serve._autoscaling.config import AutoscalingConfig, bounded
from sunglint.serve._autoscaling.decision import Decision, Observation

_TICK_S = 2.0
_STABLE_S = 60.0
_PANIC_S = 6.0
_PANIC_RATIO = 2
_MOST_UP, _MOST_DOWN = 1000, 2
_TO_ZERO_GRACE_S = 30.0


class KnativeRule:
    """Knative's pod autoscaler with its defaults, aiming at the config's target and bounds."""

    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._tick_at = 0.0
        self._panicked_at: float | None = None
        self._panic_size = 0
        self._needed_at = 0.0

    def decide(self, observation: Observation, now: float) -> Decision:
        load, target = observation.load, observation.target
        # Its activator does not wait for the tick when a request finds no replica.
        latest = load.ongoing(0, "mean")
        if now < self._tick_at and (target or not latest):
            return Decision(target, "between ticks", {}, self._tick_at)
        self._tick_at = (now // _TICK_S + 1) * _TICK_S
        ready = max(1, observation.ready)
        stable, panic = (
            math.ceil((load.ongoing(window_s, "mean") or 0) / self._config.target_ongoing_requests)
            for window_s in (_STABLE_S, _PANIC_S)
        )
        if panic >= _PANIC_RATIO * ready:
            self._panicked_at = now
        elif self._panicked_at is not None and now - self._panicked_at > _STABLE_S:
            self._panicked_at, self._panic_size = None, 0
        size = stable if self._panicked_at is None else max(stable, panic)
        size = max(ready // _MOST_DOWN, min(_MOST_UP * ready, size))
        if self._panicked_at is not None:
            size = self._panic_size = max(size, self._panic_size)
        if size or latest:
            size, self._needed_at = max(1, size), now
        elif target and now - self._needed_at < _TO_ZERO_GRACE_S:
            size = 1
        size = bounded(size, self._config)
        is_idle = not (stable or latest) and self._panicked_at is None
        at_rest = is_idle and size == self._config.min_replicas
        reason = "stable" if self._panicked_at is None else "panic"
        inputs = {"stable": stable, "panic": panic}
        return Decision(size, reason, inputs, None if at_rest else self._tick_at)


class FixedSize:
    def decide(self, observation: Observation, now: float) -> Decision:
        return Decision(observation.target, "a fixed size", {}, None)
