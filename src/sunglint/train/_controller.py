"""Carries out the state machine's commands, in the process that called `fit()`.

The workers and their placement group belong to that process, so they end with it.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sunglint.core.refs import ObjectRef
from sunglint.core.shared_storage import require_shared_folder
from sunglint.train import _state_machine as machine
from sunglint.train._callbacks import CallbackManager, TrainRunContext, UserCallback
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._errors import WorkerGroupError, add_note, describe, full_text
from sunglint.train._integrations import BackendCallback, DatasetsCallback
from sunglint.train._journal import Journal
from sunglint.train._metrics import Metrics
from sunglint.train._policies import FailurePolicy, FixedScalingPolicy, GroupShape
from sunglint.train._result import Result, make_result
from sunglint.train._run_folder import RunFolder
from sunglint.train._supervisor import Supervisor
from sunglint.train._worker import TrainingLoop
from sunglint.train._worker_group import WorkerGroup

if TYPE_CHECKING:
    from sunglint.data import Dataset

logger = logging.getLogger("sunglint.train")

_INGEST_MODULES = ("sunglint.data._ingest",)


class Controller:
    def __init__(
        self,
        run: TrainRunContext,
        folder: RunFolder,
        loop: ObjectRef[TrainingLoop],
        datasets: Mapping[str, Dataset],
    ) -> None:
        self._run = run
        self._folder = folder
        self._loop = loop
        self._journal = Journal(folder.path, run)
        callbacks: list[UserCallback] = [self._journal]
        if datasets:
            callbacks.append(DatasetsCallback(datasets))
        callbacks += [BackendCallback(run.backend_config), *run.run_config.callbacks]
        self._callbacks = CallbackManager(callbacks)
        self._preload = run.backend_config._preload + (_INGEST_MODULES if datasets else ())
        self._scaling = FixedScalingPolicy(run.scaling_config)
        self._machine = machine.RunStateMachine(
            self._scaling, FailurePolicy(run.run_config.failure_config), self._journal.attempt
        )
        self._group: WorkerGroup | None = None
        self._progressed = False
        self._return_value: Any = None

    def run(self) -> Result:
        if (latest := self._folder.latest) is not None:
            logger.warning(
                "The run %r exists, and resumes from %s. To start afresh, choose another name.",
                self._run.run_config.name,
                latest.path,
            )
        try:
            commands = self._machine.start(time.time())
            while not machine.is_terminal(self._machine.state):
                event = self._attempt(commands)
                commands = self._machine.handle(event, time.time())
                if isinstance(event, machine.Failed):
                    self._tell_of(event.error)
            for command in commands:
                # The outcome is settled, so a failure here changes nothing.
                if isinstance(event := self._attempt([command]), machine.Failed):
                    logger.warning("While the run was ending: %s", full_text(event.error))
                elif isinstance(event, machine.Interrupted):
                    self._machine.interruption = event.signal
        finally:
            self._stop_workers()  # There are some only if an interrupt came between two states.
        return self._conclude()

    def _attempt(self, commands: list[machine.Command]) -> machine.Event:
        """The one catch-all: whatever goes wrong becomes an event for the state machine."""
        try:
            for command in commands:
                self._execute(command)
        except Exception as error:
            return machine.Failed(error, self._progressed)
        except BaseException as signal:
            return machine.Interrupted(signal)
        return machine.Done()

    def _execute(self, command: machine.Command) -> None:
        match command:
            case machine.Announce():
                self._callbacks.call("after_controller_state_update", entered=command)
            case machine.CheckStorage():
                self._check_storage()
            case machine.StartWorkers(shape):
                self._start_workers(shape)
            case machine.Supervise():
                self._supervise()
            case machine.StopWorkers():
                self._stop_workers()
            case machine.Pause(seconds):
                time.sleep(seconds)

    def _check_storage(self) -> None:
        distinct = {tuple(each.items()): each for each in self._scaling.shape().selectors}
        for selector in distinct.values():
            require_shared_folder(
                self._folder.path, "storage_path", label_selector=selector, takes_uris=False
            )

    def _start_workers(self, shape: GroupShape) -> None:
        config = self._run.run_config
        self._progressed = False
        group = self._group = WorkerGroup(shape)
        group.start({"runtime_env": config.worker_runtime_env, "_preload": self._preload})
        group.join(config.name, self._folder.path, self._folder.latest)
        self._callbacks.call("after_worker_group_start", worker_group=group)
        group.begin_training(self._loop)

    def _supervise(self) -> None:
        assert self._group is not None
        supervisor = Supervisor(self._group, self._folder, self._on_report, self._on_return)
        try:
            self._return_value = supervisor.run()
        except WorkerGroupError as error:
            self._callbacks.call(
                "after_exception", run_context=self._run, worker_exceptions=error.worker_failures
            )
            raise

    def _on_report(self, metrics: list[Metrics], checkpoint: Checkpoint | None) -> None:
        self._progressed = True
        self._callbacks.call(
            "after_report", run_context=self._run, metrics=metrics, checkpoint=checkpoint
        )

    def _on_return(self, rank: int) -> None:
        self._callbacks.call("after_worker_finish", rank=rank)

    def _stop_workers(self) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        with contextlib.ExitStack() as always:
            always.callback(self._folder.tidy)
            always.callback(self._callbacks.call_all, "after_worker_group_shutdown")
            always.callback(group.stop)
            self._callbacks.call_all("before_worker_group_shutdown", worker_group=group)

    def _tell_of(self, error: Exception) -> None:
        """Keep each failure's whole text. Log those that `fit()` is not going to raise."""
        text = str(error) if isinstance(error, WorkerGroupError) else full_text(error)
        with contextlib.suppress(OSError):  # The failure may be that the disk is full.
            self._journal.record_failure(text)
        if self._machine.error is None:
            latest = self._folder.latest
            logger.warning(
                "Attempt %d of the run %r failed. Restarting from %s.\n%s",
                self._machine.attempt,
                self._run.run_config.name,
                "the beginning" if latest is None else latest.path,
                text,
            )

    def _conclude(self) -> Result:
        if self._machine.interruption is not None:
            raise self._machine.interruption
        if (error := self._machine.error) is not None:
            for later in self._machine.later_errors:
                add_note(error, f"Cleaning up failed too, with {describe(later)}")
            raise error
        folder = self._folder
        return make_result(folder.path, folder.checkpoints, self._journal.story, self._return_value)
