"""Data-parallel training that reports a checkpoint at each step, and loses a worker three times."""

import os
import tempfile
from pathlib import Path

import measure
import ray
import ray.train.torch
import torch
import train_job


def report(state, loss):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save(state, Path(folder, "state.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({"loss": loss}, checkpoint)


def loop(config):
    checkpoint = ray.train.get_checkpoint()
    saved = checkpoint and Path(checkpoint.path, "state.pt")
    rank = ray.train.get_context().get_world_rank()
    train_job.run(config["notes"], rank, saved, ray.train.torch.prepare_model, report)


ray.init(num_cpus=measure.CPUS)
ray.train.torch.TorchTrainer(
    loop,
    train_loop_config={"notes": os.getcwd()},
    scaling_config=ray.train.ScalingConfig(num_workers=train_job.WORKERS),
    run_config=ray.train.RunConfig(
        name="run",
        storage_path=os.getcwd(),
        failure_config=ray.train.FailureConfig(max_failures=train_job.DEATHS),
    ),
).fit()
train_job.report(os.getcwd())
