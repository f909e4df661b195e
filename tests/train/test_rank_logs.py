"""What the ranks print is kept in the run's folder."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from sunglint import train
from sunglint.train._storage.growing_file import parts
from sunglint.train._storage.layout import log_file
from sunglint.train.data_parallel_trainer import DataParallelTrainer

pytestmark = pytest.mark.usefixtures("shared_session")
embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


def log(storage, attempt=1, rank=0):
    return b"".join(part.read() for part in parts(log_file(storage.folder, attempt, rank))).decode()


def test_a_log_has_what_python_c_and_children_print_and_the_driver_shows_it_too(
    fit, tmp_path, capfd, eventually
):
    def loop():
        rank = train.get_context().get_world_rank()
        print(f"python {rank}")
        print(f"stderr {rank}", file=sys.stderr)
        subprocess.run(["echo", f"child {rank}"], check=True)
        ctypes.CDLL(None).printf(f"buffered {rank}\n".encode())
        return [child.pid for child in psutil.Process().children()]

    copiers = fit(loop).return_value
    shown = []
    for rank in range(2):
        lines = (tmp_path / f"run/logs/attempt-1/rank-{rank}.log").read_text().splitlines()
        assert sorted(lines) == [f"{by} {rank}" for by in ("buffered", "child", "python", "stderr")]
        eventually(
            lambda lines=lines: (
                shown.extend(capfd.readouterr()) or all(line in "".join(shown) for line in lines)
            )
        )
    assert copiers
    eventually(lambda: not any(map(is_running, copiers)))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@embedded_only
def test_each_attempts_log_keeps_its_last_words(fit, tmp_path, eventually):
    def loop():
        attempt = len(list(tmp_path.glob("run/logs/*")))
        if attempt == 1:
            # More than a pipe holds, from code that lets no thread run.
            ctypes.PyDLL(None).write(1, b"x" * 200_000 + b"\nlast\n", 200_006)
            os.killpg(os.getpid(), signal.SIGKILL)
        if attempt == 2:
            os.kill(os.getpid(), signal.SIGSEGV)
        raise KeyError("third")

    with pytest.raises(train.WorkerGroupError):
        fit(loop, scaling={"num_workers": 1}, max_failures=2)
    storage = train.RunConfig("run", tmp_path).storage_context
    eventually(lambda: log(storage, 1) == "x" * 200_000 + "\nlast\n")
    eventually(lambda: "Segmentation fault" in log(storage, 2) and "in loop" in log(storage, 2))
    assert log(storage, 3).endswith("KeyError: 'third'\n")


@embedded_only
def test_on_an_object_store_a_log_grows_during_the_run_and_is_completed_after_a_kill(s3):
    def loop():
        storage = train.get_context().get_storage()
        if train.get_context().get_world_rank() == 1:
            threading.Event().wait()
        print("early")
        while not log(storage):
            time.sleep(0.05)
        print("late")
        os.kill(os.getpid(), signal.SIGKILL)

    config = train.RunConfig("run", s3.new_uri())
    scaling = train.ScalingConfig(num_workers=2)
    with pytest.raises(train.WorkerGroupError, match="Rank 0 died"):
        DataParallelTrainer(loop, scaling_config=scaling, run_config=config).fit()
    assert log(config.storage_context) == "early\nlate\n"
