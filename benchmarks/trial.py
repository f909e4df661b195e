"""Runs one program on one contender, once, and leaves nothing behind."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.programs import measure

PROGRAMS = Path(__file__).with_name("programs")
SHARED_MODULES = ("measure.py", "data_job.py", "http_load.py", "inference_job.py", "train_job.py")


class TrialFailed(Exception):
    pass


def run_trial(contender, program, scale, timeout_s):
    """The figures that `program` reports."""
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        script, output, figures = (Path(scratch, name) for name in (program, "output", "figures"))
        source = (PROGRAMS / program).read_text()
        script.write_text(re.sub(r"(?m)^import ray$", contender.import_line, source))
        for module in SHARED_MODULES:
            Path(scratch, module).symlink_to(PROGRAMS / module)
        # The caller's shell must not send this load to a real cluster, or into their history.
        variables = {
            name: value
            for name, value in os.environ.items()
            if name not in ("RAY_ADDRESS", "SUNGLINT_ENGINE")
        } | {
            **contender.variables,
            **({"PYTHONPATH": contender.packages} if contender.packages else {}),
            "SUNGLINT_HOME": str(Path(scratch, "home")),
            measure.SCALE: str(scale),
            measure.FIGURES_FILE: str(figures),
            measure.LAUNCHED_AT: str(time.time()),
        }
        command = [sys.executable, *contender.launcher, str(script)]
        problem = _run_to_the_end(command, variables, output, timeout_s)
        if problem is None and figures.exists():
            return json.loads(figures.read_text())
        last_lines = output.read_text(errors="replace").splitlines()[-20:]
        raise TrialFailed("\n".join([f"{program} {problem or 'reported nothing'}", *last_lines]))


def _run_to_the_end(command, variables, output, timeout_s):
    """What went wrong, or None."""
    with output.open("wb") as log:
        process = subprocess.Popen(
            command,
            cwd=output.parent,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        status = process.wait(timeout_s)
        return f"ended with status {status}" if status else None
    except subprocess.TimeoutExpired:
        return f"was still running after {timeout_s:g} s"
    finally:
        # Whatever lingers would slow the next trial.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
