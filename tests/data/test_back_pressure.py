"""The memory budget holds, and nothing deadlocks, whatever one task produces."""

import os

import numpy as np
import pytest

import sunglint
from sunglint import data
from sunglint.data._execution import scheduling

pytestmark = pytest.mark.usefixtures("shared_session")

MB = 2**20
CPUS = 4


def multiplied(folder, inputs, copies, on_actors=False, **options):
    """Each input becomes `copies` blocks of 1 MB, and each leaves a file as it is made."""

    def multiply(batch):
        for copy in range(copies):
            number = int(batch["id"][0]) * copies + copy
            (folder / str(number)).touch()
            yield {"id": np.full(MB // 8, number)}

    fn = type("Multiply", (), {"__call__": staticmethod(multiply)}) if on_actors else multiply
    dataset = data.range(inputs, override_num_blocks=inputs).materialize()
    dataset.context.execution_options.resource_limits.object_store_memory = 12 * MB
    return dataset.map_batches(fn, **options)


def firsts(dataset):
    return (int(batch["id"][0]) for batch in dataset.iter_batches(batch_size=None))


@pytest.mark.parametrize("on_actors", [False, True], ids=["tasks", "actors"])
def test_a_function_that_multiplies_its_input_waits_for_a_slow_reader(
    tmp_path, on_actors, eventually
):
    echo = sunglint.remote(num_cpus=0)(lambda: None)
    leads = []
    for taken, number in enumerate(firsts(multiplied(tmp_path, 2, 50, on_actors, concurrency=1))):
        assert number == taken
        eventually(lambda: len(os.listdir(tmp_path)) > 2)  # It does work ahead of its reader.
        for _ in range(3):
            sunglint.get(echo.remote())
        leads.append(len(os.listdir(tmp_path)) - taken)
    assert len(leads) == 100
    assert max(leads) <= 16


def test_paused_tasks_that_have_every_cpu_do_not_stop_the_next_operator(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "_RECLAIM_AFTER_S", 0.05)
    wide = multiplied(tmp_path, 3, 20, num_cpus=CPUS / 2).map_batches(lambda batch: batch)
    for taken, number in enumerate(firsts(wide)):
        assert number == taken
        assert len(os.listdir(tmp_path)) - taken <= 30
    assert taken == 59


def test_a_reader_that_leaves_paused_tasks_may_run_another_dataset_and_then_stop(
    tmp_path, eventually
):
    reader = firsts(multiplied(tmp_path, 2, 1000, num_cpus=CPUS))
    assert next(reader) == 0
    assert data.range(3).take_all() == [{"id": n} for n in range(3)]
    reader.close()
    sunglint.get(sunglint.remote(num_cpus=CPUS)(lambda: None).remote())
    assert len(os.listdir(tmp_path)) < 40


def test_a_running_dataset_goes_on_when_a_later_one_pauses_on_every_cpu(tmp_path):
    @sunglint.remote(num_cpus=0)
    class Neighbour:
        def pause(self, dataset):
            self.batches = iter(dataset.iter_batches(batch_size=None))
            next(self.batches)

    earlier = data.range(80, override_num_blocks=80)
    earlier.context.execution_no_progress_timeout_s = 60
    reader, neighbour = firsts(earlier), Neighbour.remote()
    try:
        assert next(reader) == 0
        sunglint.get(neighbour.pause.remote(multiplied(tmp_path, 2, 1000, num_cpus=CPUS)))
        assert list(reader) == list(range(1, 80))
        assert len(os.listdir(tmp_path)) < 40
    finally:
        sunglint.kill(neighbour)


@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_a_retry_is_not_stuck_behind_a_later_call_that_is_paused(tmp_path):
    class FailsOnce:
        def __call__(self, batch):
            number = int(batch["id"][0])
            if number == 0 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise OSError("try again")
            for _ in range(20):
                yield {"id": np.full(MB // 8, number)}

    dataset = data.range(2, override_num_blocks=2).materialize()
    dataset.context.execution_options.resource_limits.object_store_memory = 4 * MB
    dataset = dataset.map_batches(FailsOnce, concurrency=1, retry_exceptions=True)
    assert list(firsts(dataset)) == [0] * 20 + [1] * 20


@pytest.mark.parametrize("engine", ["embedded"], indirect=True)
def test_a_cap_on_an_actors_output_holds_below_the_budget(tmp_path):
    strategy = data.ActorPoolStrategy(size=1, max_num_output_bytes_per_actor=MB)
    dataset = multiplied(tmp_path, 1, 30, on_actors=True, compute=strategy)
    dataset.context.execution_options.resource_limits.object_store_memory = 200 * MB
    dataset.context.target_max_block_size = MB
    echo = sunglint.remote(num_cpus=0)(lambda: None)
    for number in firsts(dataset):
        for _ in range(20):
            sunglint.get(echo.remote())
        assert len(os.listdir(tmp_path)) - number <= 7
    assert number == 29
