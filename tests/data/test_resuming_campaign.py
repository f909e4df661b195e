"""Random plans, stopped and resumed at random. `make soak` runs many more."""

import itertools
import json
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.data import FileShuffleConfig, RandomSeedConfig

pytestmark = [
    pytest.mark.usefixtures("shared_session"),
    pytest.mark.parametrize("engine", ["embedded"], indirect=True),  # Plans are cut alike on Ray.
]

CASES = int(os.environ.get("SUNGLINT_TEST_RESUMES", "6"))


def rows(first=0):
    return data.from_items([{"id": n} for n in range(first, first + 90)], override_num_blocks=5)


def by_batch(batch):
    """Its rows are in another order if its batch begins elsewhere."""
    return {"id": batch["id"][::-1]}


def in_parts(batch):
    for start in range(0, len(batch["id"]), 4):
        yield {"id": batch["id"][start : start + 4]}


SOURCES = [
    lambda _: data.range(150),
    lambda _: data.range(150, override_num_blocks=11),
    lambda _: rows(),
    lambda _: rows().filter(lambda row: row["id"] % 54 > 17).materialize(),
    lambda folder: data.read_parquet(folder, shuffle=FileShuffleConfig(4)),
]
STEPS = [
    lambda ds, _: ds.map(lambda row: row),
    lambda ds, _: ds.filter(lambda row: row["id"] % 50 > 15),
    lambda ds, _: ds.flat_map(lambda row: [row] * (row["id"] % 5 > 0)),
    lambda ds, _: ds.map_batches(by_batch),
    lambda ds, _: ds.map_batches(by_batch, batch_size=23, num_cpus=0.5),
    lambda ds, _: ds.map_batches(in_parts),
    lambda ds, _: ds.random_sample(0.9, seed=RandomSeedConfig(1)),
    lambda ds, _: ds.random_shuffle(seed=RandomSeedConfig(2)),
    lambda ds, _: ds.randomize_block_order(seed=3),
    lambda ds, _: ds.sort("id", descending=True),
    lambda ds, _: ds.groupby("id").count().select_columns(["id"]),
    lambda ds, _: ds.repartition(4),
    lambda ds, _: ds.repartition(target_num_rows_per_block=13),
    lambda ds, _: ds.limit(77),
    lambda ds, n: ds.union(rows(1000 * n)),
]


def in_step(shards, most, options):
    """Each shard's batches, up to `most`."""
    loops = [iter(shard.iter_batches(**own)) for shard, own in zip(shards, options, strict=True)]
    steps = list(itertools.islice(itertools.zip_longest(*loops), most))
    return [[step[n]["id"].tolist() for step in steps if step[n]] for n in range(len(shards))]


def flat(by_rank):
    return [row for batches in by_rank for batch in batches for row in batch]


class Case:
    def __init__(self, seed, folder):
        self.random = chance = random.Random(seed)
        self.folder = folder
        self.source, self.steps = chance.choice(SOURCES), chance.choices(STEPS, k=3)
        self.block_bytes = chance.choice([64, 2**20])
        self.options = {"batch_size": chance.choice([1, 4, 7, 16])}
        self.buffer = chance.choice([None, None, 3, 20])
        for n in range(7):
            pq.write_table(pa.table({"id": range(20 * n, 21 * n + 9)}), folder / f"{n}.parquet")

    def shards(self, count, equal, state=None):
        """A resumed run may have other CPUs."""
        dataset = self.source(self.folder)
        dataset.context.target_max_block_size = self.block_bytes
        dataset.context.execution_options.resource_limits.cpu = (
            self.random.randint(1, 4) if state else 2
        )
        for number, step in enumerate(self.steps, 1):
            dataset = step(dataset, number)
        is_whole = count == 1 and not equal
        shards = [dataset.iterator()] if is_whole else dataset.streaming_split(count, equal=equal)
        for shard in shards if state else ():
            shard.load_state_dict(json.loads(json.dumps(state)))
        return shards

    def read(self, shards, most=None, **options):
        options |= self.options | {"local_shuffle_buffer_size": self.buffer}
        seeded = [options | {"local_shuffle_seed": rank} for rank in range(len(shards))]
        return in_step(shards, most, seeded)


@pytest.mark.parametrize("seed", range(CASES))
def test_a_run_that_is_stopped_anywhere_sees_the_rows_of_an_undisturbed_one(seed, tmp_path):
    case = Case(seed, tmp_path)
    chance = case.random
    count, equal = chance.choice([(1, False), (1, False), (2, True), (3, True), (3, False)])
    drop_last, resizes = chance.random() < 0.3, chance.random() < 0.4
    steady = case.shards(*((1, False) if resizes else (count, equal)))
    expected = [case.read(steady, drop_last=drop_last and not resizes) for _ in range(2)]
    # Few enough that no loop reaches its end.
    steps = len(flat(expected[0])) // (case.options["batch_size"] * (3 if resizes else count))
    stops = sorted(chance.choices(range(steps + 1), k=3))

    shards, seen = case.shards(count, equal), []
    for before, stop in itertools.pairwise([0, *stops]):
        seen.append(case.read(shards, stop - before, drop_last=drop_last))
        if resizes:
            count, equal = chance.randint(1, 3), stop != stops[-1] and chance.random() < 0.5
        shards = case.shards(count, equal, chance.choice(shards).state_dict())
    seen.append(case.read(shards, drop_last=drop_last and not resizes))

    if resizes:
        assert sorted(itertools.chain(*map(flat, seen))) == sorted(flat(expected[0]))
        assert sorted(flat(case.read(shards))) == sorted(flat(expected[1]))
    else:
        assert [[*itertools.chain(*own)] for own in zip(*seen, strict=True)] == expected[0]
        assert case.read(shards, drop_last=drop_last) == expected[1]
