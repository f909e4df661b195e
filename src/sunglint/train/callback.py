"""The hooks of a run. Subclass any of these classes, and list instances in `RunConfig.callbacks`.

Any hook may be `async`, and one that is a context manager may be an asynchronous one. A hook that
raises in the process that called `fit()` ends the run, and the error names its class and hook.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, TypeAlias

from sunglint.train._controller.states import (
    AbortedState,
    ErroredState,
    FinishedState,
    InitializingState,
    PreemptingState,
    ReschedulingState,
    ResizingState,
    RestartingState,
    RunningState,
    SchedulingState,
    ShuttingDownState,
    State,
    TrainControllerState,
)
from sunglint.train._hooks.arguments import (
    FailureDecision,
    TrainingReport,
    TrainRunContext,
    WorkerGroupContext,
    WorkerGroupPollStatus,
    WorkerStatus,
)

if TYPE_CHECKING:
    from sunglint.train._checkpoint import Checkpoint
    from sunglint.train._config import ScalingConfig
    from sunglint.train._group.worker_group import Worker, WorkerGroup
    from sunglint.train._result import Result
    from sunglint.train._scaling.policy import ResizeDecision

__all__ = [
    "AbortedState",
    "ControllerCallback",
    "ErroredState",
    "ExecutionGroupCallback",
    "FailureDecision",
    "FinishedState",
    "InitializingState",
    "PreemptingState",
    "RayTrainCallback",
    "ReplicaGroupCallback",
    "ReportCallback",
    "ReschedulingState",
    "ResizeDecision",
    "ResizingState",
    "RestartingState",
    "RunningState",
    "SchedulingState",
    "ShuttingDownState",
    "State",
    "TrainContextCallback",
    "TrainControllerState",
    "TrainRunContext",
    "TrainingReport",
    "UserCallback",
    "Worker",
    "WorkerCallback",
    "WorkerGroup",
    "WorkerGroupCallback",
    "WorkerGroupContext",
    "WorkerGroupPollStatus",
    "WorkerStatus",
]

_TrainingReport = TrainingReport
TrainControllerStateType = State
"""Ray's names for the two."""

_Done: TypeAlias = Awaitable[None] | None
_Around: TypeAlias = (
    contextlib.AbstractContextManager[Any] | contextlib.AbstractAsyncContextManager[Any]
)


class RayTrainCallback:
    """The base of every kind of callback."""


class UserCallback(RayTrainCallback):
    """Hears of reports and of workers' errors. Its hooks are called with keywords."""

    def after_report(
        self,
        run_context: TrainRunContext,
        metrics: list[dict[str, Any]],
        checkpoint: Checkpoint | None,
    ) -> _Done:
        """Every rank has reported, and the checkpoint is stored. `metrics` is in rank order."""

    def after_exception(
        self, run_context: TrainRunContext, worker_exceptions: dict[int, BaseException]
    ) -> _Done:
        """Workers raised or died while training. This comes before any restart."""

    def after_health_decision(self, run_context: TrainRunContext, health_decision: Any) -> _Done:
        """Never called: only health checks lead here, and `health_config` is refused."""


class ControllerCallback(RayTrainCallback):
    """Follows the run's states and decisions."""

    def after_controller_start(self, train_run_context: TrainRunContext) -> _Done:
        """The first hook of a run."""

    def after_controller_state_update(
        self, previous_state: TrainControllerState, current_state: TrainControllerState
    ) -> _Done:
        """The run has changed state. Once this has raised, it is not called again."""

    def before_controller_execute_resize_decision(self, resize_decision: ResizeDecision) -> _Done:
        """A group of this size is about to start: the first, or one after a failure or resize."""

    def on_controller_start_worker_group(
        self, *, scaling_config: ScalingConfig, num_workers: int
    ) -> Awaitable[dict[str, str] | None] | dict[str, str] | None:
        """May return a label selector, which replaces the configured one for this group."""

    def before_controller_execute_failure_decision(
        self, failure_decision: FailureDecision
    ) -> _Done:
        """Something failed, and the run is about to retry or to give up."""

    def after_health_decision(self, health_decision: Any) -> _Done:
        """Never called: only health checks lead here, and `health_config` is refused."""

    def before_controller_shutdown(self) -> _Done:
        """The last group has stopped, after success or failure. Not called on an abort."""

    def after_controller_finish(self, result: Result) -> _Done:
        """The run is FINISHED, or ERRORED with `result.error`. An error here is only logged."""

    def before_controller_abort(self) -> _Done:
        """A signal, a cancellation or an exit is stopping the run."""


