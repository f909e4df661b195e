"""`num_workers=0` runs the loop in the process and on the thread that called `fit()`."""

import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import sunglint
from sunglint import train
from sunglint.train.backend import Backend, BackendConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer

IN_DRIVER = {"num_workers": 0}
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def test_the_loop_shares_the_callers_thread_and_objects_and_resumes_after_an_error(
    shared_session, fit
):
    seen, unpicklable = [], threading.Lock()

    def loop():
        context, checkpoint = train.get_context(), train.get_checkpoint()
        with unpicklable:
            seen.append((threading.current_thread(), checkpoint and os.listdir(checkpoint.path)))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state").touch()
            train.report({"size": context.get_world_size()}, train.Checkpoint(folder))
        return train.get_preemption_info() or 1 / (len(seen) - 1)

    result = fit(loop, scaling=IN_DRIVER, max_failures=1)
    assert seen == [(threading.current_thread(), None), (threading.current_thread(), ["state"])]
    assert (result.metrics, result.return_value) == ({"size": 1}, 1)
    with pytest.raises(RuntimeError, match="only inside a training loop"):
        train.get_context()


@embedded_only
def test_the_loops_error_keeps_its_frames_for_a_post_mortem(shared_session, fit):
    def loop():
        clue = "a local variable"
        raise KeyError(len(clue))

    with pytest.raises(train.WorkerGroupError, match="Rank 0 raised KeyError") as caught:
        fit(loop, scaling=IN_DRIVER)
    frames = caught.value.worker_failures[0].__traceback__
    while frames.tb_next:
        frames = frames.tb_next
    assert frames.tb_frame.f_locals["clue"] == "a local variable"
    assert caught.value.fault.kind == "training_code"


@embedded_only
def test_a_failing_callback_ends_a_loop_that_would_go_on_for_ever(shared_session, fit):
    class Broken(train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            raise ValueError("broken")

    def loop():
        while True:
            train.report({})

    with pytest.raises(train.ControllerError, match="broken"):
        fit(loop, scaling=IN_DRIVER, run={"callbacks": [Broken()]})


@embedded_only
def test_ctrl_c_in_the_loop_aborts_the_run(shared_session, fit, tmp_path, eventually):
    def loop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(loop, scaling=IN_DRIVER, max_failures=3)
    assert train.Result.from_path(tmp_path / "run").timeline[-1].state == "ABORTED"
    eventually(lambda: not [t for t in threading.enumerate() if "sunglint-train" in t.name])


@embedded_only
def test_a_backend_and_a_dataset_work_in_the_driver(shared_session, fit):
    pids = []

    class Probe(Backend):
        def on_start(self, group, config):
            pids.extend([*group.execute(os.getpid), *sunglint.get(group.execute_async(os.getpid))])

    class ProbeConfig(BackendConfig):
        backend_cls = Probe

    result = fit(
        lambda: sorted(row["id"] for row in train.get_dataset_shard("train").iter_rows()),
        scaling=IN_DRIVER,
        backend_config=ProbeConfig(),
        datasets={"train": sunglint.data.range(5)},
    )
    assert (result.return_value, pids) == ([0, 1, 2, 3, 4], [os.getpid()] * 2)


@embedded_only
def test_a_workers_environment_is_refused_since_it_cannot_apply(shared_session, fit):
    run = {"worker_runtime_env": {"env_vars": {"A": "b"}}}
    with pytest.raises(train.ControllerError, match="worker_runtime_env cannot apply"):
        fit(lambda: None, scaling=IN_DRIVER, run=run)


@embedded_only
def test_a_second_loop_in_one_process_is_refused_and_leaves_the_first_alone(
    shared_session, fit, tmp_path
):
    def loop():
        scaling, run = train.ScalingConfig(**IN_DRIVER), train.RunConfig("inner", tmp_path)
        with pytest.raises(train.ControllerError, match="second training loop") as caught:
            DataParallelTrainer(lambda: None, scaling_config=scaling, run_config=run).fit()
        return caught.value.fault.kind, train.get_context().get_experiment_name()

    assert fit(loop, scaling=IN_DRIVER).return_value == ("training_code", "run")


def test_a_breakpoint_in_the_loop_talks_to_the_terminal(tmp_path):
    program = f"""
from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

def loop():
    loss = 6
    breakpoint()
    train.report({{"loss": loss}})

scaling, run = train.ScalingConfig(num_workers=0), train.RunConfig("run", {str(tmp_path)!r})
print(DataParallelTrainer(loop, scaling_config=scaling, run_config=run).fit().metrics)
"""
    typed = "p loss * 7\ncontinue\n"
    done = subprocess.run(
        [sys.executable, "-c", program], input=typed, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.endswith("(Pdb) 42\n(Pdb) {'loss': 6}\n"), done
