"""Replays one trace under a deployment's rule and its rivals."""

from __future__ import annotations

import math
from collections.abc import Sequence

from sunglint.serve._autoscaling.config import AutoscalingConfig, bounded, first_size
from sunglint.serve._autoscaling.default_rule import DefaultRule
from sunglint.serve._autoscaling.policy import Policy
from sunglint.serve._autoscaling.ray_rule import RayRule
from sunglint.serve._replay.rivals import FixedSize, KnativeRule
from sunglint.serve._replay.simulation import Outcome, Request, Setting, simulate

OURS, RAY, KNATIVE = "Sunglint", "Ray", "Knative"


def compare_rules(
    requests: Sequence[Request], config: AutoscalingConfig, setting: Setting
) -> dict[str, Outcome]:
    """Every rule sees the same exact load, and starts from the same size."""
    rules: dict[str, Policy] = {
        OURS: DefaultRule(config),
        RAY: RayRule(config),
        KNATIVE: KnativeRule(config),
    }
    size = first_size(config)
    return {name: simulate(requests, rule, size, setting) for name, rule in rules.items()}


def compare(
    requests: Sequence[Request], config: AutoscalingConfig, setting: Setting, fixed: int | None
) -> dict[str, Outcome]:
    """The rules and a fixed size, by default the least that costs as much as Sunglint's rule."""
    outcomes = compare_rules(requests, config, setting)
    if fixed is None:
        mean = outcomes[OURS].replica_seconds / (max(map(sum, requests)) or 1)
        fixed = bounded(max(1, math.ceil(round(mean, 6))), config)
    return outcomes | {f"Fixed at {fixed}": simulate(requests, FixedSize(), fixed, setting)}


def summary(rule: str, outcome: Outcome) -> dict[str, str | float]:
    percentiles = outcome.wait_percentiles(50, 90, 99, 100)
    names = ("p50_wait_s", "p90_wait_s", "p99_wait_s", "max_wait_s")
    return {
        "rule": rule,
        "replica_seconds": round(outcome.replica_seconds),
        **{name: round(each, 2) for name, each in zip(names, percentiles, strict=True)},
        "changes": len(outcome.changes),
        "rejected": outcome.rejected,
    }
