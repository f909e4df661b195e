"""examples/tensorboard_callback.py, run as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensorboard_callback.py"


def test_tensorboard_reads_each_step_once_although_some_were_done_twice(tmp_path):
    command = [sys.executable, EXAMPLE, tmp_path / "logs"]
    program = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert program.returncode == 0, program.stderr

    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert sorted(events.Tags()["scalars"]) == ["loss", "resumed_from"]
    steps = range(1, 21)
    assert [(point.step, point.value) for point in events.Scalars("loss")] == [
        (step, pytest.approx(9 * 0.64**step)) for step in steps
    ]
    assert [point.value for point in events.Scalars("resumed_from")] == [0] * 5 + [5] * 15
    everything = EventAccumulator(str(tmp_path / "logs"), purge_orphaned_data=False).Reload()
    assert [point.step for point in everything.Scalars("loss")] == [*steps[:8], *steps[5:]]
