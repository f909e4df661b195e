"""Which GPUs a pool's actors are given. The GPUs are declared, so nothing computes on one."""

import os
import signal
import time

import pytest

import sunglint
from sunglint import data

pytestmark = pytest.mark.parametrize("engine", ["embedded"], indirect=True)


class Reporter:
    """Writes its GPU to a file named for its pid, and works once `size` actors have done so."""

    def __init__(self, folder, size):
        self.folder, self.size = folder, size
        (folder / str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])

    def __call__(self, batch):
        self.wait_for(self.size)
        return batch

    def wait_for(self, count):
        while len([file for file in self.folder.iterdir() if file.read_text()]) < count:
            time.sleep(0.01)


class Mortal(Reporter):
    def __call__(self, batch):
        self.wait_for(self.size)
        if batch["id"][0] == 0 and not (mark := self.folder / "killed").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        if batch["id"][0] == 0:
            self.wait_for(self.size + 1)
        return batch


@pytest.fixture
def gpus_of_a_pool(shared_session, tmp_path, eventually):
    def gpus_of_a_pool(cls, size, share):
        dataset = data.range(8, override_num_blocks=8).map_batches(
            cls,
            fn_constructor_args=(tmp_path, size),
            compute=data.ActorPoolStrategy(size=size),
            num_gpus=share,
            batch_size=1,
        )
        assert sorted(row["id"] for row in dataset.take_all()) == list(range(8))
        eventually(lambda: sunglint.available_resources().get("GPU") == 2)
        return sorted(gpu for file in tmp_path.iterdir() if (gpu := file.read_text()))

    return gpus_of_a_pool


def test_four_actors_with_half_a_gpu_fill_two(gpus_of_a_pool):
    assert gpus_of_a_pool(Reporter, 4, 0.5) == ["0", "0", "1", "1"]


def test_shares_that_exceed_a_gpu_get_one_each_and_a_killed_actors_is_used_again(gpus_of_a_pool):
    assert gpus_of_a_pool(Mortal, 2, 0.6) in (["0", "0", "1"], ["0", "1", "1"])
