"""The decisions of a run, as values: its size, whether to retry, and which checkpoints to keep."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple, Protocol

from sunglint.core.specs import UNLIMITED
from sunglint.train._config import CheckpointConfig, FailureConfig, ScalingConfig
from sunglint.train._metrics import Metrics, merit


class GroupShape(NamedTuple):
    """The workers that one attempt asks for."""

    resources: dict[str, float]
    selectors: list[dict[str, str]]
    """One for each worker."""
    strategy: str


class ScalingPolicy(Protocol):
    def shape(self) -> GroupShape: ...


class FixedScalingPolicy:
    def __init__(self, config: ScalingConfig) -> None:
        self._config = config

    def shape(self) -> GroupShape:
        config = self._config
        return GroupShape(config._resources(), config._selectors(), config.placement_strategy)


class Fault(Enum):
    WORKER = "a worker raised or died while training"
    START = "a worker died before training began"
    CONTROLLER = "anything else, which another attempt would not cure"


class FailureDecision(NamedTuple):
    retry: bool
    delay_s: float = 0.0


FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 30.0
MOST_FAILED_STARTS_IN_A_ROW = 5


class FailurePolicy:
    """Charges each fault to its own budget, and slows a run that fails without progress."""

    def __init__(self, config: FailureConfig) -> None:
        self._limits = {
            Fault.WORKER: config.max_failures,
            Fault.START: config.controller_failure_limit,
            Fault.CONTROLLER: 0,
        }
        self._spent: Counter[Fault] = Counter()
        self._fruitless = 0
        self._failed_starts = 0

    def decide(self, fault: Fault, progressed: bool) -> FailureDecision:
        """`progressed` is whether the failed attempt completed any report."""
        self._spent[fault] += 1
        self._fruitless = 0 if progressed else self._fruitless + 1
        self._failed_starts = self._failed_starts + 1 if fault is Fault.START else 0
        limit = self._limits[fault]
        if limit != UNLIMITED and self._spent[fault] > limit:
            return FailureDecision(retry=False)
        if self._failed_starts >= MOST_FAILED_STARTS_IN_A_ROW:
            return FailureDecision(retry=False)
        if self._fruitless < 2:
            return FailureDecision(retry=True)
        doublings = min(self._fruitless - 2, 16)
        return FailureDecision(True, min(FIRST_DELAY_S * 2**doublings, LONGEST_DELAY_S))


def checkpoints_to_keep(reports: Sequence[Metrics], config: CheckpointConfig) -> list[int]:
    """Take checkpoints' metrics, oldest first. Return the positions to keep, worst first."""
    ranked = list(range(len(reports)))
    if attribute := config.checkpoint_score_attribute:
        ranked.sort(key=lambda i: merit(reports[i], attribute, config.checkpoint_score_order))
    if config.num_to_keep is None:
        return ranked
    kept = {*ranked[-config.num_to_keep :], len(reports) - 1}
    return [position for position in ranked if position in kept]
