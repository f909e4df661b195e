"""examples/boosting.py, run as a user runs it."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "boosting.py"


def test_the_model_diagnoses_held_out_rows_far_better_than_a_guess(tmp_path):
    command = [sys.executable, EXAMPLE]
    program = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=110)
    assert program.returncode == 0, program.stderr

    # Always guessing "benign" is right for 63% of the table, at a log loss of 0.66.
    assert float(re.search(r"log loss: (\S+)", program.stdout)[1]) < 0.25
    accuracy, rows = re.search(r"accuracy: (\S+)% of (\d+) rows", program.stdout).groups()
    assert float(accuracy) > 90
    assert int(rows) == 114
    assert list(tmp_path.iterdir()) == []
