"""Ranks that are slow, stuck or frozen."""

import ctypes
import logging
import os
import signal
import tempfile
import threading
import time

import pytest
from msgspec.structs import replace

from sunglint import train
from sunglint.core import session
from sunglint.train._group.on_node import run_on_nodes
from sunglint.train.backend import Backend
from sunglint.train.callback import WorkerCallback, WorkerGroupCallback
from sunglint.train.data_parallel_trainer import DataParallelTrainer

pytestmark = pytest.mark.usefixtures("shared_session")
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def rank():
    return train.get_context().get_world_rank()


def dawdle(until):
    while not until.exists():
        time.sleep(0.01)


@pytest.fixture
def fit(tmp_path):
    def fit(loop, size=2, callbacks=None, **failure):
        limits = train.FailureConfig(**failure)
        config = train.RunConfig("run", tmp_path, failure_config=limits, callbacks=callbacks)
        scaling = train.ScalingConfig(num_workers=size)
        return DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()

    return fit


@pytest.fixture
def when_warned(monkeypatch):
    """`when_warned(parts, act)` acts on the first warning with all parts, and keeps it."""

    def when_warned(parts, act):
        seen = []

        def notice(record):
            if not seen and all(part in record.getMessage() for part in parts):
                seen.append(record.getMessage())
                act()
            return True

        monkeypatch.setattr(logging.getLogger("sunglint.train"), "filters", [notice])
        return seen

    return when_warned


@embedded_only
def test_a_slow_rank_is_waited_for_and_shown_with_its_stack(
    fit, tmp_path, monkeypatch, when_warned
):
    monkeypatch.setattr("sunglint.train._group.watchdog._FIRST_LOOK_S", 0.05)
    monkeypatch.setattr("sunglint.train._group.watchdog._FIRST_WARNING_S", 0.1)
    seen = when_warned(["in dawdle"], (tmp_path / "go").touch)

    def loop():
        if rank() == 1:
            dawdle(tmp_path / "go")
        train.report({"done": True})

    assert fit(loop).metrics == {"done": True}
    assert seen[0].startswith("report() has waited")
    assert "for rank 1.\nRank 1 is at:" in seen[0]


@embedded_only
def test_a_slow_upload_is_shown_with_its_stack_while_training_goes_on(
    fit, tmp_path, monkeypatch, when_warned
):
    monkeypatch.setattr("sunglint.train._group.watchdog._SLOW_UPLOAD_S", 0.05)
    seen = when_warned(["Its upload is at", "in dawdle"], (tmp_path / "go").touch)

    def upload(checkpoint, name):
        dawdle(tmp_path / "go")
        (tmp_path / "run" / name).mkdir()
        return train.Checkpoint(tmp_path / "run" / name)

    def loop():
        checkpoint = train.Checkpoint(tempfile.mkdtemp(dir=tmp_path))
        train.report({}, checkpoint, "c", train.CheckpointUploadMode.ASYNC, None, upload)
        while train.get_checkpoint() is None:
            train.report({}, checkpoint_upload_mode=train.CheckpointUploadMode.ASYNC)

    fit(loop, size=1)
    assert seen[0].startswith("The checkpoint c has waited")


def test_a_stall_shows_each_rank_even_one_that_is_stuck_in_c_or_frozen(
    fit, tmp_path, monkeypatch, when_warned
):
    monkeypatch.setattr("sunglint.train._group.watchdog._ANSWER_S", 0.3)
    os.mkfifo(gate := tmp_path / "gate")

    def read_with_the_gil():
        descriptor = os.open(gate, os.O_RDWR)
        ctypes.PyDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1)

    def loop():
        train.collective.barrier()
        if rank() == 1:
            read_with_the_gil()
        if rank() == 2:
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        train.report({"done": True})

    def release():
        gate.write_text("x")
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)

    parts = ["Rank 0 is at", 'train.report({"done": True})', "in read_with_the_gil", "is stopped"]
    seen = when_warned(parts, release)
    assert fit(loop, size=3, stall_warning_s=0.2).metrics == {"done": True}
    waiting, in_c, frozen = seen[0].split("\nRank ")[1:]
    assert 'train.report({"done": True})' in waiting
    assert in_c.index("in loop") < in_c.index("in read_with_the_gil") < in_c.index("holds the GIL")
    assert "kill -CONT" in frozen
    assert "last called barrier() at" in frozen


@embedded_only
def test_a_stall_timeout_restarts_the_group_and_then_ends_the_run(fit, tmp_path):
    class OnceBothHang(WorkerGroupCallback):
        def after_worker_group_training_start(self, worker_group):
            for worker in worker_group.get_workers():
                dawdle(tmp_path / str(worker.metadata.pid))

    def hang():
        (tmp_path / str(os.getpid())).touch()
        threading.Event().wait()

    with pytest.raises(train.WorkerGroupError, match=r"(?s)for 0.3 s.*in hang") as info:
        fit(hang, callbacks=[OnceBothHang()], stall_timeout_s=0.3, max_failures=1)
    assert info.value.fault == train.Fault("training_code", "stall", (0, 1))
    timeline = train.Result.from_path(tmp_path / "run").timeline
    [reason] = [entry.reason for entry in timeline if entry.state == "RESTARTING"]
    assert "stall_timeout_s" in reason


def test_a_worker_that_is_stuck_in_set_up_still_runs_its_last_hook(tmp_path):
    class Farewell(WorkerCallback):
        def before_worker_shutdown(self):
            (tmp_path / f"farewell-{rank()}").touch()

    def set_up():
        if rank() == 1:
            dawdle(tmp_path / "stuck")
            os.kill(os.getpid(), signal.SIGKILL)
        (tmp_path / "stuck").touch()
        threading.Event().wait()

    class Doomed(Backend):
        def on_start(self, worker_group, backend_config):
            worker_group.execute(set_up)

    class Config(train.BackendConfig):
        backend_cls = Doomed

    failure = train.FailureConfig(controller_failure_limit=0)
    trainer = DataParallelTrainer(
        lambda: None,
        backend_config=Config(),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig("run", tmp_path, failure_config=failure, callbacks=[Farewell()]),
    )
    with pytest.raises(train.TrainingFailedError, match="Rank 1 died"):
        trainer.fit()
    assert [path.name for path in tmp_path.glob("farewell-*")] == ["farewell-0"]


@embedded_only
def test_a_job_for_another_machine_runs_there_and_may_fail_or_find_it_gone(monkeypatch):
    engine = session.engine()
    node = engine.identity().node_id
    monkeypatch.setattr(engine, "capabilities", replace(engine.capabilities, shared_disk=False))
    elsewhere = replace(engine.identity(), node_id="00")
    monkeypatch.setattr(engine, "identity", lambda: elsewhere)
    calls = {0: (node, 1), 1: (node, 0), 2: ("dead", 1), 3: ("00", 1)}
    pids = run_on_nodes(lambda divisor: os.getpid() // divisor, calls)
    assert {rank: pid == os.getpid() for rank, pid in pids.items()} == {0: False, 3: True}
