"""Turns a run's hooks into measurements, for Prometheus and for the run's journal."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from sunglint.core import session
from sunglint.metrics.definition import Definition
from sunglint.metrics.definitions import train as metric
from sunglint.train._hooks.manager import BuiltInCallback
from sunglint.train._scaling.preemption import PreemptionError
from sunglint.train._telemetry.instruments import EnumGauge, Level, Tally, Timer
from sunglint.train._telemetry.progress import Progress
from sunglint.train._worker.context import get_context
from sunglint.train.callback import (
    ReportCallback,
    State,
    TrainContextCallback,
    TrainControllerState,
    TrainingReport,
    TrainRunContext,
    WorkerCallback,
    WorkerGroupCallback,
)


def callbacks(run: TrainRunContext, record: Callable[..., None]) -> list[BuiltInCallback]:
    """`record(kind, **fields)` writes to the run's journal."""
    tags = {metric.RUN_NAME: run.run_config.name, metric.RUN_ID: run.run_id}
    chosen: list[BuiltInCallback] = [ProgressMetrics(tags, record)]
    if session.current is not None and session.current.session.metrics_url is not None:
        chosen += [ControllerMetrics(tags), WorkerMetrics(tags)]
    return chosen


class ControllerMetrics(BuiltInCallback, WorkerGroupCallback):
    def __init__(self, tags: dict[str, str]) -> None:
        self._state = EnumGauge(metric.CONTROLLER_STATE, tags, metric.STATE, State)
        self._start_time = Timer(metric.GROUP_START_TIME, tags)
        self._shutdown_time = Timer(metric.GROUP_SHUTDOWN_TIME, tags)
        self._state_time = Tally(metric.STATE_TIME, tags, metric.STATE)
        self._transitions = Tally(metric.TRANSITIONS, tags, metric.PREVIOUS_STATE, metric.STATE)
        self._restarts = Tally(metric.RESTARTS, tags, metric.CAUSE)
        self._step_time = Tally(metric.STEP_TIME, tags, metric.RANK)
        self._steps = Tally(metric.STEPS, tags, metric.RANK)
        self._current: TrainControllerState | None = None
        self._counted_until = 0.0

    def after_run_state(self, entered: TrainControllerState) -> None:
        self._count_time()
        previous, self._current = self._current, entered
        if previous is not None:
            self._transitions.add(1, previous.state.name, entered.state.name)
            if entered.state is State.SCHEDULING and (cause := restart_cause(previous)):
                self._restarts.add(1, cause)
        if entered.is_terminal():
            for gauge in (self._state, self._start_time, self._shutdown_time):
                gauge.reset()
        else:
            self._state.set(entered.state)

    def after_step(self, step_s: dict[int, float]) -> None:
        self._count_time()
        for rank, seconds in step_s.items():
            self._step_time.add(seconds, str(rank))
            self._steps.add(1, str(rank))

    def on_worker_group_start(self) -> AbstractContextManager[None]:
        return self._start_time.timing()

    def on_worker_group_shutdown(self) -> AbstractContextManager[None]:
        return self._shutdown_time.timing()

    def _count_time(self) -> None:
        since, self._counted_until = self._counted_until, time.monotonic()
        if self._current is not None:
            self._state_time.add(self._counted_until - since, self._current.state.name)


def restart_cause(stay: TrainControllerState) -> str | None:
    """Why an attempt follows this state, unless it is the first."""
    if stay.state is State.RESIZING:
        return metric.RESIZE
    if isinstance(stay.training_failed_error, PreemptionError):
        return metric.PREEMPTION
    return None if stay.fault is None else stay.fault.kind.value


class ProgressMetrics(BuiltInCallback, ReportCallback):
    def __init__(self, tags: dict[str, str], record: Callable[..., None]) -> None:
        self._record = record
        self._progress = Progress(time.monotonic())
        self._goodput = Level(metric.GOODPUT, tags)

    def after_run_state(self, entered: TrainControllerState) -> None:
        now = time.monotonic()
        self._publish(now, to_journal=self._progress.enter(entered.state, now))

    def after_step(self, step_s: dict[int, float]) -> None:
        self._progress.step(step_s, time.monotonic())

    def after_report(self, training_report: TrainingReport, metrics: list[dict[str, Any]]) -> None:
        if training_report.checkpoint is not None:
            self._progress.save()
        now = time.monotonic()
        self._publish(now, to_journal=self._progress.is_summary_due(now))

    def _publish(self, now: float, to_journal: bool) -> None:
        self._goodput.set(self._progress.goodput(now))
        if to_journal:
            self._record("progress", **self._progress.take_summary(now))


class WorkerMetrics(BuiltInCallback, WorkerCallback, TrainContextCallback):
    """Its series need no zeroing after a kill: a gauge goes with its process."""

    def __init__(self, tags: dict[str, str]) -> None:
        self._tags = tags
        self._timers: dict[Definition, Timer] = {}

    def after_init_train_context(self) -> None:
        tags = self._tags | {
            metric.RANK: str(get_context().get_world_rank()),
            metric.ACTOR_ID: session.engine().identity().actor_id or "",
        }
        for each in (
            metric.REPORT_TIME,
            metric.CHECKPOINT_SYNC_TIME,
            metric.CHECKPOINT_TRANSFER_TIME,
        ):
            self._timers[each] = Timer(each, tags)

    def on_report(self) -> AbstractContextManager[None]:
        return self._timers[metric.REPORT_TIME].timing()

    def on_checkpoint_sync(self) -> AbstractContextManager[None]:
        return self._timers[metric.CHECKPOINT_SYNC_TIME].timing()

    def on_checkpoint_transfer(self) -> AbstractContextManager[None]:
        return self._timers[metric.CHECKPOINT_TRANSFER_TIME].timing()

    def before_worker_shutdown(self) -> None:
        for timer in self._timers.values():
            timer.reset()
