"""An iterator's state: the rest of the same sequence, without the work that came before."""

import itertools
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.data import FileShuffleConfig, RandomSeedConfig

pytestmark = pytest.mark.usefixtures("shared_session")

embedded_only = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
"""Plans are cut, and states are checked, alike on both engines."""

SHUFFLED = {"local_shuffle_buffer_size": 12, "local_shuffle_seed": 3}


def base():
    return data.range(120, override_num_blocks=12)


def batches(iterator, most=None, **options):
    epoch = iterator.iter_batches(batch_size=7, **options)
    return [batch["id"].tolist() for batch in itertools.islice(epoch, most)]


def saved(iterator):
    return json.loads(json.dumps(iterator.state_dict()))


def resumed(dataset, state, count=None):
    iterators = dataset.streaming_split(count, equal=False) if count else [dataset.iterator()]
    for iterator in iterators:
        iterator.load_state_dict(state)
    return iterators if count else iterators[0]


def write_files(folder, count=6):
    for n in range(count):
        pq.write_table(pa.table({"id": range(20 * n, 20 * n + 20)}), folder / f"{n}.parquet")
    return folder


def by_batch(batch):
    """Its result shows where its batch began."""
    return {"id": batch["id"] * 1000 + batch["id"][0]}


class ByBatch:
    def __call__(self, batch):
        return by_batch(batch)


PLANS = {
    "filter and flat_map": lambda _: (
        base().filter(lambda row: row["id"] % 30 > 11).flat_map(lambda row: [row] * (row["id"] % 4))
    ),
    "pool": lambda _: base().map_batches(ByBatch, batch_size=16, concurrency=1),
    "shuffle": lambda _: base().random_shuffle(seed=RandomSeedConfig(1)).map_batches(by_batch),
    "block order": lambda _: base().randomize_block_order(seed=RandomSeedConfig(2)),
    "files": lambda path: data.read_parquet(write_files(path), shuffle=FileShuffleConfig(4)),
    "sample": lambda _: base().random_sample(0.8, seed=RandomSeedConfig(5)),
    "materialized": lambda _: base().random_shuffle(seed=6).materialize(),
    "union": lambda _: base().limit(25).map_batches(by_batch).union(base().materialize(), base()),
    "limit": lambda _: base().filter(lambda row: row["id"] % 7).limit(90),
    "zip": lambda _: base().zip(data.range(120, override_num_blocks=5)),
}


@embedded_only
@pytest.mark.parametrize("plan", PLANS)
def test_an_iterator_resumed_twice_gives_the_same_batches_in_this_epoch_and_the_next(
    plan, tmp_path
):
    options = SHUFFLED | {"prefetch_batches": 3, "_collate_fn": dict} if len(plan) % 2 else {}
    steady = PLANS[plan](tmp_path).iterator()
    expected = [batches(steady, **options) for _ in range(2)]

    iterator, seen = PLANS[plan](tmp_path).iterator(), []
    for most in (5, 4):
        seen += batches(iterator, most, **options)
        iterator = resumed(PLANS[plan](tmp_path), saved(iterator))
    assert [seen + batches(iterator, **options), batches(iterator, **options)] == expected


@embedded_only
def test_an_empty_block_before_the_place_does_not_take_a_second_resume_back():
    def make():
        rows = data.from_arrow([pa.table({"id": range(40)}).slice(*at) for at in cuts])
        return rows.map_batches(by_batch, batch_size=20)

    cuts = [(0, 0), (0, 20), (20, 20)]
    iterator, seen = make().iterator(), []
    for most in (3, 1, None):
        seen += batches(iterator, most)
        iterator = resumed(make(), saved(iterator))
    assert seen == batches(make())


@embedded_only
def test_a_place_inside_a_task_is_refused_once_that_task_runs_other_steps():
    def make(**options):
        dataset = data.range(120, override_num_blocks=2)
        dataset.context.target_max_block_size = 64
        return dataset.filter(lambda row: row["id"] % 2, **options)

    batches(iterator := make().iterator(), 3)
    with pytest.raises(ValueError, match="no longer divided into the same"):
        batches(resumed(make(num_cpus=0.5), saved(iterator)))


@embedded_only
def test_stored_rows_may_be_in_other_blocks_unless_a_later_step_would_notice():
    def make(blocks, then):
        return then(data.from_items([{"id": n} for n in range(60)], override_num_blocks=blocks))

    def stopped(then):
        seen = batches(iterator := make(3, then).iterator(), 4)
        return seen + batches(resumed(make(4, then), saved(iterator)))

    def by_row(dataset):
        return dataset.filter(lambda row: row["id"] % 9)

    assert stopped(by_row) == batches(make(3, by_row))
    with pytest.raises(ValueError, match="does not fit this dataset"):
        stopped(lambda ds: ds.map_batches(lambda batch: {"id": batch["id"][::-1]}))


@pytest.mark.parametrize("count", [None, 2], ids=["whole", "split"])
def test_blocks_that_were_consumed_are_not_mapped_again(tmp_path, count):
    def counted(folder):
        def note(batch):
            (folder / f"{batch['id'][0] // 10}-{os.urandom(4).hex()}").touch()
            return {"id": batch["id"]}

        folder.mkdir()
        return base().map_batches(note)

    dataset = counted(tmp_path / "before")
    iterator = dataset.streaming_split(2)[0] if count else dataset.iterator()
    batches(iterator, 6 if count else 12)  # 84 rows in all.
    again = resumed(counted(tmp_path / "after"), saved(iterator), count)
    rest = [row for each in (again if count else [again]) for b in batches(each) for row in b]
    assert len(rest) == 36
    calls = sorted(int(path.name.split("-")[0]) for path in (tmp_path / "after").iterdir())
    assert calls == [8, 9, 10, 11]


