"""Carries out the state machine's commands, in the process that called `fit()`.

The workers and their placement group belong to that process, so they end with it.
"""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sunglint.core.labels import Selector
from sunglint.core.shared_storage import require_shared_folder
from sunglint.train import _telemetry
from sunglint.train._controller.attempt import Attempt
from sunglint.train._controller.failure_policy import FailurePolicy
from sunglint.train._controller.integrations import BackendCallback, DatasetsCallback
from sunglint.train._controller.journal import Journal
from sunglint.train._controller.signals import SignalGate
from sunglint.train._controller.state_machine import (
    UNINTERRUPTED,
    Command,
    Done,
    Event,
    Failed,
    Interrupted,
    RunStateMachine,
)
from sunglint.train._controller.states import State
from sunglint.train._errors import TrainingFailedError, WorkerGroupError, full_text
from sunglint.train._faults import FaultKind, blaming
from sunglint.train._hooks.arguments import TrainRunContext
from sunglint.train._hooks.manager import BuiltInCallback, CallbackManager
from sunglint.train._result import Result, result_of
from sunglint.train._scaling.janitor import sweep
from sunglint.train._scaling.policy import ResizeDecision
from sunglint.train._scaling.preemption import PreemptionInfo
from sunglint.train._scaling.scaler import Scaler
from sunglint.train._storage.run_folder import RunFolder
from sunglint.train._validation.validator import Validation, Validator
from sunglint.train._worker.actor import TrainWorker
from sunglint.train.callback import ControllerCallback, RayTrainCallback

if TYPE_CHECKING:
    from sunglint.data import Dataset

logger = logging.getLogger("sunglint.train")

_INGEST_MODULES = ("sunglint.data._ingest.shards",)


