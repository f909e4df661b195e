"""Execution on a machine with 2 CPUs: back-pressure, pools, deaths and waits."""

import os
import signal
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sunglint
from sunglint import data
from sunglint.exceptions import ActorDiedError, WorkerCrashedError


@pytest.fixture(scope="module", autouse=True)
def two_cpus():
    sunglint.shutdown()
    sunglint.init(num_cpus=2)
    yield
    sunglint.shutdown()


@pytest.fixture(autouse=True)
def every_cpu_is_given_back(eventually):
    yield
    eventually(lambda: sunglint.available_resources().get("CPU") == 2)


class Same:
    def __call__(self, batch):
        return batch


def ids(dataset):
    return [row["id"] for row in dataset.iter_rows()]


def on(kind, function):
    """The function itself, or a class that calls it."""
    return function if kind == "tasks" else type("Model", (), {"__call__": staticmethod(function)})


both_kinds = pytest.mark.parametrize("kind", ["tasks", "actors"])


@pytest.mark.parametrize("pools", [[2], [None], [5], [2, 2], [1, 1, 1]], ids=str)
def test_pools_that_want_every_cpu_finish_between_a_read_and_a_write(tmp_path, pools):
    data.range(400, override_num_blocks=40).write_parquet(tmp_path / "in")
    dataset = data.read_parquet(tmp_path / "in", override_num_blocks=40)
    for size in pools:
        dataset = dataset.map_batches(Same, concurrency=size)
    dataset.write_parquet(tmp_path / "out")
    assert ids(data.read_parquet(tmp_path / "out")) == list(range(400))


def test_a_pool_grows_while_work_waits(tmp_path, eventually):
    def meet(batch):
        (tmp_path / str(os.getpid())).touch()
        eventually(lambda: len(list(tmp_path.iterdir())) == 2)
        return batch

    assert data.range(8).map_batches(on("actors", meet)).count() == 8


def test_concurrency_caps_the_tasks_that_run_at_once(tmp_path):
    def alone(batch):
        (tmp_path / "lock").mkdir()
        np.sort(np.random.default_rng().random(200_000))
        (tmp_path / "lock").rmdir()
        return batch

    assert data.range(12, override_num_blocks=12).map_batches(alone, concurrency=1).count() == 12


def test_a_slow_reader_holds_the_work_to_the_memory_budget(tmp_path):
    def megabyte(batch):
        (tmp_path / str(batch["id"][0])).touch()
        return {"x": np.zeros(2**17)}

    dataset = data.range(30, override_num_blocks=30).map_batches(megabyte)
    dataset.context.execution_options.resource_limits.object_store_memory = 5 * 2**20
    lead = []
    for taken, _ in enumerate(dataset.iter_batches(batch_size=None), 1):
        # This needs both CPUs, so the tasks that had started are done when it is.
        sunglint.get(sunglint.remote(num_cpus=2)(lambda: None).remote())
        lead.append(len(list(tmp_path.iterdir())) - taken)
    assert len(lead) == 30
    assert 1 <= max(lead) <= 5


def test_leaving_a_loop_releases_its_tasks_and_actors(eventually):
    def stall(batch):
        if batch["id"][0]:
            threading.Event().wait()
        return batch

    for kind in ("tasks", "actors"):
        dataset = data.range(9, override_num_blocks=9).map_batches(on(kind, stall), concurrency=2)
        for batch in dataset.iter_batches(batch_size=1):
            assert batch["id"] == [0]
            break
        eventually(lambda: sunglint.available_resources().get("CPU") == 2)


