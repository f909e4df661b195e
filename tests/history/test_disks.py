"""A real program on a disk that is really full, or really read-only."""

import shutil
import subprocess
import sys

import pytest

PROGRAM = """
import os, pathlib, sunglint
from sunglint.util import state

sunglint.init(num_cpus=1)
work = sunglint.remote(lambda: 1)
sunglint.get(work.remote())
home = pathlib.Path(os.environ["SUNGLINT_HOME"])
if os.access(home, os.W_OK):
    state.summarize_tasks()
    with open(home / "filler", "wb", buffering=0) as filler:
        filler.write(bytes(2**21))
print(sum(sunglint.get([work.remote() for _ in range(100)])))
"""


@pytest.fixture
def run_mounted(home):
    """Run a shell script in a mount namespace of its own, in which $1 is Python, $2 the program."""
    home.mkdir()

    def run_mounted(script):
        command = ["unshare", "--mount", "sh", "-ec", script, "sh", sys.executable, PROGRAM]
        return subprocess.run(command, capture_output=True, text=True, timeout=100)

    if (
        not shutil.which("unshare")
        or run_mounted('mount -t tmpfs none "$SUNGLINT_HOME"').returncode
    ):
        pytest.skip("mounting a file system needs root on Linux")
    return run_mounted


def test_on_a_full_disk_the_program_runs_and_later_answers_say_what_they_lack(run_mounted):
    result = run_mounted("""
        mount -t tmpfs -o size=1m none "$SUNGLINT_HOME"
        "$1" -c "$2"
        "$1" -m sunglint sessions --format csv
        "$1" -m sunglint status
    """)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("100\n")
    assert ",INCOMPLETE," in result.stdout
    assert "Attempts: 1 FINISHED" in result.stdout
    assert "killed" not in result.stdout
    while_running, afterwards = result.stderr.splitlines()
    assert "disk is full" in while_running
    assert "may lack the latest events" in afterwards


def test_in_a_read_only_home_the_program_runs_with_one_warning(run_mounted):
    result = run_mounted("""
        mount --bind "$SUNGLINT_HOME" "$SUNGLINT_HOME"
        mount -o remount,bind,ro "$SUNGLINT_HOME"
        "$1" -c "$2"
    """)
    assert (result.returncode, result.stdout) == (0, "100\n")
    [warning] = result.stderr.splitlines()
    assert "Read-only file system" in warning