class Controller:
    def __init__(
        self,
        run: TrainRunContext,
        folder: RunFolder,
        loop: Any,
        datasets: Mapping[str, Dataset],
        validation: Validation | None,
    ) -> None:
        """`loop` is a TrainingLoop, or a ref to one."""
        config = run.run_config
        self._run = run
        self._folder = folder
        self._loop = loop
        ingest = _INGEST_MODULES if datasets else ()
        slow_imports = run.backend_config._modules_to_preload()
        self._preload = (*slow_imports, TrainWorker.__module__, *ingest)
        self._journal = Journal(folder, run)
        own: list[RayTrainCallback] = [
            self._journal,
            *_telemetry.callbacks(run, self._journal.record),
            DatasetsCallback(datasets, run.dataset_config, self._journal.record),
            BackendCallback(run.backend_config, lambda: self._hooks),
        ]
        self._hooks: CallbackManager = CallbackManager([*own, *config.callbacks])
        self._validator = validation and Validator(
            validation, folder, self._journal.record, self._preload
        )
        self._scaler = Scaler(run.scaling_config, config.failure_config)
        self._machine = RunStateMachine(
            FailurePolicy(config.failure_config), self._journal.attempt, time.time()
        )
        self._gate = SignalGate()
        self._attempt: Attempt | None = None
        self._recorded = 0
        self._logged = 0

    def run(self) -> Result:
        machine = self._machine
        if (latest := self._folder.latest) is not None:
            logger.warning(
                "The run %r exists, and resumes from %s. To start afresh, choose another name.",
                self._run.run_config.name,
                latest.path,
            )
        if self._validator is None and (pending := self._folder.pending_validation):
            logger.warning(
                "%d checkpoint(s) await validation, and this trainer has no validation_config. "
                "They are kept until a run that has one resumes.",
                len(pending),
            )
        with self._gate, contextlib.closing(self._hooks):
            while machine.command is not None:
                machine.handle(self._carry_out(machine.command), time.time())
        if machine.interruption is not None or self._gate.received:
            self._log_failures("The run was then stopped.")
            self._gate.pass_on()
            assert machine.interruption is not None
            raise machine.interruption
        self._log_failures("The run is ending.", raised=machine.error)
        if (error := machine.error) is not None:
            # The frames that matter are in its message or its cause, unless a hook made the call.
            raise error if error.fault.kind is FaultKind.CALLBACK else error.with_traceback(None)
        return self._result()

    def _carry_out(self, command: Command) -> Event:
        """The one catch-all: whatever goes wrong becomes an event for the state machine."""
        try:
            with self._gate.set(is_open=command not in UNINTERRUPTED):
                return Done(self._execute(command))
        except Exception as error:
            return Failed(error, self._attempt is not None and self._attempt.progressed)
        except BaseException as interruption:
            self._gate.acknowledge()
            signal = self._gate.received
            return Interrupted(interruption, signal.name if signal else type(interruption).__name__)

    def _execute(self, command: Command) -> ResizeDecision | PreemptionInfo | None:
        hooks, machine, attempt = self._hooks, self._machine, self._attempt
        match command:
            case Command.ANNOUNCE_START:
                hooks.call(ControllerCallback.after_controller_start, self._run)
            case Command.RECORD_STATE:
                hooks.call(BuiltInCallback.after_run_state, machine.current)
            case Command.ANNOUNCE_STATE:
                self._announce_state()
            case Command.CHECK_STORAGE:
                self._check_storage()
            case Command.CHOOSE_SIZE:
                return self._scaler.decide()
            case Command.START_WORKERS:
                self._start_workers()
            case Command.SUPERVISE if attempt is not None:
                return attempt.supervise()
            case Command.STOP_WORKERS if attempt is not None and not attempt.is_released:
                attempt.stop()
            case Command.ABORT_WORKERS if attempt is not None and not attempt.is_released:
                attempt.abort()
            case Command.RELEASE:
                self._release()
            case Command.FINISH_VALIDATIONS if self._validator is not None:
                with contextlib.closing(self._validator):
                    self._validator.finish()
            case Command.RECORD_FAILURE:
                self._record_failures()
            case Command.ANNOUNCE_WORKER_ERRORS:
                self._announce_worker_errors()
            case Command.ANNOUNCE_DECISION:
                hook = ControllerCallback.before_controller_execute_failure_decision
                hooks.call(hook, machine.verdict.decision)
            case Command.BACK_OFF:
                self._back_off()
            case Command.ANNOUNCE_SHUTDOWN:
                hooks.call(ControllerCallback.before_controller_shutdown)
            case Command.ANNOUNCE_ABORT:
                hooks.call_all(ControllerCallback.before_controller_abort)
            case Command.ANNOUNCE_RESULT:
                hooks.call(ControllerCallback.after_controller_finish, self._result())
        return None

    def _announce_state(self) -> None:
        previous, current = self._machine.previous, self._machine.current
        assert previous is not None
        if current.state in (State.RESIZING, State.PREEMPTING):
            name = self._run.run_config.name
            logger.warning("The run %r is %s. %s", name, current.state.name, current.reason)
        call = self._hooks.call_all if current.state is State.ABORTED else self._hooks.call
        call(ControllerCallback.after_controller_state_update, previous, current)

    def _check_storage(self) -> None:
        if (path := self._folder.storage.local_path) is None:
            return
        selectors = self._scaler.selectors
        if self._validator is not None and self._validator.bounds:
            selectors = [*selectors, self._validator.bounds.to_dict()]
        with blaming(FaultKind.SYSTEM, "storage"):
            for selector in {tuple(each.items()): each for each in selectors}.values():
                require_shared_folder(
                    path, "storage_path", label_selector=selector, takes_uris=True
                )

    def _start_workers(self) -> None:
        current, hooks = self._machine.current, self._hooks
        decision = current.scaling_decision
        assert decision is not None
        self._attempt = None
        hooks.call(ControllerCallback.before_controller_execute_resize_decision, decision)
        selectors = hooks.ask(
            lambda given: Selector.parse(given, "What on_controller_start_worker_group returns"),
            ControllerCallback.on_controller_start_worker_group,
            scaling_config=self._run.scaling_config,
            num_workers=decision.num_workers,
        )
        group = self._scaler.new_group(decision, selectors[-1] if selectors else None)
        self._attempt = Attempt(
            self._run,
            current.attempt,
            group,
            self._folder,
            hooks,
            self._scaler,
            self._gate,
            self._journal.record,
            self._validator,
        )
        self._attempt.start(self._loop, self._preload)

    def _release(self) -> None:
        if self._machine.state is State.ABORTED and self._validator is not None:
            self._validator.close()
        if self._attempt is not None and not self._attempt.is_released:
            self._attempt.release()
        self._scaler.release()  # An elastic run reserves before it has workers.
        if self._machine.state is State.ABORTED:
            sweep(self._run.run_id)

    def _record_failures(self) -> None:
        for failure in self._machine.failures[self._recorded :]:
            self._recorded += 1
            self._hooks.call(BuiltInCallback.after_failure, failure, full_text(failure))

    def _announce_worker_errors(self) -> None:
        judged = self._machine.judged
        assert judged is not None
        assert self._attempt is not None
        for error in (judged, judged.__cause__):  # A preemption may have caused some.
            if isinstance(error, WorkerGroupError):
                self._attempt.announce_errors(error.worker_failures)

    def _back_off(self) -> None:
        latest, delay_s = self._folder.latest, self._machine.verdict.delay_s
        origin = "the beginning" if latest is None else latest.path
        self._log_failures(f"Restarting from {origin}{f' in {delay_s:g} s' if delay_s else ''}.")
        time.sleep(delay_s)

    def _log_failures(self, sequel: str, raised: TrainingFailedError | None = None) -> None:
        """Show each failure once: here, or as the error that `fit()` raises."""
        for failure in self._machine.failures[self._logged :]:
            self._logged += 1
            if failure is not raised:
                logger.warning(
                    "A failure in attempt %d of the run %r. %s\n%s",
                    self._machine.current.attempt,
                    self._run.run_config.name,
                    sequel,
                    full_text(failure),
                )

    def _result(self) -> Result:
        value = None if self._attempt is None else self._attempt.return_value
        result = result_of(self._folder, self._journal.story, value)
        result.error = self._machine.error
        return result
