"""Whether a failure is retried, and after how long."""

from __future__ import annotations

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from sunglint.core.specs import UNLIMITED
from sunglint.train._config import FailureConfig
from sunglint.train._controller.states import State
from sunglint.train._errors import NODE_LOSS, TrainingFailedError, WorkerGroupError, is_death
from sunglint.train._hooks.arguments import FailureDecision
from sunglint.train._scaling.preemption import PreemptionError

FIRST_DELAY_S = 0.25
LONGEST_DELAY_S = 30.0
MOST_FAILED_STARTS_IN_A_ROW = 5


class Verdict(NamedTuple):
    decision: FailureDecision
    delay_s: float = 0.0


GIVE_UP = Verdict(FailureDecision.RAISE)


class _Budget(Enum):
    WORKERS = auto()
    CONTROLLER = auto()
    PREEMPTION = auto()


class FailurePolicy:
    """Charges each failure to its own budget, and slows a run that fails without progress."""

    def __init__(self, config: FailureConfig) -> None:
        self._limits = {
            _Budget.WORKERS: config.max_failures,
            _Budget.CONTROLLER: config.controller_failure_limit,
            _Budget.PREEMPTION: config.max_preemption_failures,
        }
        self._spent: Counter[_Budget] = Counter()
        self._fruitless = 0
        self._failed_starts = 0

    def decide(self, error: TrainingFailedError, state: State, progressed: bool) -> Verdict:
        """`progressed` is whether the failed attempt stored a checkpoint, or trained for long."""
        if (budget := _budget_for(error, state)) is None:
            return GIVE_UP
        self._spent[budget] += 1
        self._fruitless = 0 if progressed else self._fruitless + 1
        in_a_row = 1 if progressed else self._failed_starts + 1
        self._failed_starts = in_a_row if budget is _Budget.CONTROLLER else 0
        limit = self._limits[budget]
        if limit != UNLIMITED and self._spent[budget] > limit:
            return GIVE_UP
        if self._failed_starts >= MOST_FAILED_STARTS_IN_A_ROW:
            return GIVE_UP
        if self._fruitless < 2:
            return Verdict(FailureDecision.RETRY)
        doublings = min(self._fruitless - 2, 16)
        return Verdict(FailureDecision.RETRY, min(FIRST_DELAY_S * 2**doublings, LONGEST_DELAY_S))


def _budget_for(error: TrainingFailedError, state: State) -> _Budget | None:
    """None for what another attempt would not cure."""
    if state is State.INITIALIZING:
        return None
    if isinstance(error, PreemptionError):
        return _Budget.PREEMPTION
    if isinstance(error, WorkerGroupError):
        if state in (State.RUNNING, State.PREEMPTING):
            return _Budget.WORKERS
        if any(map(is_death, error.worker_failures.values())):
            return _Budget.CONTROLLER
    return _Budget.CONTROLLER if error.fault.detail == NODE_LOSS else None
