"""Runs that are stopped from outside: by a signal, a cancellation, or the end of their process."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import sunglint
from sunglint import train
from sunglint.exceptions import RayActorError, RayError, TaskCancelledError
from sunglint.train import Fault, Result
from sunglint.train._controller.signals import SignalGate
from sunglint.train.callback import ControllerCallback
from sunglint.util import placement_group, placement_group_table
from sunglint.util.state import list_actors, list_events

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)

TRAIN = """
import os, tempfile, threading
from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

def loop():
    with tempfile.TemporaryDirectory() as folder:
        train.report({"step": 7}, train.Checkpoint.from_directory(folder))
    os.symlink(str(os.getpid()), os.path.join(storage, "pid"))
    threading.Event().wait()

DataParallelTrainer(loop, run_config=train.RunConfig("run", storage)).fit()
"""

DRIVER = f"""
import signal, sys, sunglint

address, storage = sys.argv[1:]
sunglint.init(address)
# A test runner in the background ignores SIGINT, and its children would too.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.SIG_DFL)
{TRAIN}
"""


@pytest.fixture
def stop_and_resume(shared_session, fit, tmp_path, eventually):
    """Stop the run that TRAIN has begun, check that nothing is left, and return its last state."""

    def groups():
        return {key for key, row in placement_group_table().items() if row["state"] != "REMOVED"}

    def actors():
        return {each.actor_id for each in list_actors(filters=[("state", "=", "ALIVE")])}

    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    def last_recorded_state():
        runs = list_events(filters=[("kind", "=", "train.run")], limit=None)
        [run_id] = [each.subject for each in runs if each.fields["path"] == str(tmp_path / "run")]
        states = list_events(filters=[("kind", "=", "train.state"), ("subject", "=", run_id)])
        return max(states, key=lambda each: each.sequence).fields["state"]

    def stop_and_resume(stop, is_recorded=True):
        eventually((tmp_path / "pid").is_symlink, timeout=60)
        worker = psutil.Process(int(os.readlink(tmp_path / "pid")))
        stop()
        eventually(lambda: is_gone(worker) and groups() | actors() <= before, timeout=60)
        eventually(lambda: Result.from_path(tmp_path / "run").timeline[-1].state == "ABORTED")
        if is_recorded:
            eventually(lambda: last_recorded_state() == "ABORTED", timeout=60)
        result = fit(lambda: train.get_checkpoint() is not None, scaling={"num_workers": 1})
        assert (result.return_value, result.metrics) == (True, {"step": 7})
        assert [each.state for each in result.timeline[2:5]] == [
            "RUNNING",
            "ABORTED",
            "INITIALIZING",
        ]
        return result.timeline[3]

    before = groups() | actors()
    return stop_and_resume


@pytest.mark.parametrize(
    ("engine", "number", "status", "detail"),
    [
        ("embedded", signal.SIGINT, -signal.SIGINT, "SIGINT"),
        ("embedded", signal.SIGTERM, 128 + signal.SIGTERM, "SIGTERM"),
        ("embedded", signal.SIGKILL, -signal.SIGKILL, "killed"),
        pytest.param("ray", signal.SIGTERM, 128 + signal.SIGTERM, "SIGTERM", marks=pytest.mark.ray),
        pytest.param("ray", signal.SIGKILL, -signal.SIGKILL, "killed", marks=pytest.mark.ray),
    ],
    indirect=["engine"],
)
def test_a_signalled_driver_aborts_leaves_nothing_and_its_run_resumes(
    stop_and_resume, engine, tmp_path, number, status, detail
):
    def stop():
        driver.send_signal(number)
        assert driver.wait(60) == status

    address = sunglint.get_runtime_context().gcs_address
    with subprocess.Popen([sys.executable, "-c", DRIVER, address, tmp_path]) as driver:
        try:
            # On Ray, each driver has a history of its own.
            assert stop_and_resume(stop, engine != "ray").fault == Fault("abort", detail)
        finally:
            driver.kill()


def test_fit_in_an_actor_that_is_killed_leaves_nothing_and_resumes(stop_and_resume, tmp_path):
    @sunglint.remote
    class Launcher:
        def launch(self):
            exec(TRAIN, {"storage": str(tmp_path)})

    launcher = Launcher.remote()
    launched = launcher.launch.remote()
    assert stop_and_resume(lambda: sunglint.kill(launcher)).fault.kind == "abort"
    with pytest.raises(RayActorError):
        sunglint.get(launched)


@embedded_only
def test_the_actors_that_clear_up_after_fit_come_back_if_they_are_killed_first(
    stop_and_resume, tmp_path, eventually
):
    def pid_of(class_name, restarts):
        alive = [("class_name", "=", class_name), ("state", "=", "ALIVE")]
        actors = list_actors(filters=[*alive, ("num_restarts", "=", restarts)])
        return actors and actors[0].pid

    def stop():
        worker = psutil.Process(int(os.readlink(tmp_path / "pid")))
        for name in ("_Canary", "_Janitor"):
            os.kill(eventually(lambda name=name: pid_of(name, restarts=0)), signal.SIGKILL)
            eventually(lambda name=name: pid_of(name, restarts=1))
        assert worker.is_running()
        sunglint.cancel(launched, force=True)

    launched = sunglint.remote(lambda: exec(TRAIN, {"storage": str(tmp_path)})).remote()
    assert stop_and_resume(stop).fault == Fault("abort", "killed")
    with pytest.raises(RayError):
        sunglint.get(launched)


@embedded_only
def test_fit_in_a_task_that_is_cancelled_aborts(stop_and_resume, tmp_path):
    launched = sunglint.remote(lambda: exec(TRAIN, {"storage": str(tmp_path)})).remote()
    assert stop_and_resume(lambda: sunglint.cancel(launched)).fault.kind == "abort"
    with pytest.raises(TaskCancelledError):
        sunglint.get(launched)


@embedded_only
@pytest.mark.parametrize("ending", [asyncio.CancelledError(), SystemExit(3)], ids=repr)
@pytest.mark.parametrize("state", ["SCHEDULING", "RUNNING", "RESTARTING", "SHUTTING_DOWN"])
def test_cancellation_and_exit_pass_through_unwrapped(shared_session, fit, tmp_path, state, ending):
    class Quitter(ControllerCallback):
        async def after_controller_state_update(self, previous_state, current_state):
            if current_state.state.name == state:
                raise ending

    with pytest.raises(type(ending)) as info:
        fit(lambda: 1 / 0, max_failures=1, run={"callbacks": [Quitter()]})
    assert info.value is ending
    *_, before, last = Result.from_path(tmp_path / "run").timeline
    assert (before.state, last.state) == (state, "ABORTED")
    assert last.fault == Fault("abort", type(ending).__name__)


@embedded_only
def test_an_interrupt_that_loses_the_placement_groups_handle_leaves_nothing_reserved(
    shared_session, fit, monkeypatch
):
    def interrupted(*arguments, **keywords):
        made.append(placement_group(*arguments, **keywords))
        raise KeyboardInterrupt

    made = []
    monkeypatch.setattr("sunglint.train._scaling.reservation.placement_group", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(lambda: None)
    assert [placement_group_table(group)["state"] for group in made] == ["REMOVED"]


@pytest.fixture
def handled():
    """The signals that have reached the user's own handler."""
    received, numbers = [], (signal.SIGINT, signal.SIGTERM)
    before = [signal.signal(n, lambda number, frame: received.append(number)) for n in numbers]
    own = [*map(signal.getsignal, numbers)]
    yield received
    assert [*map(signal.signal, numbers, before)] == own


@embedded_only
@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_the_users_handler_is_restored_and_called_after_the_abort_and_a_stuck_hook_is_cut_short(
    shared_session, fit, handled, number, ending
):
    class Stuck(ControllerCallback):
        def after_controller_state_update(self, previous_state, current_state):
            heard.append((current_state.state.name, list(handled)))
            if current_state.state.name == "RUNNING":
                signal.raise_signal(number)

        async def before_controller_abort(self):
            signal.pthread_kill(threading.main_thread().ident, number)
            await asyncio.Event().wait()

    heard = []
    with pytest.raises(ending):
        fit(lambda: threading.Event().wait(), run={"callbacks": [Stuck()]})
    assert (heard[-1], handled) == (("ABORTED", []), [number])


def test_a_signal_waits_while_the_gate_is_closed_and_cannot_be_swallowed(handled):
    with SignalGate() as gate:
        signal.raise_signal(signal.SIGTERM)
        for _ in range(2):
            with pytest.raises(KeyboardInterrupt), gate.set(is_open=True):
                pytest.fail("The signal was lost.")
        gate.acknowledge()
        with gate.set(is_open=True):
            assert (gate.received, handled) == (signal.SIGTERM, [])