class ExecutionGroupCallback(RayTrainCallback):
    """The hooks that `WorkerGroupCallback` builds on."""

    def before_init_train_context(
        self, workers: list[Worker]
    ) -> Awaitable[dict[str, list[Any]] | None] | dict[str, list[Any]] | None:
        """The actors are up, and don't know their ranks yet. What it returns must be empty."""
        return {}

    def after_execution_group_start(self, execution_group: WorkerGroup) -> _Done:
        """Called by `after_worker_group_start`, unless that is overridden."""

    def before_execution_group_shutdown(self, execution_group: WorkerGroup) -> _Done:
        """Called by `before_worker_group_shutdown`, unless that is overridden."""


class WorkerGroupCallback(ExecutionGroupCallback):
    """Follows the life of each attempt's workers."""

    def on_worker_group_start(self) -> _Around:
        """A context manager, held from before the group starts until its loops have begun."""
        return contextlib.nullcontext()

    def before_worker_group_start(self, worker_group_context: WorkerGroupContext) -> _Done:
        """No worker has been started yet."""

    def after_worker_group_start(self, worker_group: WorkerGroup) -> _Done:
        """The workers know their ranks and the backend is set up. Training has not begun."""
        return self.after_execution_group_start(worker_group)

    def after_worker_group_training_start(self, worker_group: WorkerGroup) -> _Done:
        """The training loops have been set going."""

    def after_worker_group_poll_status(self, worker_group_status: WorkerGroupPollStatus) -> _Done:
        """The group has reported, finished or failed. Nothing polls, so there is no other call."""

    def on_worker_group_shutdown(self) -> _Around:
        """A context manager, held around the two shutdown hooks."""
        return contextlib.nullcontext()

    def before_worker_group_shutdown(self, worker_group: WorkerGroup) -> _Done:
        """The workers are about to be stopped. After a failure, some may be dead."""
        return self.before_execution_group_shutdown(worker_group)

    def after_worker_group_shutdown(self, worker_group_context: WorkerGroupContext) -> _Done:
        """The workers are gone and their resources are free, also if they failed to start."""

    def before_worker_group_abort(self, worker_group_context: WorkerGroupContext) -> _Done:
        """On an abort, this comes in place of the shutdown hooks."""

    def after_worker_group_abort(self, worker_group_context: WorkerGroupContext) -> _Done:
        """The aborted workers are gone."""


class ReplicaGroupCallback(ExecutionGroupCallback):
    """In Ray, hears of a worker that is replaced under torchft. Here a group restarts whole."""

    def after_replica_group_start(self, replica_group: Any) -> _Done:
        """Never called."""

    def before_replica_group_shutdown(self, replica_group: Any) -> _Done:
        """Never called."""


class ReportCallback(RayTrainCallback):
    """Hears of each report. Its hook is called with keywords."""

    def after_report(self, training_report: TrainingReport, metrics: list[dict[str, Any]]) -> _Done:
        """Every rank has reported, and the checkpoint is stored. `metrics` is in rank order."""


class WorkerCallback(RayTrainCallback):
    """Is pickled, and a copy runs in each worker."""

    def after_init_train_context(self) -> _Done:
        """`get_context()` works from here on. The backend is not set up yet."""

    def before_worker_shutdown(self) -> _Done:
        """The worker is about to be stopped, and waits a few seconds at most for this."""


class TrainContextCallback(RayTrainCallback):
    """Is pickled, and a copy runs in each worker. Each hook is a context manager."""

    def on_report(self) -> _Around:
        """Held for the whole of `report()`."""
        return contextlib.nullcontext()

    def on_checkpoint_sync(self) -> _Around:
        """Held while the ranks agree on a checkpoint's folder."""
        return contextlib.nullcontext()

    def on_checkpoint_transfer(self) -> _Around:
        """Held while this rank's files are stored."""
        return contextlib.nullcontext()


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Their modules import this one.
        if name in ("ResizeDecision", "Worker", "WorkerGroup"):
            home = "_scaling.policy" if name == "ResizeDecision" else "_group.worker_group"
            return getattr(importlib.import_module(f"sunglint.train.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
