"""The callback manager, and what hooks are given in a real run."""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys
import threading

import pytest

from sunglint import train
from sunglint.core.ray_alias import MOVED_PACKAGES
from sunglint.train import ControllerError, Fault, callback
from sunglint.train._errors import full_text
from sunglint.train._hooks.manager import BuiltInCallback, CallbackManager
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.callback import ControllerCallback, TrainContextCallback

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


class Step(ControllerCallback):
    def __init__(self, heard, error=None):
        self.heard, self.error = heard, error

    def before_controller_abort(self, *arguments):
        self.heard.append(self)
        if self.error:
            raise self.error

    before_controller_shutdown = after_controller_state_update = before_controller_abort


class OwnStep(BuiltInCallback, Step):
    pass


def test_hooks_stop_at_the_first_failure_except_for_trains_own():
    heard = []
    steps = [Step(heard), Step(heard, KeyError()), Step(heard), OwnStep(heard)]
    with pytest.raises(KeyError):
        CallbackManager(steps).call(ControllerCallback.before_controller_shutdown)
    assert heard == [steps[0], steps[1], steps[3]]


def test_on_abort_every_hook_runs_and_no_error_is_lost():
    heard = []
    steps = [Step(heard, KeyError()), Step(heard, SystemExit(7)), Step(heard)]
    with pytest.raises(KeyError) as info:
        CallbackManager(steps).call_all(ControllerCallback.before_controller_abort)
    assert heard == steps
    assert "SystemExit: 7" in info.value.__notes__[-1]


def test_a_state_hook_that_failed_is_not_entered_again_and_the_others_are():
    heard = []
    steps = [Step(heard, KeyError()), Step(heard)]
    manager = CallbackManager(steps)
    with pytest.raises(KeyError):
        manager.call(ControllerCallback.after_controller_state_update, None, None)
    manager.call(ControllerCallback.after_controller_state_update, None, None)
    assert heard == steps


def test_a_bug_in_one_of_trains_own_callbacks_is_not_blamed_on_the_user():
    with pytest.raises(KeyError) as info:
        CallbackManager([OwnStep([], KeyError())]).call(ControllerCallback.before_controller_abort)
    assert ControllerError(info.value).fault == Fault("sunglint", "KeyError")


@pytest.mark.parametrize("replacement", [None, OSError("in the hook")])
def test_a_context_hook_can_neither_swallow_nor_replace_an_error(replacement):
    class Meddler(TrainContextCallback):
        @contextlib.contextmanager
        def on_report(self):
            with contextlib.suppress(KeyError):
                yield
            if replacement:
                raise replacement

    manager = CallbackManager([Meddler()])
    with pytest.raises(KeyError) as info, manager.around(TrainContextCallback.on_report):
        raise KeyError
    assert ControllerError(info.value).fault.kind != "callback"
    assert ("in the hook" in full_text(info.value)) == bool(replacement)


def test_a_context_hook_that_lacks_its_decorator_is_told_so():
    class Bare(TrainContextCallback):
        def on_report(self):
            yield

    manager = CallbackManager([Bare()])
    with pytest.raises(TypeError, match="contextmanager"):
        manager.around(TrainContextCallback.on_report).__enter__()


def test_async_hooks_share_one_loop_even_if_the_caller_runs_another_and_their_tasks_end():
    class Background(ControllerCallback):
        async def after_controller_start(self, train_run_context):
            self.task = asyncio.create_task(asyncio.Event().wait())

        async def before_controller_shutdown(self):
            return self.task.get_loop() is asyncio.get_running_loop() and not self.task.done()

    async def in_a_notebook():
        with contextlib.closing(CallbackManager([background])) as manager:
            manager.call(ControllerCallback.after_controller_start, None)
            return manager.call_method(background, "before_controller_shutdown")

    background = Background()
    assert asyncio.run(in_a_notebook()) is True
    assert background.task.cancelled()
    assert "sunglint-train-hooks" not in [each.name for each in threading.enumerate()]


@pytest.mark.parametrize("given", [callback.UserCallback, print, callback.RayTrainCallback()])
def test_what_is_no_callback_is_refused(given):
    with pytest.raises(TypeError, match="instances"):
        train.RunConfig(callbacks=[given])


def test_a_replica_group_callback_is_refused_if_it_could_hear_nothing():
    class Both(callback.ReplicaGroupCallback, callback.WorkerGroupCallback):
        pass

    assert train.RunConfig(callbacks=[both := Both()]).callbacks == [both]
    deaf = type("Deaf", (callback.ReplicaGroupCallback, callback.UserCallback), {})
    for each in (callback.ReplicaGroupCallback(), deaf()):
        with pytest.raises(ValueError, match="Subclass WorkerGroupCallback too"):
            train.RunConfig(callbacks=[each])


def test_rays_long_paths_lead_to_our_modules():
    from sunglint.train.v2._internal.execution.callback import WorkerGroupCallback
    from sunglint.train.v2._internal.execution.controller.state import RunningState
    from sunglint.train.v2.api.data_parallel_trainer import DataParallelTrainer

    assert (WorkerGroupCallback, RunningState) == (
        callback.WorkerGroupCallback,
        callback.RunningState,
    )
    assert DataParallelTrainer is train.data_parallel_trainer.DataParallelTrainer
    assert train.v2._internal.execution.callback is callback
    assert all(getattr(callback, name) for name in callback.__all__)
    assert all(map(importlib.util.find_spec, MOVED_PACKAGES.values()))


