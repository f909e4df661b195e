"""A whole program, written for Ray and `pytorch_lightning`, whose workers import nothing slow."""

import subprocess
import sys

import pytest

PROGRAM = """
import os, signal, sys

import accelerate, torch, transformers.trainer
import pytorch_lightning as pl

import ray.train.lightning
from ray.train.lightning import RayTrainReportCallback
from ray.train.torch import TorchTrainer


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        if self.current_epoch == 1 and self.global_rank == 1 and not self.trainer.ckpt_path:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def loop():
    import torchmetrics

    # Nothing in this loop imports the last two.
    assert {"pytorch_lightning", "accelerate", "transformers.trainer"} <= set(sys.modules)
    assert "lightning" not in sys.modules
    rank = ray.train.get_context().get_world_rank()
    assert pl.utilities.rank_zero_only.rank == rank
    assert torchmetrics.utilities.prints.rank_zero_only.rank == rank

    trainer = pl.Trainer(
        max_epochs=2,
        accelerator="cpu",
        strategy=ray.train.lightning.RayDDPStrategy(),
        plugins=[ray.train.lightning.RayLightningEnvironment()],
        callbacks=[RayTrainReportCallback()],
    )
    checkpoint = ray.train.get_checkpoint()
    ray.train.lightning.prepare_trainer(trainer).fit(
        Model(),
        torch.utils.data.DataLoader(torch.ones(6, 1)),
        ckpt_path=checkpoint and os.path.join(checkpoint.path, "checkpoint.ckpt"),
    )


result = TorchTrainer(
    loop,
    scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
    run_config=ray.train.RunConfig("run", os.getcwd(), failure_config=ray.train.FailureConfig(1)),
).fit()
print(result.metrics)
"""


@pytest.mark.timeout(400)
def test_workers_and_their_successors_begin_with_the_drivers_libraries(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "sunglint", "run", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "{'epoch': 1, 'step': 6}" in done.stdout
