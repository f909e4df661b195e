"""The life of a run, with no I/O.

Each state has a list of commands. The shell (`shell.py`) carries out one at a time, and
answers each with one event: it is done, it failed, or it was interrupted. When the list ends or is
cut short, the state has an outcome, and `TRANSITIONS` gives the next state.

A failure cuts the list short, and the failure policy chooses the outcome. Once the run is ending,
nothing is retried and nothing is cut short, so every step of cleaning up has its turn. The first
error is the run's error; later ones become notes on it.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from sunglint.train._controller.failure_policy import GIVE_UP, FailurePolicy
from sunglint.train._controller.states import STATE_CLASSES, State, TrainControllerState
from sunglint.train._errors import (
    SETTINGS,
    ControllerError,
    TrainingFailedError,
    add_note,
    as_training_failure,
    blame_caller,
    headline,
)
from sunglint.train._faults import Fault, FaultKind
from sunglint.train._hooks.arguments import FailureDecision
from sunglint.train._scaling.policy import ResizeDecision
from sunglint.train._scaling.preemption import PreemptionInfo


class Outcome(Enum):
    DONE = auto()
    RESIZE = auto()
    PREEMPT = auto()
    RETRY = auto()
    RAISE = auto()
    ABORT = auto()


DONE, RESIZE, PREEMPT, RETRY, RAISE, ABORT = Outcome

_WAYS_OUT = {RAISE: State.SHUTTING_DOWN, ABORT: State.ABORTED}

TRANSITIONS: dict[State, dict[Outcome, State]] = {
    State.INITIALIZING: {DONE: State.SCHEDULING, **_WAYS_OUT},
    State.SCHEDULING: {DONE: State.RUNNING, RETRY: State.RESCHEDULING, **_WAYS_OUT},
    State.RUNNING: {
        DONE: State.SHUTTING_DOWN,
        RESIZE: State.RESIZING,
        PREEMPT: State.PREEMPTING,
        RETRY: State.RESTARTING,
        **_WAYS_OUT,
    },
    State.PREEMPTING: {
        DONE: State.SHUTTING_DOWN,
        RESIZE: State.RESIZING,
        PREEMPT: State.PREEMPTING,
        RETRY: State.RESTARTING,
        **_WAYS_OUT,
    },
    State.RESCHEDULING: {DONE: State.SCHEDULING, RETRY: State.RESCHEDULING, **_WAYS_OUT},
    State.RESTARTING: {DONE: State.SCHEDULING, RETRY: State.RESCHEDULING, **_WAYS_OUT},
    State.RESIZING: {DONE: State.SCHEDULING, RETRY: State.RESCHEDULING, **_WAYS_OUT},
    State.SHUTTING_DOWN: {DONE: State.FINISHED, RAISE: State.ERRORED, ABORT: State.ABORTED},
    State.FINISHED: {},
    State.ERRORED: {},
    State.ABORTED: {},
}


class Command(Enum):
    """What the shell is to do. It reads any details from the machine."""

    ANNOUNCE_START = auto()
    RECORD_STATE = auto()
    ANNOUNCE_STATE = auto()
    CHECK_STORAGE = auto()
    CHOOSE_SIZE = auto()
    START_WORKERS = auto()
    SUPERVISE = auto()
    STOP_WORKERS = auto()
    ABORT_WORKERS = auto()
    RELEASE = auto()
    """Give back whatever is still held, with no hook."""
    FINISH_VALIDATIONS = auto()
    RECORD_FAILURE = auto()
    ANNOUNCE_WORKER_ERRORS = auto()
    ANNOUNCE_DECISION = auto()
    BACK_OFF = auto()
    ANNOUNCE_SHUTDOWN = auto()
    ANNOUNCE_ABORT = auto()
    ANNOUNCE_RESULT = auto()


UNINTERRUPTED = frozenset({Command.RECORD_STATE, Command.RECORD_FAILURE, Command.RELEASE})
"""A signal waits for these, so that it can cost no record and leave nothing behind."""

_ENTRY = (Command.RECORD_STATE, Command.ANNOUNCE_STATE)
_STOP = (Command.STOP_WORKERS, Command.RELEASE)
_RECOVERY = (*_ENTRY, *_STOP, Command.BACK_OFF, Command.CHOOSE_SIZE)

COMMANDS: dict[State, tuple[Command, ...]] = {
    State.INITIALIZING: (
        Command.RECORD_STATE,
        Command.ANNOUNCE_START,
        Command.CHECK_STORAGE,
        Command.CHOOSE_SIZE,
    ),
    State.SCHEDULING: (*_ENTRY, Command.START_WORKERS),
    State.RUNNING: (*_ENTRY, Command.SUPERVISE),
    State.PREEMPTING: (*_ENTRY, Command.SUPERVISE),
    State.RESCHEDULING: _RECOVERY,
    State.RESTARTING: _RECOVERY,
    State.RESIZING: (*_ENTRY, *_STOP, Command.CHOOSE_SIZE),
    State.SHUTTING_DOWN: (*_ENTRY, *_STOP, Command.FINISH_VALIDATIONS, Command.ANNOUNCE_SHUTDOWN),
    State.FINISHED: (*_ENTRY, Command.ANNOUNCE_RESULT),
    State.ERRORED: (*_ENTRY, Command.ANNOUNCE_RESULT),
    State.ABORTED: (Command.ANNOUNCE_ABORT, Command.ABORT_WORKERS, Command.RELEASE, *_ENTRY),
}


@dataclass(frozen=True)
class Done:
    news: ResizeDecision | PreemptionInfo | None = None
    """The size from CHOOSE_SIZE, or why SUPERVISE ended before the training did."""


@dataclass(frozen=True)
class Failed:
    error: Exception
    progressed: bool = False
    """Whether the attempt stored a checkpoint, or trained for long."""


@dataclass(frozen=True)
class Interrupted:
    signal: BaseException
    name: str


Event = Done | Failed | Interrupted


class RunStateMachine:
    def __init__(self, policy: FailurePolicy, first_attempt: int, now: float) -> None:
        self.current: TrainControllerState = STATE_CLASSES[State.INITIALIZING](first_attempt, now)
        self.previous: TrainControllerState | None = None
        self.command: Command | None = None
        """The one to carry out next, or None when the run is over."""
        self.failures: list[TrainingFailedError] = []
        """All of them, in order."""
        self.judged: TrainingFailedError | None = None
        """The last one that went to the policy."""
        self.verdict = GIVE_UP
        self.error: TrainingFailedError | None = None
        self.interruption: BaseException | None = None
        self._policy = policy
        self._commands = deque(COMMANDS[State.INITIALIZING])
        self._outcome = DONE
        self._details: dict[str, Any] = {}
        """What the next state will be told of how the run came to it."""
        self._retried: TrainingFailedError | None = None
        self._advance(now)

    @property
    def state(self) -> State:
        return self.current.state

    def handle(self, event: Event, now: float) -> None:
        match event:
            case Done(news):
                self._on_news(news)
            case Failed(error, progressed):
                self._on_failure(error, progressed)
            case Interrupted(signal, name):
                self.interruption = self.interruption or signal
                if not self.state.is_terminal:
                    self._commands.clear()
                    self._outcome = ABORT
                    self._details = {"reason": name, "fault": Fault(FaultKind.ABORT, name)}
        self._advance(now)

    def _on_news(self, news: ResizeDecision | PreemptionInfo | None) -> None:
        if isinstance(news, PreemptionInfo):
            self._outcome, self._details = PREEMPT, {"preemption_info": news, "reason": str(news)}
        elif news is not None:
            self._details = {"scaling_decision": news}
            if self.command is Command.SUPERVISE:
                self._outcome, self._details["reason"] = RESIZE, news.reason

    def _on_failure(self, error: Exception, progressed: bool) -> None:
        failure = as_training_failure(error)
        # While the workers start, no training code has run. Only a bad setting is the user's.
        if self.command is Command.START_WORKERS and failure.fault.detail != SETTINGS:
            blame_caller(failure, FaultKind.SUNGLINT, failure.fault.detail)
        self.failures.append(failure)
        if self.state is State.SHUTTING_DOWN or self._outcome in (RETRY, RAISE):
            # Cleaning up has failed, or telling of another failure has.
            self._give_up(failure)
        elif not self.state.is_terminal:
            self._judge(failure, progressed)
        if self.command is not Command.RECORD_FAILURE:
            self._commands.appendleft(Command.RECORD_FAILURE)

    def _judge(self, failure: TrainingFailedError, progressed: bool) -> None:
        self.judged = failure
        was_training = self.command is Command.SUPERVISE
        self._commands = deque([Command.ANNOUNCE_WORKER_ERRORS] * was_training)
        self._commands.append(Command.ANNOUNCE_DECISION)
        try:
            self.verdict = self._policy.decide(failure, self.state, progressed)
        except Exception as broken:
            self.failures.append(ControllerError(broken))
            self._give_up(failure)
            self._give_up(self.failures[-1])
            return
        if self.verdict.decision is FailureDecision.RETRY and RETRY in TRANSITIONS[self.state]:
            self._retried = self._retried or failure
            self._outcome, self._details = RETRY, _details_of(failure)
        else:
            self._give_up(failure)

    def _give_up(self, failure: TrainingFailedError) -> None:
        # Until the next attempt begins, what was to be retried is still the first error.
        self.error = self.error or self._retried or failure
        if failure is not self.error:
            add_note(
                self.error,
                f"Then this failed too, through the fault of {failure.fault}: {headline(failure)}",
            )
        self.verdict, self._outcome, self._details = GIVE_UP, RAISE, _details_of(self.error)

    def _advance(self, now: float) -> None:
        if not self._commands and not self.state.is_terminal:
            self._enter(TRANSITIONS[self.state][self._outcome], now)
        self.command = self._commands.popleft() if self._commands else None

    def _enter(self, state: State, now: float) -> None:
        attempt = self.current.attempt
        if state is State.SCHEDULING and self.state is not State.INITIALIZING:
            attempt += 1
            self._retried = None
        self.previous, self.current = (
            self.current,
            STATE_CLASSES[state](attempt, now, **self._details),
        )
        self._commands = deque(COMMANDS[state])
        if state is not State.SHUTTING_DOWN or self.error is None:
            self._outcome, self._details = DONE, {}


def _details_of(error: TrainingFailedError) -> dict[str, Any]:
    return {"reason": headline(error), "fault": error.fault, "training_failed_error": error}
