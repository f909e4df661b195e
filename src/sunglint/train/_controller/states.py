"""The states of a run, as hooks see them."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from sunglint.train._errors import TrainingFailedError
    from sunglint.train._faults import Fault
    from sunglint.train._scaling.policy import ResizeDecision
    from sunglint.train._scaling.preemption import PreemptionInfo


class State(Enum):
    """The name of a state."""

    INITIALIZING = auto()
    SCHEDULING = auto()
    RESCHEDULING = auto()
    RUNNING = auto()
    PREEMPTING = auto()
    RESTARTING = auto()
    RESIZING = auto()
    SHUTTING_DOWN = auto()
    FINISHED = auto()
    ERRORED = auto()
    ABORTED = auto()

    @property
    def state_name(self) -> str:
        """Ray's spelling of `name`."""
        return self.name

    @property
    def is_terminal(self) -> bool:
        """Whether the run ends here."""
        return self in (State.FINISHED, State.ERRORED, State.ABORTED)


@dataclass(frozen=True)
class TrainControllerState:
    """One stay in a state. Each state has a subclass, such as `RunningState`."""

    state: ClassVar[State]
    attempt: int = 1
    at: float = 0.0
    """The Unix time of entry."""
    reason: str | None = None
    fault: Fault | None = None
    """Whose fault it is that the run is here, if a failure or an abort brought it."""
    training_failed_error: TrainingFailedError | None = None
    scaling_decision: ResizeDecision | None = None
    preemption_info: PreemptionInfo | None = None

    @property
    def _state_type(self) -> State:
        """Callbacks written for Ray have no other way to a state's name."""
        return self.state

    def is_terminal(self) -> bool:
        """Whether the run ends here."""
        return self.state.is_terminal


class InitializingState(TrainControllerState):
    """Checking the storage, and waiting until the fewest workers allowed can fit."""

    state = State.INITIALIZING


class SchedulingState(TrainControllerState):
    """Starting the group that `scaling_decision` describes."""

    state = State.SCHEDULING


class ReschedulingState(TrainControllerState):
    """Clearing up after a group that failed to start or to stop."""

    state = State.RESCHEDULING


class RunningState(TrainControllerState):
    """Training."""

    state = State.RUNNING


class PreemptingState(TrainControllerState):
    """Training, on nodes of which some are about to be taken away."""

    state = State.PREEMPTING


class RestartingState(TrainControllerState):
    """Stopping a group that failed while training."""

    state = State.RESTARTING


class ResizingState(TrainControllerState):
    """Stopping a healthy group, to start one of another size."""

    state = State.RESIZING


class ShuttingDownState(TrainControllerState):
    """Stopping the last group, and waiting for the validations that are left."""

    state = State.SHUTTING_DOWN

    @property
    def next_state(self) -> TrainControllerState:
        """Where the run ends, if the shutdown goes well."""
        ending = FinishedState if self.training_failed_error is None else ErroredState
        return ending(**vars(self))


class FinishedState(TrainControllerState):
    """Every training loop returned, and the shutdown went well."""

    state = State.FINISHED


class ErroredState(TrainControllerState):
    """`fit()` raises `training_failed_error`."""

    state = State.ERRORED


class AbortedState(TrainControllerState):
    """A signal, a cancellation or an exit stopped the run."""

    state = State.ABORTED


STATE_CLASSES = {each.state: each for each in TrainControllerState.__subclasses__()}
