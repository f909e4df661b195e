"""Settings are checked when they are made, and what is unsupported is refused by name."""

import dataclasses
import functools
import os
import pickle
import subprocess
import sys

import pytest

from sunglint import train
from sunglint.train import CheckpointConfig, FailureConfig, LoggingConfig, RunConfig, ScalingConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer

Trainer = functools.partial(DataParallelTrainer, train_loop_per_worker=lambda: None)


@pytest.mark.parametrize(
    ("make", "arguments", "error", "message"),
    [
        (ScalingConfig, {"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        (ScalingConfig, {"num_workers": "2"}, TypeError, "num_workers must be an int"),
        (ScalingConfig, {"num_workers": [1, 2]}, ValueError, r"a tuple \(min, max\)"),
        (ScalingConfig, {"num_workers": (1, 2, 3)}, ValueError, r"a tuple \(min, max\)"),
        (ScalingConfig, {"num_workers": (3, 2)}, ValueError, "max of num_workers.*least 3, not 2"),
        (ScalingConfig, {"num_workers": (0, 0)}, ValueError, "max of num_workers.*least 1"),
        (ScalingConfig, {"num_workers": (1, 2.0)}, TypeError, "max of num_workers must be an int"),
        (ScalingConfig, {"elastic_resize_monitor_interval_s": -1}, ValueError, "interval_s"),
        (ScalingConfig, {"use_gpu": "no"}, TypeError, "use_gpu must be True or False"),
        (ScalingConfig, {"resources_per_worker": {"TPU": 4}}, ValueError, "TPUs"),
        (ScalingConfig, {"accelerator_type": "A 100"}, ValueError, "accelerator_type"),
        (
            ScalingConfig,
            {"accelerator_type": "T4", "label_selector": {"ray.io/accelerator-type": "L4"}},
            ValueError,
            "'L4'.*'T4'",
        ),
        (ScalingConfig, {"use_tpu": True}, ValueError, "use_tpu"),
        (ScalingConfig, {"trainer_resources": {}}, DeprecationWarning, "trainer_resources"),
        (ScalingConfig, {"placement_strategy": "pack"}, ValueError, "Did you mean 'PACK'"),
        (ScalingConfig, {"resources_per_worker": {"GPU": 1}}, ValueError, "use_gpu=False"),
        (ScalingConfig, {"resources_per_worker": {"CPU": -1}}, ValueError, r"\['CPU'\].*-1"),
        (ScalingConfig, {"label_selector": [{}, {}]}, ValueError, "each of the 1 workers"),
        (FailureConfig, {"max_failures": -2}, ValueError, "-1 for no limit"),
        (FailureConfig, {"max_preemption_failures": -2}, ValueError, "max_preemption_failures"),
        (FailureConfig, {"preemption_grace_s": float("nan")}, ValueError, "preemption_grace_s"),
        (FailureConfig, {"stall_timeout_s": 0}, ValueError, "None to turn it off"),
        (FailureConfig, {"fail_fast": True}, DeprecationWarning, "max_failures=0"),
        (CheckpointConfig, {"num_to_keep": 0}, ValueError, "num_to_keep"),
        (CheckpointConfig, {"checkpoint_score_order": "up"}, ValueError, "score_order"),
        (CheckpointConfig, {"checkpoint_frequency": 2}, DeprecationWarning, "checkpoint_frequency"),
        (RunConfig, {"name": "../up"}, ValueError, "one folder's name"),
        (RunConfig, {"verbose": 0}, DeprecationWarning, "verbose"),
        (RunConfig, {"storage_pth": "x"}, TypeError, "Did you mean 'storage_path'"),
        (RunConfig, {"failure_config": 3}, TypeError, "must be a FailureConfig"),
        (RunConfig, {"callbacks": [train.UserCallback]}, TypeError, r"write UserCallback\(\)"),
        (RunConfig, {"callbacks": [print]}, TypeError, "instances of UserCallback"),
        (RunConfig, {"health_config": object()}, ValueError, "health_config"),
        (RunConfig, {"logging_config": "INFO"}, TypeError, "must be a LoggingConfig"),
        (LoggingConfig, {"log_level": "loud"}, ValueError, "log_level.*'loud'"),
        (LoggingConfig, {"log_level": 10}, ValueError, "log_level.*10"),
        (Trainer, {"train_loop_per_worker": lambda a, b: None}, ValueError, r"\['a', 'b'\]"),
        (Trainer, {"train_loop_per_worker": lambda: (yield)}, TypeError, "plain function"),
        (Trainer, {"datasets": {"train": [1]}}, TypeError, "must be a Dataset, not list"),
        (Trainer, {"resume_from_checkpoint": "x"}, DeprecationWarning, "resume_from_checkpoint"),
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


@pytest.mark.parametrize(
    ("num_workers", "expected"),
    [(0, (0, 0, False)), (3, (3, 3, False)), ((0, 4), (0, 4, True)), ((2, 2), (2, 2, True))],
)
def test_the_range_of_workers_is_readable_and_its_top_sets_the_total(num_workers, expected):
    config = ScalingConfig(num_workers=num_workers)
    assert (config.min_workers, config.max_workers, config.elasticity_enabled) == expected
    assert config.total_resources == {"CPU": config.max_workers}


@pytest.mark.parametrize(
    "config",
    [
        ScalingConfig(None, (1, 2), True, {"CPU": 2}, "SPREAD", "T4", [{}, {"zone": "a"}]),
        FailureConfig(3, None, 2, 1, True, 5),
        CheckpointConfig(2, "loss", "min"),
        RunConfig("run", "/runs", logging_config=LoggingConfig("debug")),
    ],
)
def test_a_config_survives_copying_and_pickling(config):
    assert dataclasses.replace(config) == pickle.loads(pickle.dumps(config)) == config


def test_a_run_config_does_not_show_the_credentials_in_its_uri():
    assert "hunter2" not in repr(RunConfig(storage_path="s3://me:hunter2@bucket/runs"))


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
