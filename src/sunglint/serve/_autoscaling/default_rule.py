"""Sunglint's own rule: the target over 15 s, bursts over 2 s, and slots kept for the next. Pure."""

from __future__ import annotations

import math

from sunglint.serve._autoscaling.config import AutoscalingConfig
from sunglint.serve._autoscaling.decision import Decision, Observation
from sunglint.serve._autoscaling.demand import Demand, aggregated_demand, demand, service_time
from sunglint.serve._autoscaling.pace import Pace
from sunglint.serve._autoscaling.ray_rule import LOOK_AGAIN_S, without_data

STEADY_S = 15.0
_RECENT_S = 2.0
_TOLERANCE = 0.1
"""A need within this share of the present size is no reason to change."""
_BURST_DEVIATIONS = 4
_FULLEST = 0.8
"""The share of its slots that the recent load may fill, since moments go above their mean."""
_LEAST_TOP_UP = 1.25
_ROUNDING = 1e-6


class DefaultRule:
    def __init__(self, config: AutoscalingConfig) -> None:
        self._config = config
        self._pace = Pace(config, _TOLERANCE)
        self._user_measures = bool(
            config.model_fields_set & {"look_back_period_s", "aggregation_function"}
        )
        self._is_new = True
        self._burst_at = -math.inf
        self._service_s: float | None = None

    def decide(self, observation: Observation, now: float) -> Decision:
        config, load = self._config, observation.load
        ongoing = load.ongoing(0, "mean")
        if ongoing is None:
            return without_data(observation, config)
        self._service_s = service_time(load, STEADY_S) or self._service_s
        if self._user_measures:
            window_s, function = config.look_back_period_s, config.aggregation_function.value
            cause = aggregated_demand(
                load, window_s, function, config.target_ongoing_requests, self._service_s
            )
            need, reserve = cause.replicas, 0.0
            note = "" if function == "mean" else f" ({function})"
        else:
            window_s = STEADY_S
            cause, need, reserve, note = self._measure(observation, now)
        reason = f"{cause.describe()}{note}, target {config.target_ongoing_requests:g}"
        if ongoing and not observation.ready and (wake := self._wake(observation, ongoing)) > need:
            need, reason = wake, f"{ongoing:g} waiting and no replica ready"
        if self._is_new:
            # The present size may be kept for a burst that came before this object's time.
            self._is_new, reserve = False, max(reserve, observation.target)
        size = self._pace.size(observation, now, _tidied(need), _tidied(reserve))
        again_at = self._pace.due_at
        if ongoing or load.ongoing(window_s, "mean") or load.rejected(window_s):
            again_at = min(now + LOOK_AGAIN_S, again_at or math.inf)
        inputs = {
            "ongoing": cause.ongoing,
            "rejected": cause.rejected,
            "window_s": cause.window_s,
            "need": need,
            "ready": observation.ready,
            "service_s": self._service_s or 0.0,
            "startup_s": observation.startup_s or 0.0,
        }
        return Decision(size, reason + self._pace.remark, inputs, again_at)

    def _measure(self, observation: Observation, now: float) -> tuple[Demand, float, float, str]:
        """The demand that decides, the need, the reserve, and a note for the reason."""
        size, target = observation.target, self._config.target_ongoing_requests
        steady = demand(observation, STEADY_S, target, self._service_s)
        recent = demand(observation, _RECENT_S, target, self._service_s)
        reserve = min(
            recent.replicas, recent.offered / (_FULLEST * observation.max_ongoing_requests)
        )
        cause, need, note = steady, steady.replicas, ""
        if need < size * (1 + _TOLERANCE):
            need = min(need, size)
        if self._is_burst(steady, recent, observation.load.known_s()):
            self._burst_at = now
            cause, need = recent, recent.replicas
        elif now < self._burst_at + STEADY_S and min(size, recent.replicas) > need:
            # The longer window has yet to catch up with the burst, which may be the new level.
            cause, need = recent, min(size, recent.replicas)
        if reserve > need:
            cause, need, note = recent, reserve, " and slots running out"
        if observation.ready < size < need and math.ceil(need) < size * _LEAST_TOP_UP:
            # A burst that is still being measured would otherwise be met one replica at a time.
            need = size
        if cause.replicas * target < cause.ongoing - _ROUNDING:
            note = ", some only a backlog"
        return cause, need, reserve, note

    def _is_burst(self, steady: Demand, recent: Demand, known_s: float) -> bool:
        """Whether the recent demand is above the steady one by more than chance explains."""
        target = self._config.target_ongoing_requests
        # Soon after a deploy the burst is most of what is known, and would pass for the usual.
        usual = max(1.0, steady.replicas * min(1.0, known_s / STEADY_S))
        # A Poisson count's variance is its mean, less what averaging over short requests removes.
        variance = usual * target * min(1.0, 2 * (self._service_s or _RECENT_S) / _RECENT_S)
        return recent.replicas > usual + _BURST_DEVIATIONS * math.sqrt(variance) / target

    def _wake(self, observation: Observation, waiting: float) -> float:
        """A slot for every request that waits."""
        room = max(observation.max_ongoing_requests, self._config.target_ongoing_requests)
        return self._config.get_upscaling_factor() * max(1.0, waiting / room)


def _tidied(need: float) -> float:
    """Without the error of averaging, which would round a need of 2 up to 3."""
    return round(need) if round(need) and abs(need - round(need)) < _ROUNDING else need
