"""Checks our version of Ray's rule against Ray's own policy function, on a replay's inputs."""

import sys
from pathlib import Path
from unittest import mock

from ray.serve import autoscaling_policy
from ray.serve import config as ray_config

from sunglint.serve._autoscaling.config import AutoscalingConfig, bounded, first_size
from sunglint.serve._autoscaling.ray_rule import RayRule
from sunglint.serve._replay.simulation import Setting, simulate
from sunglint.serve._replay.traces import read_csv

_QUICK = {"upscale_delay_s": 2, "downscale_delay_s": 10, "look_back_period_s": 12}
SETTINGS = [
    {},
    _QUICK | {"min_replicas": 0, "downscale_to_zero_delay_s": 3},
    _QUICK | {"min_replicas": 0, "upscaling_factor": 2.5, "downscaling_factor": 0.3},
    _QUICK | {"smoothing_factor": 0.5, "aggregation_function": "max", "target_ongoing_requests": 3},
]


class BothRules:
    """Answers with our rule, and notes where Ray's would have answered otherwise."""

    def __init__(self, settings):
        self.config = AutoscalingConfig(**settings)
        self.decisions, self.differences = 0, []
        self._ours = RayRule(self.config)
        self._ray_config = ray_config.AutoscalingConfig(**settings)
        self._ray = autoscaling_policy._apply_autoscaling_config(
            autoscaling_policy.default_autoscaling_policy
        )
        self._state, self._now = {}, 0.0

    def time(self):
        """Ray's policy reads its clock here."""
        return self._now

    def decide(self, observation, now):
        decision, self._now = self._ours.decide(observation, now), now
        context = ray_config.AutoscalingContext(
            *(None, "deployment", "app", observation.ready, observation.target, []),
            *(decision.inputs["ongoing"], None, None, None),
            *(self.config.min_replicas, self.config.max_replicas, dict(self._state)),
            *(None, None, now, self._ray_config),
        )
        size, self._state = self._ray(context)
        self.decisions += 1
        if bounded(size, self.config) != decision.replicas:
            self.differences.append((now, size, decision))
        return decision


def check(requests, settings):
    """The number of decisions, the number of changes, and the decisions that differ."""
    both = BothRules(settings | {"max_replicas": 64})
    with mock.patch.object(autoscaling_policy, "time", both):
        outcome = simulate(requests, both, first_size(both.config), Setting(startup_s=10))
    return both.decisions, len(outcome.changes), both.differences


def main(trace, service):
    requests, agrees = read_csv(Path(trace), service), True
    print("Our version of Ray's rule against Ray's policy function")
    for settings in SETTINGS:
        decisions, changes, differences = check(requests, settings)
        agrees &= not differences
        print(
            f"{'MISSED' if differences else 'met'}: {len(differences)} of {decisions:,} decisions "
            f"differ ({changes} changes) with {settings or 'the defaults'}",
            *differences[:1],
        )
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