def test_releasing_shards_ends_the_pool_behind_them(eventually):
    dataset = data.range(99, override_num_blocks=99).map_batches(Same, concurrency=2)
    shards = dataset.streaming_split(2)
    paused = iter(shards[0].iter_rows())
    assert next(paused) == {"id": 0}
    eventually(lambda: "CPU" not in sunglint.available_resources())
    shards[0]._supply.split.release()
    eventually(lambda: sunglint.available_resources().get("CPU") == 2)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    rows=st.integers(0, 60),
    blocks=st.integers(1, 9),
    budget=st.sampled_from([1, 10**6]),
    steps=st.lists(
        st.tuples(
            st.sampled_from(["add", "odd", "twice", "pool", "limit", "union", "zip"]),
            st.integers(1, 40),
        ),
        max_size=5,
    ),
)
def test_any_pipeline_gives_what_numpy_gives(rows, blocks, budget, steps):
    functions = {
        "add": lambda batch: {"id": batch["id"] + 1},
        "odd": lambda batch: {"id": batch["id"][batch["id"] % 2 == 1]},
        "twice": lambda batch: {"id": np.repeat(batch["id"], 2)},
        "pool": lambda batch: {"id": batch["id"] * 3},
    }
    dataset, expected = data.range(rows, override_num_blocks=blocks), np.arange(rows)
    dataset.context.execution_options.resource_limits.object_store_memory = budget
    dataset.context.target_min_block_size = 64  # So that, with the least budget, tasks pause.
    dataset.context.execution_no_progress_timeout_s = 60
    for name, number in steps:
        if name == "limit":
            dataset, expected = dataset.limit(number), expected[:number]
        elif name == "union":
            dataset, expected = dataset.union(data.range(number)), np.r_[expected, :number]
        elif name == "zip":
            dataset = dataset.zip(data.range(len(expected), override_num_blocks=number % 7 + 1))
            dataset = dataset.map_batches(lambda batch: {"id": batch["id"] + batch["id_1"]})
            expected = expected + np.arange(len(expected))
        else:
            fn = on("actors" if name == "pool" else "tasks", functions[name])
            dataset = dataset.map_batches(fn, batch_size=number if number < 20 else None)
            expected = functions[name]({"id": expected})["id"]
    assert ids(dataset) == expected.tolist()


def test_a_dataset_runs_while_a_paused_one_holds_every_cpu():
    paused = iter(
        data.range(99, override_num_blocks=99).map_batches(Same, concurrency=2).iter_rows()
    )
    assert next(paused) == {"id": 0}
    assert ids(data.range(5).map_batches(Same)) == list(range(5))
    assert [row["id"] for row in paused] == list(range(1, 99))


@both_kinds
def test_rows_come_once_when_a_worker_dies_after_some_of_its_blocks(tmp_path, kind):
    def die_once(batch):
        if 80 in batch["id"] and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    dataset = data.range(200, override_num_blocks=2).materialize()
    dataset = dataset.map_batches(on(kind, die_once), batch_size=10, concurrency=1)
    dataset.context.target_max_block_size = 80
    assert ids(dataset) == list(range(200))
    assert (tmp_path / "died").exists()


@both_kinds
def test_an_input_that_always_kills_its_worker_is_named_after_a_few_tries(tmp_path, kind):
    def die(batch):
        if 2 in batch["id"]:
            (tmp_path / f"{os.getpid()}.died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    for number in range(4):
        (tmp_path / f"{number}.csv").write_text(f"id\n{number}\n")
    dataset = data.read_csv(tmp_path / "*.csv").map_batches(on(kind, die), concurrency=1)
    with pytest.raises(WorkerCrashedError, match=r"MapBatches.* 4 times on rows from \S+/2\.csv"):
        dataset.count()
    assert len(list(tmp_path.glob("*.died"))) == 4


def test_a_constructor_that_raises_fails_the_dataset_with_its_error():
    class Broken(Same):
        def __init__(self):
            raise FileNotFoundError("weights.pt")

    with pytest.raises(ActorDiedError, match=r"MapBatches\(Broken\) failed(.|\n)*weights\.pt"):
        data.range(4).map_batches(Broken).count()


def test_waiting_for_cpus_that_others_hold_ends_in_an_error_that_says_so():
    holder = sunglint.remote(num_cpus=2)(Same).remote()
    sunglint.get(holder.__ray_ready__.remote())
    dataset = data.range(4)
    dataset.context.execution_no_progress_timeout_s = 0.2
    with pytest.raises(TimeoutError, match=r"waited \d+ s for ReadRange\. 0 of 2 CPUs are free"):
        dataset.take()
    sunglint.kill(holder)


def test_an_actor_that_holds_every_cpu_lends_them_to_its_own_dataset():
    @sunglint.remote(num_cpus=2)
    class Reader:
        def read(self):
            return data.range(3).take_all()

    assert sunglint.get(Reader.remote().read.remote()) == [{"id": n} for n in range(3)]
