"""Whole runs, with real workers, on each engine."""

import collections
import contextlib
import logging
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest

import sunglint
from sunglint import train
from sunglint.exceptions import RayActorError
from sunglint.train import Checkpoint, ControllerError, Result, WorkerGroupError
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util.state import list_events

pytestmark = pytest.mark.usefixtures("shared_session")
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
"""For what does not depend on the engine, since each attempt takes seconds on Ray."""


def rank():
    return train.get_context().get_world_rank()


def report_files(metrics, files, **options):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        train.report(metrics, Checkpoint.from_directory(folder) if files else None, **options)


def read(checkpoint):
    return {file.name: file.read_text() for file in Path(checkpoint.path).iterdir()}


def next_step():
    checkpoint = train.get_checkpoint()
    return int(read(checkpoint)["step"]) + 1 if checkpoint else 0


def states(result):
    return [entry.state for entry in result.timeline]


class Listener(train.UserCallback):
    def __init__(self):
        self.reports, self.exceptions = [], []

    def after_report(self, run_context, metrics, checkpoint):
        self.reports.append((metrics, checkpoint and read(checkpoint)))

    def after_exception(self, run_context, worker_exceptions):
        self.exceptions.append(worker_exceptions)


@embedded_only
def test_reports_gather_every_ranks_metrics_and_merge_their_files(fit, tmp_path):
    def loop(config):
        report_files({"rank": rank()}, {f"part{rank()}": config["text"]}, checkpoint_dir_name="c")
        train.report({"seen": sorted(read(train.get_checkpoint()))})
        return f"from {rank()}"

    listener = Listener()
    result = fit(loop, train_loop_config={"text": "x"}, run={"callbacks": [listener]})
    assert listener.reports == [
        ([{"rank": 0}, {"rank": 1}], {"part0": "x", "part1": "x"}),
        ([{"seen": ["part0", "part1"]}] * 2, None),
    ]
    assert (result.metrics, result.return_value) == ({"rank": 0}, "from 0")
    assert result.checkpoint.path == str(tmp_path / "run" / "c")
    assert states(result) == ["INITIALIZING", "SCHEDULING", "RUNNING", "SHUTTING_DOWN", "FINISHED"]
    assert Result.from_path(result.path).timeline == result.timeline