WRITTEN_FOR_RAY = """
import sys
import ray.train
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerCallback
from ray.train.v2._internal.execution.context import TrainRunContext
from ray.train.v2._internal.execution.controller.state import RunningState
from ray.train.v2._internal.execution.failure_handling import FailureDecision
from ray.train.v2._internal.execution.scaling_policy import ResizeDecision
from ray.train.v2._internal.execution.training_report import _TrainingReport
from ray.train.v2._internal.execution.worker_group import WorkerGroup, WorkerGroupContext
from ray.train.v2.api.callback import UserCallback
from ray.train.v2.api.config import RunConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.train.v2.api.report_config import CheckpointUploadMode
from ray.train.v2.api.validation_config import ValidationConfig

class Watcher(ControllerCallback, WorkerCallback):
    def after_controller_state_update(self, previous_state, current_state):
        if isinstance(current_state, RunningState):
            print(previous_state._state_type.state_name, current_state.is_terminal())

    def after_init_train_context(self):
        sys.rank = ray.train.get_context().get_world_rank()

config = RunConfig("run", sys.argv[1], callbacks=[Watcher(), UserCallback()])
print(DataParallelTrainer(lambda: sys.rank, run_config=config).fit().return_value)
"""


def test_callbacks_written_for_ray_run_unchanged_and_after_migration(tmp_path):
    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    program = tmp_path / "program.py"
    program.write_text(WRITTEN_FOR_RAY)
    assert python("-m", "sunglint", "run", program, tmp_path / "a") == "SCHEDULING False\n0\n"
    assert "not supported" not in python("-m", "sunglint", "migrate", "--write", program)
    assert "from sunglint.train.callback import ControllerCallback" in program.read_text()
    assert python(program, tmp_path / "b") == "SCHEDULING False\n0\n"


@embedded_only
def test_hooks_are_given_rays_arguments(shared_session, fit):
    seen = {}

    class Nosy(ControllerCallback, callback.WorkerGroupCallback, callback.ReportCallback):
        def before_controller_execute_resize_decision(self, decision):
            seen["size"] = decision.num_workers, decision.resources_per_worker

        def on_controller_start_worker_group(self, *, scaling_config, num_workers):
            return {"zone": "a"}

        def before_worker_group_start(self, context):
            seen["group"] = context.num_workers, context.label_selector

        def after_execution_group_start(self, group):
            seen["pids"] = [worker.metadata.pid for worker in group.get_workers()]
            seen["own pids"] = group.execute(os.getpid)

        def after_report(self, metrics, training_report):
            seen["report"] = training_report.metrics, training_report.checkpoint, metrics

        def after_worker_group_poll_status(self, status):
            seen.setdefault("status", []).append((status.finished, list(status.errors)))

        def before_controller_execute_failure_decision(self, decision):
            seen["decision"] = decision

        async def after_controller_finish(self, result):
            seen["error"] = result.error

    def loop():
        rank = train.get_context().get_world_rank()
        train.report({"rank": rank})
        return 1 / 0 if rank else threading.Event().wait()

    with pytest.raises(train.WorkerGroupError) as info:
        fit(loop, run={"callbacks": [Nosy()]})
    assert seen.pop("pids") == seen.pop("own pids")
    assert seen == {
        "size": (2, {"CPU": 1}),
        "group": (2, [{"zone": "a"}] * 2),
        "report": ({"rank": 0}, None, [{"rank": 0}, {"rank": 1}]),
        "status": [(False, []), (False, [1])],
        "decision": callback.FailureDecision.RAISE,
        "error": info.value,
    }


@embedded_only
@pytest.mark.parametrize(
    ("hook", "value", "message"),
    [
        ("before_init_train_context", {"extra": [1, 2]}, r"does not support adding \['extra'\]"),
        ("on_controller_start_worker_group", "zone-a", "on_controller_start_worker_group returns"),
    ],
)
def test_what_a_hook_returns_is_checked(shared_session, fit, hook, value, message):
    kinds = (ControllerCallback, callback.WorkerGroupCallback)
    odd = type("Odd", kinds, {hook: lambda *arguments, **keywords: value})
    with pytest.raises(ControllerError, match=message) as info:
        fit(lambda: None, run={"callbacks": [odd()]})
    assert info.value.fault == Fault("callback", f"Odd.{hook}")


@embedded_only
def test_a_worker_callback_that_cannot_be_pickled_is_named(shared_session, fit):
    class Locked(callback.WorkerCallback):
        def __init__(self):
            self.lock = threading.Lock()

    with pytest.raises(TypeError, match=r"(?s)callback Locked goes to the workers.*pickle"):
        fit(lambda: None, run={"callbacks": [Locked()]})


@embedded_only
@pytest.mark.parametrize("hook", ["on_start", "on_training_start", "on_shutdown"])
def test_a_backend_whose_code_fails_in_a_worker_is_blamed_unwrapped(shared_session, fit, hook):
    async def fail(self, worker_group, backend_config):
        assert len(worker_group) == 2
        worker_group.execute_single(1, lambda: 1 / 0)

    class Config(BackendConfig):
        backend_cls = type("Mine", (Backend,), {hook: fail})

    with pytest.raises(train.WorkerGroupError, match="Rank 1 raised ZeroDivisionError") as info:
        fit(lambda: None, backend_config=Config(), max_failures=-1)
    assert info.value.fault == Fault("callback", f"Mine.{hook}", (1,))
