"""Shards of one dataset, read by several consumers."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sunglint
from sunglint import data
from sunglint.data import collate_fn
from sunglint.data.exceptions import ExecutionTimeoutError

pytestmark = pytest.mark.usefixtures("shared_session")


def ids(shard):
    return [row["id"] for row in shard.iter_rows()]


@pytest.fixture
def consumer():
    @sunglint.remote(num_cpus=2)
    class Consumer:
        def epochs(self, shard, count):
            return [[row["id"] for row in shard.iter_rows()] for _ in range(count)]

        def die_reading(self, shard):
            for _ in shard.iter_rows():
                os.kill(os.getpid(), signal.SIGKILL)

    made = []

    def consumer():
        made.append(Consumer.remote())
        return made[-1]

    yield consumer
    for each in made:
        sunglint.kill(each)


def large():
    """Twenty blocks, of which the budget holds four."""
    dataset = data.range(20_000, override_num_blocks=20)
    dataset.context.execution_options.resource_limits.object_store_memory = 32_000
    return dataset


@pytest.mark.parametrize("stored", [False, True], ids=["streamed", "materialized"])
@pytest.mark.parametrize(("equal", "sizes"), [(True, [33, 33, 33]), (False, [34, 34, 33])])
def test_shards_divide_the_rows_in_each_epoch(stored, equal, sizes):
    dataset = data.range(101, override_num_blocks=7)
    shards = (dataset.materialize() if stored else dataset).streaming_split(3, equal=equal)
    first = [ids(shard) for shard in shards]
    assert [len(rows) for rows in first] == sizes
    assert sorted(row for rows in first for row in rows) == list(range(sum(sizes)))
    assert [ids(shard) for shard in shards] == first
    assert shards[0].schema().names == ["id"]


def test_ingest_flows_while_its_consumers_hold_every_cpu_and_runs_once_an_epoch(consumer, tmp_path):
    class Count:
        def __call__(self, batch):
            (tmp_path / os.urandom(8).hex()).touch()
            return batch

    workers = [consumer() for _ in range(2)]
    sunglint.get([worker.__ray_ready__.remote() for worker in workers])
    dataset = data.range(60, override_num_blocks=6).map_batches(Count, concurrency=1)
    shards = dataset.streaming_split(2, equal=True)
    shards[0]._supply.lend(4)
    pairs = zip(workers, shards, strict=True)
    left, right = sunglint.get([worker.epochs.remote(shard, 2) for worker, shard in pairs])
    assert [sorted(a + b) for a, b in zip(left, right, strict=True)] == [list(range(60))] * 2
    assert len(list(tmp_path.iterdir())) == 12

    shards[0]._supply.split.release()
    shards[0]._supply.split.release()
    with pytest.raises(RuntimeError, match="Shard 0 can no longer be read"):
        ids(shards[0])


def test_a_consumer_that_stops_early_or_finishes_does_not_hold_up_the_others():
    steady, early, finished = large().streaming_split(3, equal=True)
    finished._supply.finish()
    for _ in early.iter_rows():
        break
    assert len(ids(steady)) == 6666


def test_a_consumer_that_runs_ahead_into_the_next_epoch_does_not_block_this_one():
    hasty, *others = large().streaming_split(3, equal=True)
    behind = [iter(shard.iter_batches(batch_size=100)) for shard in others]
    rows = [len(next(each)["id"]) for each in behind]
    for batches_to_take in (1, 3):
        epoch = iter(hasty.iter_batches(batch_size=1000))
        assert len(list(itertools.islice(epoch, batches_to_take))) == batches_to_take
    rows += [len(batch["id"]) for pair in zip(*behind, strict=True) for batch in pair]
    assert sum(rows) == 2 * 6666


def test_a_dead_consumer_is_named_once_its_rows_fill_the_budget(consumer):
    # It starts no task, so only the wait for the other shard can run out of patience.
    dataset = large().materialize().limit(20_000)
    dataset.context.execution_no_progress_timeout_s = 0.2
    alive, doomed = dataset.streaming_split(2)
    with pytest.raises(sunglint.exceptions.RayActorError):
        sunglint.get(consumer().die_reading.remote(doomed))
    with pytest.raises(ExecutionTimeoutError, match=r"Shard 0 has waited \d+ s for shard 1"):
        ids(alive)


def test_an_error_in_the_dataset_reaches_every_consumer():
    for shard in data.range(8).map_batches(lambda batch: 1 / 0).streaming_split(2):
        with pytest.raises(ZeroDivisionError):
            ids(shard)


def test_torch_batches_are_tensors_that_the_consumer_may_change():
    torch = pytest.importorskip("torch")
    rows = [{"x": np.full((2, 2), n, np.float64), "y": n} for n in range(5)]
    (shard,) = data.from_items(rows, override_num_blocks=2).streaming_split(1)
    dtypes = {"x": torch.float32, "y": None}
    epochs = shard.iter_torch_batches(batch_size=2, dtypes=dtypes, drop_last=True)
    for _ in range(2):
        batches = list(epochs)
        assert [batch["y"].tolist() for batch in batches] == [[0, 1], [2, 3]]
        assert torch.equal(batches[0]["x"], torch.stack([torch.zeros(2, 2), torch.ones(2, 2)]))
        assert batches[0]["x"].dtype == torch.float32
        batches[0]["y"] += 100
    totals = shard.iter_torch_batches(collate_fn=lambda batch: torch.as_tensor(batch["y"]).sum())
    assert list(totals) == [10]
    with pytest.raises(TypeError, match="'item' holds values such as 'text'"):
        list(data.from_items(["text"]).iter_torch_batches())


def test_a_collate_class_chooses_the_form_of_its_batches():
    torch = pytest.importorskip("torch")

    class FromArrow(collate_fn.ArrowBatchCollateFn):
        def __call__(self, batch):
            return torch.tensor(batch["item"].to_pylist())

    class FromPandas(collate_fn.PandasBatchCollateFn):
        def __call__(self, batch):
            return torch.tensor(batch.iloc[:, 0].tolist())

    dataset = data.from_items([1, 2, 3])
    for collate in (FromArrow(), FromPandas()):
        batches = dataset.iter_torch_batches(batch_size=2, collate_fn=collate)
        assert [batch.tolist() for batch in batches] == [[1, 2], [3]]
    (batch,) = dataset.iter_torch_batches(collate_fn=collate_fn.DefaultCollateFn(torch.float16))
    assert torch.equal(batch["item"], torch.tensor([1, 2, 3], dtype=torch.float16))


def test_a_shard_with_no_rows_keeps_its_columns_when_it_is_materialized():
    shards = data.range(1).map(lambda row: {"x": 0.5}).streaming_split(2)
    with ThreadPoolExecutor(2) as pool:
        frames = list(pool.map(lambda shard: shard.materialize().to_pandas(), shards))
    assert sorted(frame.shape for frame in frames) == [(0, 1), (1, 1)]
    assert frames[0].dtypes.to_dict() == frames[1].dtypes.to_dict()