def test_a_killed_worker_restarts_the_group_from_the_latest_checkpoint(fit, caplog):
    def loop():
        first = next_step()
        for step in range(first, 4):
            if (first, step, rank()) == (0, 2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            report_files({"step": step, "first": first}, {"step": str(step)})

    listener = Listener()
    result = fit(loop, max_failures=1, run={"callbacks": [listener]})
    steps = [(metrics["first"], metrics["step"]) for _, metrics in result.best_checkpoints]
    assert steps == [(0, 0), (0, 1), (2, 2), (2, 3)]
    [restart] = [entry for entry in result.timeline if entry.state == "RESTARTING"]
    assert restart.reason.startswith("Rank 1 died")
    [failures] = listener.exceptions
    assert list(failures) == [1]
    assert isinstance(failures[1], RayActorError)
    assert f"Restarting from {result.best_checkpoints[1][0].path}" in caplog.text


@embedded_only
def test_a_run_that_failed_resumes_from_its_folder(fit, tmp_path, caplog):
    def loop(config):
        for step in range(next_step(), 3):
            if step == config.get("fail_at") and rank() == 1:
                raise ZeroDivisionError("at this step")
            report_files({"step": np.int64(step), "a": {"b": math.inf}}, {"step": str(step)})

    with pytest.raises(WorkerGroupError, match="Rank 1 raised ZeroDivisionError: at this") as info:
        fit(loop, train_loop_config={"fail_at": 2})
    assert {r: type(e) for r, e in info.value.worker_failures.items()} == {1: ZeroDivisionError}
    assert "in loop" in str(info.value)
    assert Result.from_path(tmp_path / "run").metrics == {"step": 1, "a": {"b": math.inf}}

    assert "resumes" not in caplog.text
    result = fit(loop)
    assert f"'run' exists, and resumes from {result.best_checkpoints[1][0].path}" in caplog.text
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [0, 1, 2]
    ends = [(entry.attempt, entry.state) for entry in result.timeline[4::5]]
    assert ends == [(1, "ERRORED"), (2, "FINISHED")]


def test_a_run_tells_the_history_its_states_attempts_and_reports(fit):
    class Namer(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            self.run_id = run_context.run_id

    namer = Namer()
    result = fit(lambda: train.report({"loss": np.float32(0.5)}), run={"callbacks": [namer]})
    events = list_events(filters=[("subject", "=", namer.run_id)], limit=None)
    fields = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: event.sequence):
        fields[event.kind].append(event.fields)
    assert [each["state"] for each in fields["train.state"]] == states(result)
    assert [each["path"] for each in fields["train.run"]] == [result.path]
    assert [len(each["workers"]) for each in fields["train.attempt"]] == [2]
    assert fields["train.report"] == [{"attempt": 1, "metrics": {"loss": 0.5}, "checkpoint": None}]


@embedded_only
def test_the_loop_can_set_a_signal_handler(fit):
    def loop():
        received = []
        signal.signal(signal.SIGUSR1, lambda number, frame: received.append(number))
        signal.raise_signal(signal.SIGUSR1)
        return received

    assert fit(loop).return_value == [signal.SIGUSR1]


@embedded_only
def test_a_slow_rank_is_waited_for_and_shown_with_its_stack(fit, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("sunglint.train._supervisor._FIRST_LOOK_S", 0.05)
    monkeypatch.setattr("sunglint.train._supervisor.FIRST_WARNING_S", 0.1)
    noticed = tmp_path / "noticed"

    def dawdle():
        while not noticed.exists():
            time.sleep(0.01)

    def loop():
        if rank() == 1:
            dawdle()
        train.report({"done": True})

    def notice(record):
        if "in dawdle" in record.getMessage():
            noticed.touch()
        return True

    monkeypatch.setattr(logging.getLogger("sunglint.train"), "filters", [notice])
    assert fit(loop).metrics == {"done": True}
    assert "for rank 1.\nRank 1 is at:" in caplog.text


@embedded_only
def test_ranks_that_report_unequally_are_an_error(fit):
    def loop():
        for _ in range(3 - rank()):
            train.report({})

    expected = r"Rank 0 called report\(\) 3 times, but rank 1 called it 2 times and then returned"
    with pytest.raises(WorkerGroupError, match=expected):
        fit(loop)


@embedded_only
def test_bad_reports_are_refused_and_the_run_goes_on(fit, tmp_path):
    def loop():
        messages = []
        for arguments in (
            ([1],),
            ({}, "folder"),
            ({}, Checkpoint(tmp_path / "absent")),
            ({}, Checkpoint(tmp_path)),
            ({}, None, "../up"),
        ):
            try:
                train.report(*arguments)
            except (TypeError, ValueError, OSError) as error:
                messages.append(str(error))
        train.report({"last": True})
        return messages

    result = fit(loop, scaling={"num_workers": 1, "resources_per_worker": {"CPU": 0}})
    expected = ["a dict", "a Checkpoint", "does not exist", "run's own folder", "one folder's name"]
    for message, part in zip(result.return_value, expected, strict=True):
        assert part in message
    assert (result.metrics, result.checkpoint) == ({"last": True}, None)


@embedded_only
def test_a_callback_that_changes_its_metrics_cannot_cost_the_best_checkpoint(fit):
    class Popper(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            metrics[0].pop("score")

    def loop():
        for score in (9, 1, 2):
            report_files({"score": score}, {"weights": ""})

    run = {"callbacks": [Popper()], "checkpoint_config": train.CheckpointConfig(1, "score")}
    kept = fit(loop, run=run).best_checkpoints
    assert [metrics for _, metrics in kept] == [{"score": 2}, {"score": 9}]


@embedded_only
def test_what_cannot_be_pickled_is_an_error(fit):
    with pytest.raises(TypeError, match="pickle"):
        fit(lambda config: None, train_loop_config={"lock": threading.Lock()})
    with pytest.raises(WorkerGroupError, match="pickle"):
        fit(lambda: train.report({"lock": threading.Lock()}))


@embedded_only
def test_an_actor_can_call_fit(tmp_path):
    @sunglint.remote
    class Launcher:
        def launch(self):
            config = train.RunConfig("run", tmp_path)
            return DataParallelTrainer(lambda: train.report({"a": 1}), run_config=config).fit()

    assert sunglint.get(Launcher.remote().launch.remote()).metrics == {"a": 1}


def test_more_workers_than_fit_is_an_error_with_both_numbers(fit):
    with pytest.raises(ControllerError, match="6 workers need 6 CPUs; the session has 4 CPUs"):
        fit(lambda: None, scaling={"num_workers": 6}, max_failures=-1)


@embedded_only
def test_a_callback_that_raises_is_named_and_ends_the_run(fit):
    class Broken(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            raise KeyError("oops")

    with pytest.raises(ControllerError, match=r"Broken\.after_report") as info:
        fit(lambda: train.report({}), max_failures=-1, run={"callbacks": [Broken()]})
    assert isinstance(info.value.controller_failure, KeyError)


@embedded_only
def test_a_backend_sets_up_each_attempt_and_a_death_in_set_up_is_rescheduled(fit):
    calls = []

    def set_up(attempt):
        if (attempt, rank()) == (1, 1):
            os.kill(os.getpid(), signal.SIGKILL)
        os.environ["SET_UP"] = f"{attempt}{os.environ['GIVEN']}"

    class Recording(Backend):
        def on_start(self, worker_group, backend_config):
            calls.append("start")
            worker_group.execute(set_up, calls.count("start"))

        def on_shutdown(self, worker_group, backend_config):
            calls.append(worker_group.execute(rank))

    @contextlib.contextmanager
    def around():
        os.environ["SET_UP"] += "!"
        yield

    @dataclass
    class Config(BackendConfig):
        backend_cls = Recording
        train_func_context = staticmethod(around)

    result = fit(
        lambda: os.environ["SET_UP"],
        backend_config=Config(),
        run={"worker_runtime_env": {"env_vars": {"GIVEN": "x"}}},
    )
    assert (result.return_value, calls) == ("2x!", ["start", "start", [0, 1]])
    assert states(result)[1:5] == ["SCHEDULING", "RESCHEDULING", "SCHEDULING", "RUNNING"]


def test_a_shutdown_error_is_a_note_on_the_training_error(fit):
    class Clumsy(Backend):
        def on_shutdown(self, worker_group, backend_config):
            worker_group.execute(os.getpid)  # Answered even by the rank that is still in its loop.
            raise OSError("in shutdown")

    class Config(BackendConfig):
        backend_cls = Clumsy

    def loop():
        if rank() == 0:
            threading.Event().wait()
        sys.exit(3)

    with pytest.raises(WorkerGroupError, match=r"Rank 1 raised .* sys\.exit\(3\)") as info:
        fit(loop, backend_config=Config())
    assert info.value.__notes__ == ["Cleaning up failed too, with OSError: in shutdown"]


@embedded_only
def test_each_gpu_worker_sees_its_nodes_gpus_and_is_given_its_own(fit):
    def loop():
        from sunglint.core import device

        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        own = visible[int(device.current().removeprefix("cuda:"))]
        train.report({"device": device.current(), "visible": sorted(visible), "own": own})

    listener = Listener()
    fit(loop, scaling={"use_gpu": True}, run={"callbacks": [listener]})
    [(metrics, _)] = listener.reports
    assert [each["device"] for each in metrics] == ["cuda:0", "cuda:1"]
    assert [each["visible"] for each in metrics] == [sorted(each["own"] for each in metrics)] * 2


@embedded_only
def test_datasets_are_split_equally_while_the_workers_hold_every_cpu(fit):
    def loop():
        if train.get_checkpoint() is None:
            next(iter(train.get_dataset_shard("train").iter_batches(batch_size=1)))
            report_files({}, {"step": "0"})
            raise RuntimeError("in mid-epoch")
        for _ in range(2):
            batches = train.get_dataset_shard("train").iter_batches(batch_size=7)
            train.report({"ids": [int(i) for batch in batches for i in batch["id"]]})

    listener = Listener()
    fit(
        loop,
        datasets={"train": sunglint.data.range(100).map_batches(lambda b: {"id": b["id"] * 2})},
        scaling={"resources_per_worker": {"CPU": 2}},
        max_failures=1,
        run={"callbacks": [listener]},
    )
    epochs = [[each["ids"] for each in metrics] for metrics, saved in listener.reports if not saved]
    assert [(len(a), len(b)) for a, b in epochs] == [(50, 50)] * 2
    assert [sorted(a + b) for a, b in epochs] == [list(range(0, 200, 2))] * 2


DRIVER = """
import os, sys, tempfile, threading
import sunglint
from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

address, storage = sys.argv[1:]

def loop():
    with tempfile.TemporaryDirectory() as folder:
        open(os.path.join(folder, "step"), "w").write("7")
        train.report({}, train.Checkpoint.from_directory(folder))
    os.symlink(str(os.getpid()), os.path.join(storage, "pid"))
    threading.Event().wait()

sunglint.init(address)
DataParallelTrainer(loop, run_config=train.RunConfig("run", storage)).fit()
"""


@pytest.mark.parametrize(
    ("engine", "stop"),
    [
        ("embedded", signal.SIGINT),
        ("embedded", signal.SIGKILL),
        pytest.param("ray", signal.SIGKILL, marks=pytest.mark.ray),
    ],
    indirect=["engine"],
)
def test_a_stopped_driver_leaves_no_worker_and_its_run_resumes(fit, tmp_path, eventually, stop):
    address = sunglint.get_runtime_context().gcs_address
    # A test runner in the background ignores SIGINT, and its children would too.
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + DRIVER
    with subprocess.Popen([sys.executable, "-c", code, address, tmp_path]) as driver:
        try:
            eventually(lambda: (tmp_path / "pid").is_symlink(), timeout=60)
            worker = psutil.Process(int(os.readlink(tmp_path / "pid")))
            driver.send_signal(stop)
            assert driver.wait(60) != 0
        finally:
            driver.kill()

    def is_gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(is_gone, timeout=60)
    result = fit(next_step)
    assert result.return_value == 8
    assert states(result)[2:5] == ["RUNNING", "ABORTED", "INITIALIZING"]
