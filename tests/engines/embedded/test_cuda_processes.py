"""What CUDA asks of processes, against a stand-in for its driver that is really loaded."""

import ctypes
import os
import shutil
import subprocess
import sys

import psutil
import pytest

import sunglint as ray
from sunglint import train
from sunglint.core import device
from sunglint.engines.embedded.startup import can_fork
from sunglint.train.data_parallel_trainer import DataParallelTrainer

# Like the real one, it is of no use in a fork of a process that has started it.
DRIVER = """
#include <unistd.h>
static int owner;
int cuInit(unsigned flags) {
    if (!owner) owner = getpid();
    return owner == getpid() ? 0 : 3;
}
int cuDeviceGetCount(int *count) { *count = 1; return owner == getpid() ? 0 : 3; }
"""


@ray.remote
class Actor:
    def call(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """The path of the stand-in."""
    if sys.platform != "linux" or not (shutil.which("cc") or os.environ.get("CI")):
        pytest.skip("needs Linux and cc")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return str(path)


@pytest.mark.parametrize(
    ("at_import", "is_forked_from"),
    [
        ("CUDA.cuInit(0)", False),
        # What torch.cuda.is_available() does.
        ("os.environ.get('PYTORCH_NVML_BASED_CUDA_CHECK') == '1' or CUDA.cuInit(0)", True),
    ],
    ids=["starts-cuda", "asks-for-gpus"],
)
def test_no_worker_is_forked_from_a_template_that_has_started_cuda(
    driver, start, tmp_path, monkeypatch, at_import, is_forked_from
):
    source = f"import ctypes, os\nPID, CUDA = os.getpid(), ctypes.CDLL({driver!r})\n{at_import}"
    (tmp_path / "library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    start(num_gpus=1)

    def use_the_gpu():
        import library

        gentle = "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ
        return library.CUDA.cuInit(0), os.getpid() != library.PID, gentle

    actor = Actor.options(num_gpus=1, _preload=["library"]).remote()
    expected = (0, is_forked_from and can_fork(), False)
    assert ray.get(actor.call.remote(use_the_gpu), timeout=60) == expected


def test_a_program_that_has_started_cuda_has_workers_that_can_start_it_too(driver):
    program = (
        "import ctypes, sunglint\n"
        f"start_cuda = lambda: ctypes.CDLL({driver!r}).cuInit(0)\n"
        "here = start_cuda()\n"
        "sunglint.init(num_cpus=1, num_gpus=1)\n"
        "print(here, sunglint.get(sunglint.remote(num_gpus=1)(start_cuda).remote()))\n"
    )
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.split() == ["0", "0"], run.stderr


def test_a_training_worker_that_started_cuda_early_keeps_the_gpu_that_it_saw(
    driver, start, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(f"import ctypes; ctypes.CDLL({driver!r}).cuInit(0)")
    start(num_gpus=2)

    def loop():
        [own] = ray.get_gpu_ids()
        assert (device.current(), os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda:0", str(own))
        return ctypes.CDLL(driver).cuInit(0)

    early = {"env_vars": {"PYTHONPATH": str(tmp_path)}}
    trainer = DataParallelTrainer(
        loop,
        scaling_config=train.ScalingConfig(num_workers=2, use_gpu=True),
        run_config=train.RunConfig("run", tmp_path, worker_runtime_env=early),
    )
    assert trainer.fit().return_value == 0


def test_an_idle_worker_does_not_keep_the_memory_of_a_gpu(start, eventually):
    start(num_gpus=2)
    pid = ray.remote(lambda: os.getpid())
    left_idle = ray.get(pid.options(num_gpus=1).remote())
    eventually(lambda: not psutil.pid_exists(left_idle))

    in_the_way = ray.get(pid.options(num_gpus=2).remote())
    actor = Actor.options(num_gpus=1).remote()
    ray.get(actor.call.remote(int))
    ray.kill(actor)
    # Had it stayed, it would take this task.
    assert ray.get(pid.options(num_gpus=2).remote()) != in_the_way
