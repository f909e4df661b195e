"""One attempt's workers, from start to stop, with each hook in its place."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sunglint.train._checkpoint import Checkpoint
from sunglint.train._controller.signals import SignalGate
from sunglint.train._errors import WorkerGroupError, attach
from sunglint.train._group.actor_group import ActorGroup
from sunglint.train._group.supervisor import Finished, Supervisor
from sunglint.train._group.worker_group import WorkerGroup
from sunglint.train._hooks.arguments import (
    TrainingReport,
    TrainRunContext,
    WorkerGroupContext,
    WorkerGroupPollStatus,
    WorkerStatus,
)
from sunglint.train._hooks.manager import BuiltInCallback, CallbackManager
from sunglint.train._scaling.policy import ResizeDecision
from sunglint.train._scaling.preemption import PreemptionInfo
from sunglint.train._scaling.scaler import Scaler
from sunglint.train._storage.metric_values import Metrics
from sunglint.train._storage.run_folder import RunFolder
from sunglint.train._validation.room import NO_WORKERS, Holdings
from sunglint.train._validation.validator import Validator
from sunglint.train._worker.actor import WorkerSetup
from sunglint.train._worker.rank_log import LogName, collect_logs
from sunglint.train.callback import ReportCallback, UserCallback, WorkerGroupCallback

_STEADY_S = 60.0


class Attempt:
    def __init__(
        self,
        run: TrainRunContext,
        number: int,
        group: ActorGroup,
        folder: RunFolder,
        hooks: CallbackManager,
        scaler: Scaler,
        gate: SignalGate,
        record: Callable[..., None],
        validator: Validator | None,
    ) -> None:
        self.is_released = False
        self.return_value: Any = None
        self._run = run
        self._number = number
        self._group = group
        self._shown = WorkerGroup(group)
        self._folder = folder
        self._hooks = hooks
        self._scaler = scaler
        self._gate = gate
        self._record = record
        self._validator = validator
        self._logs: list[tuple[str, LogName]] = []
        self._joined = False
        self._has_checkpointed = False
        self._training_since = math.inf
        self._returned: set[int] = set()
        shape = group.shape
        self._context = WorkerGroupContext(
            f"{run.run_id}-{number}",
            len(group),
            dict(shape.resources),
            shape.strategy,
            [dict(each) for each in shape.selectors] if any(shape.selectors) else None,
        )

    @property
    def progressed(self) -> bool:
        """Whether a failure now would be no crash loop. A report alone leaves nothing to resume."""
        return self._has_checkpointed or time.monotonic() - self._training_since >= _STEADY_S

    def start(self, loop: Any, preload: tuple[str, ...]) -> None:
        config, group, hooks = self._run.run_config, self._group, self._hooks
        with hooks.around(WorkerGroupCallback.on_worker_group_start):
            hooks.call(WorkerGroupCallback.before_worker_group_start, self._context)
            group.start({"runtime_env": config.worker_runtime_env, "_preload": preload})
            self._before_init_train_context()
            setup = WorkerSetup(
                self._folder.storage,
                self._folder.latest,
                self._run.run_id,
                self._number,
                hooks.for_workers,
                config.logging_config.log_level,
                self._validator is not None,
            )
            self._logs = [(at.node_id, setup.log_name(r)) for r, at in enumerate(group.locations)]
            group.join(config.name, setup)
            self._joined = True
            hooks.call(WorkerGroupCallback.after_worker_group_start, self._shown)
            group.begin_training(loop)
            hooks.call(WorkerGroupCallback.after_worker_group_training_start, self._shown)
        self._training_since = time.monotonic()
        self._watch = self._scaler.watch(group)
        self._tell_validator(
            Holdings(group.shape.resources, [at.node_id for at in group.locations])
        )
        self._supervisor = Supervisor(
            group,
            self._folder,
            self._on_report,
            self._on_return,
            self._watch,
            config.failure_config,
            lambda fields: self._record("annotation", **fields),
            self._validator,
        )

    def supervise(self) -> ResizeDecision | PreemptionInfo | None:
        """Serve the workers until they are done, or until there is news of their nodes."""
        try:
            ending: Finished | ResizeDecision | PreemptionInfo = self._group.supervise(
                self._supervisor.run
            )
        except WorkerGroupError as error:
            explained = self._watch.blame(error)
            raise explained from explained.__cause__
        if not isinstance(ending, Finished):
            return ending
        self.return_value = ending.value
        self._announce_status(
            lambda rank: WorkerStatus(False, return_value=None if rank else ending.value)
        )
        return None

    def announce_errors(self, errors: Mapping[int, BaseException]) -> None:
        self._hooks.call(
            UserCallback.after_exception, run_context=self._run, worker_exceptions=dict(errors)
        )
        stopped = {*errors, *self._returned}
        self._announce_status(lambda rank: WorkerStatus(rank not in stopped, errors.get(rank)))

    def stop(self) -> None:
        hooks, kind = self._hooks, WorkerGroupCallback
        steps: list[Callable[[], object]] = [
            self._end_workers,
            lambda: hooks.call(kind.after_worker_group_shutdown, self._context),
        ]
        if self._joined:
            steps.insert(0, lambda: hooks.call(kind.before_worker_group_shutdown, self._shown))
        remaining = iter(steps)

        def inside_the_hooks() -> None:
            with hooks.around(kind.on_worker_group_shutdown):
                _run_all(remaining)

        # Steps remain only if a context manager could not be entered.
        _run_all(itertools.chain([inside_the_hooks], remaining))

    def abort(self) -> None:
        hooks, kind = self._hooks, WorkerGroupCallback
        _run_all(
            [
                lambda: hooks.call_all(kind.before_worker_group_abort, self._context),
                self._end_workers,
                lambda: hooks.call_all(kind.after_worker_group_abort, self._context),
            ],
            despite=BaseException,
        )

    def release(self) -> None:
        """End the workers with no hook."""
        with self._gate.set(is_open=False):
            self.is_released = True
            self._tell_validator(NO_WORKERS)
            _run_all([self._group.stop, self._scaler.release, self._folder.tidy])
        collect_logs(self._logs)

    def _tell_validator(self, holdings: Holdings) -> None:
        if self._validator is not None:
            self._validator.holdings = holdings

    def _end_workers(self) -> None:
        joined, self._joined = self._joined, False
        if joined and self._hooks.for_workers:
            _run_all([self._group.say_goodbye, self.release])
        else:
            self.release()

    def _before_init_train_context(self) -> None:
        hook = WorkerGroupCallback.before_init_train_context
        if self._hooks.is_heard_by_users(hook):
            self._hooks.ask(_refuse_extra_context, hook, self._shown.get_workers())

    def _on_report(
        self,
        metrics: list[Metrics],
        checkpoint: Checkpoint | None,
        step_s: dict[int, float],
        validation: bool,
    ) -> None:
        self._has_checkpointed |= checkpoint is not None
        hooks, report = self._hooks, TrainingReport(checkpoint, metrics[0], validation)
        hooks.call(BuiltInCallback.after_step, step_s)
        hooks.call(
            UserCallback.after_report, run_context=self._run, metrics=metrics, checkpoint=checkpoint
        )
        hooks.call(ReportCallback.after_report, training_report=report, metrics=metrics)
        by_rank = dict(zip(sorted(step_s), metrics, strict=False))
        self._announce_status(
            lambda rank: (
                WorkerStatus(True, None, TrainingReport(checkpoint, by_rank[rank], validation))
                if rank in by_rank
                else WorkerStatus(False)
            )
        )

    def _on_return(self, rank: int) -> None:
        self._returned.add(rank)
        self._hooks.call(BuiltInCallback.after_worker_finish, rank)

    def _announce_status(self, status_of: Callable[[int], WorkerStatus]) -> None:
        hook = WorkerGroupCallback.after_worker_group_poll_status
        if self._hooks.is_heard_by_users(hook):
            statuses = {rank: status_of(rank) for rank in range(len(self._group))}
            self._hooks.call(hook, WorkerGroupPollStatus(statuses))


def _refuse_extra_context(extra: Iterable[str]) -> None:
    raise ValueError(
        f"Sunglint does not support adding {list(extra)} to the train context. "
        "Send it with worker_group.execute in after_worker_group_start."
    )


def _run_all(
    steps: Iterable[Callable[[], object]], despite: type[BaseException] = Exception
) -> None:
    """Give every step of cleaning up its turn, and then raise the first error."""
    first: BaseException | None = None
    for step in steps:
        try:
            step()
        except despite as error:
            first = error if first is None else attach(first, error)
    if first is not None:
        raise first
