"""Workers begin with the libraries that the driver has imported, and know their ranks."""

import subprocess
import sys

PROGRAM = """
import os, signal, sys, tempfile

import accelerate, lightning, pytorch_lightning, transformers.trainer

from sunglint import train
from sunglint.train.collective import barrier
from sunglint.train.torch import TorchTrainer

SLOW = {"accelerate", "lightning.pytorch", "pytorch_lightning", "transformers.trainer"}

def loop():
    assert SLOW <= set(sys.modules), f"not preloaded: {SLOW - set(sys.modules)}"
    import torchmetrics.utilities
    import lightning.pytorch.utilities
    import pytorch_lightning.utilities

    rank = train.get_context().get_world_rank()
    for library in (lightning.pytorch, pytorch_lightning):
        assert library.utilities.rank_zero_only.rank == rank
    assert torchmetrics.utilities.prints.rank_zero_only.rank == rank
    if train.get_checkpoint() is None:
        train.report({}, train.Checkpoint.from_directory(tempfile.mkdtemp(dir=os.getcwd())))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
    barrier()
    print("ready:", rank)

TorchTrainer(
    loop,
    scaling_config=train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
    run_config=train.RunConfig("run", os.getcwd(), failure_config=train.FailureConfig(1)),
).fit()
"""


def test_workers_and_their_successors_begin_with_the_drivers_libraries(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert "ready: 0" in done.stdout
    assert "ready: 1" in done.stdout
