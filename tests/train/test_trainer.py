"""Whole runs, with real workers, on each engine."""

import collections
import contextlib
import math
import os
import signal
import sys
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import sunglint
from sunglint import train
from sunglint.exceptions import RayActorError
from sunglint.train import Checkpoint, Result, WorkerGroupError
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.util.state import get_actor, list_events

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
    assert (restart.fault.kind, restart.fault.ranks) == ("system", (1,))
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
def test_what_cannot_be_pickled_is_an_error(fit):
    with pytest.raises(TypeError, match="pickle"):
        fit(lambda config: None, train_loop_config={"lock": threading.Lock()})
    with pytest.raises(WorkerGroupError, match="pickle"):
        fit(lambda: train.report({"lock": threading.Lock()}))


def test_an_actor_can_call_fit_and_its_later_death_changes_nothing(tmp_path, eventually):
    @sunglint.remote
    class Launcher:
        def launch(self):
            config = train.RunConfig("run", tmp_path)
            return DataParallelTrainer(lambda: train.report({"a": 1}), run_config=config).fit()

    launcher = Launcher.remote()
    assert sunglint.get(launcher.launch.remote()).metrics == {"a": 1}
    sunglint.kill(launcher)
    eventually(lambda: get_actor(launcher._actor_id.hex()).state == "DEAD")
    runs = list_events(filters=[("kind", "=", "train.run")], limit=None)
    [run_id] = [each.subject for each in runs if each.fields["path"] == str(tmp_path / "run")]
    events = list_events(filters=[("kind", "=", "train.state"), ("subject", "=", run_id)])
    assert max(events, key=lambda each: each.sequence).fields["state"] == "FINISHED"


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
    assert info.value.__notes__ == [
        "Then this failed too, through the fault of a callback (Clumsy.on_shutdown): "
        "OSError: in shutdown"
    ]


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


@embedded_only
def test_the_history_tells_whose_fault_each_failure_was_and_each_traceback_is_shown_once(
    fit, caplog
):
    class Namer(train.UserCallback):
        def after_exception(self, run_context, worker_exceptions):
            self.run_id = run_context.run_id

    def loop():
        if train.get_checkpoint():
            raise MemoryError("second")
        report_files({}, {"step": "0"})
        raise KeyError("first")

    namer = Namer()
    with pytest.raises(WorkerGroupError) as info:
        fit(loop, scaling={"num_workers": 1}, max_failures=1, run={"callbacks": [namer]})
    filters = [("subject", "=", namer.run_id), ("kind", "=", "train.failure")]
    events = sorted(list_events(filters=filters), key=lambda event: event.sequence)
    assert [event.fields["fault"] for event in events] == [
        {"kind": "training_code", "detail": "KeyError", "ranks": [0]},
        {"kind": "system", "detail": "memory", "ranks": [0]},
    ]
    assert str(info.value).endswith("The fault lies with the system (memory).")
    lines = ['raise KeyError("first")', 'raise MemoryError("second")']
    assert [caplog.text.count(line) for line in lines] == [1, 0]
    assert [str(info.value).count(line) for line in lines] == [0, 1]


@embedded_only
def test_a_failure_policy_that_raises_ends_the_run_errored_with_nothing_held(
    fit, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr("sunglint.train._controller.failure_policy.FailurePolicy.decide", None)
    with pytest.raises(WorkerGroupError, match="ZeroDivisionError") as info:
        fit(lambda: 1 / 0, max_failures=-1)
    assert "Sunglint's own code (TypeError)" in info.value.__notes__[0]
    assert caplog.text.count("self._policy.decide(") == 1
    assert states(Result.from_path(tmp_path / "run"))[-1] == "ERRORED"


@embedded_only
@pytest.mark.parametrize(
    ("use", "advice"),
    [
        (lambda: DataParallelTrainer(lambda: None, metadata={}), "train_loop_config"),
        (
            lambda: DataParallelTrainer(lambda: None, resume_from_checkpoint="a"),
            "same storage_path",
        ),
        (lambda: DataParallelTrainer.restore("a"), "same storage_path"),
        (lambda: DataParallelTrainer.can_restore("a"), "same storage_path"),
    ],
)
def test_what_ray_has_removed_raises_as_in_ray_with_advice(use, advice):
    with pytest.raises(DeprecationWarning, match=advice):
        use()


@embedded_only
def test_a_loop_behind_a_decorator_is_given_its_config(fit):
    def wrapper(*args, **kwargs):
        return args

    assert fit(wrapper, train_loop_config={"a": 1}).return_value == ({"a": 1},)


@embedded_only
@pytest.mark.parametrize(("files", "pauses"), [({}, 1), ({"step": "0"}, 0)])
def test_a_crash_loop_is_slowed_unless_it_stores_checkpoints(fit, caplog, files, pauses):
    with pytest.raises(WorkerGroupError, match="ZeroDivisionError"):
        fit(lambda: report_files({}, files) or 1 / 0, scaling={"num_workers": 0}, max_failures=2)
    assert caplog.text.count(" in 0.25 s.") == pauses


@embedded_only
@pytest.mark.parametrize("level", ["WARNING", "ERROR"])
def test_the_log_level_holds_for_the_controller_too(fit, caplog, level):
    run = {"logging_config": train.LoggingConfig(level)}
    with pytest.raises(WorkerGroupError):
        fit(lambda: 1 / 0, scaling={"num_workers": 0}, max_failures=1, run=run)
    assert ("Restarting from" in caplog.text) == (level == "WARNING")