@embedded_only
def test_a_state_at_the_end_of_an_epoch_goes_on_from_inside_or_after_the_loop():
    def make():
        return base().random_shuffle(seed=RandomSeedConfig(1))

    iterator = make().iterator()
    before = saved(iterator)
    first, inside = zip(*((b, saved(iterator)) for b in iterator.iter_rows()), strict=True)
    after, second = saved(iterator), batches(iterator)
    assert tuple(resumed(make(), before).iter_rows()) == first
    again = resumed(make(), inside[-1])
    assert [batches(again), batches(again)] == [[], second]
    assert batches(resumed(make(), after)) == second
    assert [(s["epoch"], s["rows"]) for s in (inside[-1], after)] == [(0, 120), (1, 0)]
    assert len(json.dumps(inside[60])) < 300


@embedded_only
def test_the_order_survives_a_change_in_the_cpus_that_the_dataset_may_use():
    def make(cpus):
        dataset = data.range(120).map_batches(by_batch).randomize_block_order(seed=1)
        dataset.context.execution_options.resource_limits.cpu = cpus
        return dataset

    expected, iterator = batches(make(2)), make(2).iterator()
    assert batches(make(1)) != expected
    assert batches(iterator, 3) + batches(resumed(make(1), saved(iterator))) == expected


@embedded_only
def test_shards_that_were_at_different_rows_each_go_on_from_their_own_state():
    expected = [batches(shard, **SHUFFLED) for shard in base().streaming_split(2)]
    before, after, seen = base().streaming_split(2), base().streaming_split(2), []
    for old, new, most in zip(before, after, (7, 1), strict=True):
        seen.append(batches(old, most, **SHUFFLED))
        new.load_state_dict(saved(old))
    assert [a + batches(new, **SHUFFLED) for a, new in zip(seen, after, strict=True)] == expected


@embedded_only
def test_shards_agree_on_an_epochs_order_though_its_cpus_change_between_their_states():
    def make():
        return data.range(120).randomize_block_order(seed=1)

    before, after = make().streaming_split(2), make().streaming_split(2)
    for old, new, cpus in zip(before, after, (1, 3), strict=True):
        old._supply.lend(cpus)
        new.load_state_dict(saved(old))
    assert sorted(row for new in after for batch in batches(new) for row in batch) == [*range(120)]


@embedded_only
def test_other_numbers_of_shards_see_each_remaining_row_once():
    def make():
        return base().random_shuffle(seed=1)

    shards, seen = make().streaming_split(2), []
    for count in (3, 1, 2, None):
        for rank, shard in enumerate(shards):
            options = SHUFFLED | {"local_shuffle_seed": rank}
            seen += itertools.chain(*batches(shard, count and 2, **options))
        shards = count and resumed(make(), saved(shards[0]), count)
    assert sorted(seen) == list(range(120))


@embedded_only
def test_shards_get_as_many_batches_as_each_other_whatever_the_blocks():
    dataset = base().filter(lambda row: row["id"] % 37 < 9)
    shards = dataset.streaming_split(3, equal=True)
    for options in ({"batch_size": None}, {"batch_size": 5, "drop_last": True, **SHUFFLED}):
        sizes = [[len(b["id"]) for b in shard.iter_batches(**options)] for shard in shards]
        assert sizes[0]
        assert sizes == [sizes[0]] * 3
    assert [batches(shard) for shard in data.range(2).streaming_split(3, equal=True)] == [[]] * 3


@embedded_only
def test_a_state_that_would_give_other_rows_is_refused(tmp_path):
    def state_of(dataset, **options):
        batches(iterator := dataset.iterator(), 2, **options)
        return saved(iterator)

    files = state_of(data.read_parquet(write_files(tmp_path)))
    for state, other in [
        (files, data.read_parquet(write_files(tmp_path, 7))),
        (state_of(base()), data.range(121, override_num_blocks=12)),
        (state_of(base().random_shuffle(seed=1)), base().random_shuffle(seed=2)),
        (state_of(base().filter(lambda r: r["id"] % 2)), base().filter(lambda r: r["id"] % 3)),
        (state_of(base().random_shuffle().materialize()), base().random_shuffle().materialize()),
    ]:
        with pytest.raises(ValueError, match="does not fit this dataset"):
            resumed(other, state)
    with pytest.raises(ValueError, match="RandomShuffle would give another order"):
        state_of(base().random_shuffle())
    with pytest.raises(ValueError, match=r"local_shuffle_seed\) would give another order"):
        state_of(base(), local_shuffle_buffer_size=9)

    iterator = resumed(base(), state := state_of(base(), **SHUFFLED))
    with pytest.raises(ValueError, match="local_shuffle_seed=3, and this loop is one with no"):
        batches(iterator)
    assert batches(iterator, **SHUFFLED) == batches(base(), **SHUFFLED)[2:]

    given, forgotten = base().streaming_split(2)
    given.load_state_dict(state)
    with pytest.raises(ValueError, match="states from different moments"):
        forgotten.load_state_dict(saved(base().iterator()))
    batches(given, 1)
    with pytest.raises(ValueError, match="Shard 0 was given a state_dict, and shard 1 was not"):
        batches(forgotten)
