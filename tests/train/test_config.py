"""Settings are checked when they are made, and what is unsupported is refused by name."""

import functools
import os
import subprocess
import sys

import pytest

from sunglint import train
from sunglint.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer


class AsyncCallback(train.UserCallback):
    async def after_report(self, run_context, metrics, checkpoint):
        pass


Trainer = functools.partial(DataParallelTrainer, train_loop_per_worker=lambda: None)


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (ScalingConfig, {"num_workers": 0}, ValueError, "num_workers must be at least 1"),
        (ScalingConfig, {"num_workers": "2"}, TypeError, "num_workers must be an int"),
        (ScalingConfig, {"num_workers": (1, 2)}, ValueError, "elastic"),
        (ScalingConfig, {"use_tpu": True}, ValueError, "use_tpu"),
        (ScalingConfig, {"trainer_resources": {}}, ValueError, "trainer_resources"),
        (ScalingConfig, {"placement_strategy": "pack"}, ValueError, "Did you mean 'PACK'"),
        (ScalingConfig, {"resources_per_worker": {"GPU": 1}}, ValueError, "use_gpu=False"),
        (ScalingConfig, {"resources_per_worker": {"CPU": -1}}, ValueError, r"\['CPU'\].*-1"),
        (ScalingConfig, {"label_selector": [{}, {}]}, ValueError, "each of the 1 workers"),
        (FailureConfig, {"max_failures": -2}, ValueError, "-1 for no limit"),
        (FailureConfig, {"max_preemption_failures": 0}, ValueError, "max_preemption_failures"),
        (CheckpointConfig, {"num_to_keep": 0}, ValueError, "num_to_keep"),
        (CheckpointConfig, {"checkpoint_score_order": "up"}, ValueError, "score_order"),
        (CheckpointConfig, {"checkpoint_frequency": 2}, ValueError, "checkpoint_frequency"),
        (RunConfig, {"name": "../up"}, ValueError, "one folder's name"),
        (RunConfig, {"storage_path": "s3://bucket"}, ValueError, "s3:// in storage_path"),
        (RunConfig, {"verbose": 0}, ValueError, "verbose"),
        (RunConfig, {"storage_pth": "x"}, TypeError, "Did you mean 'storage_path'"),
        (RunConfig, {"failure_config": 3}, TypeError, "must be a FailureConfig"),
        (RunConfig, {"callbacks": [train.UserCallback]}, TypeError, "instances of UserCallback"),
        (RunConfig, {"callbacks": [AsyncCallback()]}, TypeError, "AsyncCallback.after_report"),
        (Trainer, {"train_loop_per_worker": lambda a, b: None}, ValueError, r"\['a', 'b'\]"),
        (Trainer, {"train_loop_per_worker": lambda: (yield)}, TypeError, "plain function"),
        (Trainer, {"datasets": {"train": [1]}}, TypeError, "must be a Dataset, not list"),
        (Trainer, {"resume_from_checkpoint": "x"}, ValueError, "resume_from_checkpoint"),
    ],
)
def test_a_bad_setting_is_refused_with_its_name(make, arguments, error, message):
    with pytest.raises(error, match=message):
        make(**arguments)


def test_a_worker_holds_one_cpu_or_one_gpu_by_default():
    assert ScalingConfig(num_workers=3).total_resources == {"CPU": 3}
    assert ScalingConfig(num_workers=3, use_gpu=True).total_resources == {"GPU": 3}
    both = ScalingConfig(num_workers=2, use_gpu=True, resources_per_worker={"CPU": 4})
    assert both.total_resources == {"CPU": 8, "GPU": 2}


def test_the_storage_path_is_made_absolute_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    assert RunConfig(storage_path="runs").storage_path == os.path.join(os.getcwd(), "runs")
    assert RunConfig(storage_path="file:///runs").storage_path == "/runs"
    assert RunConfig().storage_path == "/home/someone/ray_results"


def test_unnamed_runs_do_not_resume_each_other():
    assert RunConfig().name != RunConfig().name


@pytest.mark.parametrize(
    "call",
    [train.get_context, train.get_checkpoint, train.get_dataset_shard, lambda: train.report({})],
)
def test_the_workers_functions_say_so_when_called_elsewhere(call):
    with pytest.raises(RuntimeError, match="only inside a training loop"):
        call()


@pytest.mark.parametrize(
    ("absent", "module", "advice"),
    [
        ("torch", "sunglint.train.torch", "pip install torch"),
        ("pyarrow", "sunglint.train", 'pip install "sunglint[train]"'),
    ],
)
def test_a_missing_package_is_an_error_that_says_what_to_install(absent, module, advice):
    code = f"import sys; sys.modules[{absent!r}] = None; import {module}"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert errors.strip().endswith(advice)
