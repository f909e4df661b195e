"""Send a run's metrics to TensorBoard with a UserCallback, through a crash.

Install `sunglint[train]` and tensorboard, run `python examples/tensorboard_callback.py [FOLDER]`,
and then `tensorboard --logdir FOLDER`. It needs 2 CPUs. Another tracker needs only another
`after_report`.
"""

import contextlib
import json
import numbers
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from sunglint import train
from sunglint.train.data_parallel_trainer import DataParallelTrainer


class TensorBoardCallback(train.UserCallback):
    """Writes rank 0's numbers. It runs where `fit()` was called, so it outlives the workers.

    The loop reports its own "step": a count kept here would be wrong after a restart.
    """

    def __init__(self, folder):
        self.writer = EventFileWriter(str(folder))
        self.last_step = None

    def after_report(self, run_context, metrics, checkpoint):
        step = metrics[0]["step"]
        if self.last_step is None or step <= self.last_step:
            # The steps since the checkpoint are being done again. This drops their old points.
            self.write(step, session_log=SessionLog(status=SessionLog.START))
        self.last_step = step
        scalars = [
            Summary.Value(tag=name, simple_value=float(value))
            for name, value in metrics[0].items()
            if name != "step" and isinstance(value, numbers.Real)
        ]
        self.write(step, summary=Summary(value=scalars))
        self.writer.flush()

    def write(self, step, **content):
        self.writer.add_event(Event(wall_time=time.time(), step=step, **content))

    def close(self):
        self.writer.close()


def train_loop():
    """Finds the lowest point of (x - 3)². It saves every fifth step, and crashes once."""
    rank, state = train.get_context().get_world_rank(), {"step": 0, "x": 0.0}
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            state = json.loads(Path(folder, "state.json").read_text())
    x = state["x"]
    for step in range(state["step"] + 1, 21):
        if (step, rank, checkpoint) == (9, 1, None):
            os.kill(os.getpid(), signal.SIGKILL)
        x -= 0.1 * 2 * (x - 3)
        metrics = {"step": step, "loss": (x - 3) ** 2, "resumed_from": state["step"]}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps({"step": step, "x": x}))
            saved = train.Checkpoint(folder) if rank == 0 and step % 5 == 0 else None
            train.report({**metrics, "optimizer": "gradient descent"}, saved)


logs = sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="tensorboard-")
with (
    tempfile.TemporaryDirectory() as workspace,
    contextlib.closing(TensorBoardCallback(logs)) as callback,
):
    DataParallelTrainer(
        train_loop,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            storage_path=workspace,
            failure_config=train.FailureConfig(max_failures=1),
            callbacks=[callback],
        ),
    ).fit()
print(f"See the curves with: tensorboard --logdir {logs}")
