"""The life of a run, with no I/O.

Entering a state yields that state's commands. The shell (`_controller.py`) carries them out, and
answers with exactly one event: they were all done, one failed, or the user interrupted. The
machine turns the event into an outcome, asking the failure policy where there is a choice, and
`TRANSITIONS` gives the next state.

The first fatal error is the run's error. Later ones, from cleaning up, are kept beside it.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from sunglint.train._errors import (
    ControllerError,
    TrainingFailedError,
    WorkerGroupError,
    headline,
    is_death,
)
from sunglint.train._policies import FailurePolicy, Fault, GroupShape, ScalingPolicy


class State(Enum):
    INITIALIZING = auto()
    SCHEDULING = auto()
    RESCHEDULING = auto()
    RUNNING = auto()
    RESTARTING = auto()
    SHUTTING_DOWN = auto()
    FINISHED = auto()
    ERRORED = auto()
    ABORTED = auto()


class Outcome(Enum):
    DONE = auto()
    RETRY = auto()
    RAISE = auto()
    ABORT = auto()


DONE, RETRY, RAISE, ABORT = Outcome

TRANSITIONS: dict[State, dict[Outcome, State]] = {
    State.INITIALIZING: {
        DONE: State.SCHEDULING,
        RAISE: State.SHUTTING_DOWN,
        ABORT: State.ABORTED,
    },
    State.SCHEDULING: {
        DONE: State.RUNNING,
        RETRY: State.RESCHEDULING,
        RAISE: State.SHUTTING_DOWN,
        ABORT: State.ABORTED,
    },
    State.RESCHEDULING: {
        DONE: State.SCHEDULING,
        RAISE: State.SHUTTING_DOWN,
        ABORT: State.ABORTED,
    },
    State.RUNNING: {
        DONE: State.SHUTTING_DOWN,
        RETRY: State.RESTARTING,
        RAISE: State.SHUTTING_DOWN,
        ABORT: State.ABORTED,
    },
    State.RESTARTING: {
        DONE: State.SCHEDULING,
        RAISE: State.SHUTTING_DOWN,
        ABORT: State.ABORTED,
    },
    State.SHUTTING_DOWN: {
        DONE: State.FINISHED,
        RAISE: State.ERRORED,
        ABORT: State.ABORTED,
    },
    State.FINISHED: {},
    State.ERRORED: {},
    State.ABORTED: {},
}


def is_terminal(state: State) -> bool:
    return not TRANSITIONS[state]


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Failed:
    error: Exception
    progressed: bool = False
    """Whether the attempt completed any report."""


@dataclass(frozen=True)
class Interrupted:
    signal: BaseException


Event = Done | Failed | Interrupted


@dataclass(frozen=True)
class Announce:
    """Tell the callbacks, and through them the timeline, that a state was entered."""

    state: State
    attempt: int
    at: float
    reason: str | None


@dataclass(frozen=True)
class CheckStorage:
    pass


@dataclass(frozen=True)
class StartWorkers:
    shape: GroupShape


@dataclass(frozen=True)
class Supervise:
    """Serve the workers' reports until every training loop has returned."""


@dataclass(frozen=True)
class StopWorkers:
    """Does nothing if there are none."""


@dataclass(frozen=True)
class Pause:
    seconds: float


Command = Announce | CheckStorage | StartWorkers | Supervise | StopWorkers | Pause


class RunStateMachine:
    def __init__(
        self, scaling: ScalingPolicy, failures: FailurePolicy, first_attempt: int = 1
    ) -> None:
        self.state = State.INITIALIZING
        self.attempt = first_attempt
        self.error: TrainingFailedError | None = None
        self.later_errors: list[Exception] = []
        self.interruption: BaseException | None = None
        self._scaling = scaling
        self._failures = failures
        self._retried: TrainingFailedError | None = None
        self._delay_s = 0.0

    def start(self, now: float) -> list[Command]:
        return self._enter(State.INITIALIZING, now, None)

    def handle(self, event: Event, now: float) -> list[Command]:
        outcome, reason = self._judge(event)
        following = TRANSITIONS[self.state][outcome]
        if outcome is DONE and self.state in (State.RESTARTING, State.RESCHEDULING):
            self.attempt += 1
            self._retried = None
        return self._enter(following, now, reason)

    def _judge(self, event: Event) -> tuple[Outcome, str | None]:
        if isinstance(event, Interrupted):
            self.interruption = event.signal
            return ABORT, type(event.signal).__name__
        if isinstance(event, Done):
            return (DONE, None) if self.error is None else (RAISE, headline(self.error))

        error = event.error
        failure = error if isinstance(error, WorkerGroupError) else ControllerError(error)
        if RETRY in TRANSITIONS[self.state]:
            decision = self._failures.decide(self._fault(error), event.progressed)
            if decision.retry:
                self._retried, self._delay_s = failure, decision.delay_s
                return RETRY, headline(failure)
        # If cleaning up for a retry fails, what was to be retried is still the first error.
        self.error = self.error or self._retried or failure
        if self.error is not failure:
            self.later_errors.append(error)
        return RAISE, headline(self.error)

    def _fault(self, error: Exception) -> Fault:
        if not isinstance(error, WorkerGroupError):
            return Fault.CONTROLLER
        if self.state is State.RUNNING:
            return Fault.WORKER
        died = any(map(is_death, error.worker_failures.values()))
        return Fault.START if died else Fault.CONTROLLER

    def _enter(self, state: State, now: float, reason: str | None) -> list[Command]:
        self.state = state
        announce = Announce(state, self.attempt, now, reason)
        match state:
            case State.INITIALIZING:
                return [announce, CheckStorage()]
            case State.SCHEDULING:
                return [announce, StartWorkers(self._scaling.shape())]
            case State.RUNNING:
                return [announce, Supervise()]
            case State.RESTARTING | State.RESCHEDULING:
                return [announce, StopWorkers(), Pause(self._delay_s)]
            case State.SHUTTING_DOWN:
                return [announce, StopWorkers()]
            case _:
                # An abort, or a failure to announce SHUTTING_DOWN, leaves workers to stop.
                return [StopWorkers(), announce]
