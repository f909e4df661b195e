"""sort, random_shuffle, repartition and randomize_block_order."""

import math
import os
import signal

import numpy as np
import pyarrow as pa
import pytest

import sunglint as ray
from sunglint.data._exchange import partitioning
from sunglint.data._exchange.scatter import Router, by_top_bits, scatter
from sunglint.data._plan.compute import Request
from sunglint.data.expressions import col

embedded = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
pytestmark = pytest.mark.usefixtures("shared_session")


def dataset(*tables, block_bytes=None):
    ds = ray.data.from_arrow([pa.table(table) for table in tables])
    if block_bytes:
        ds.context.target_max_block_size = block_bytes
    return ds


def blocks_of(ds):
    return ray.get(ds.to_arrow_refs())


def column(ds, name="id"):
    return [value for block in blocks_of(ds) for value in block[name].to_pylist()]


def test_a_sort_in_several_rounds_is_stable_and_carries_any_column():
    keys = np.random.default_rng(0).integers(0, 300, 3000)
    table = pa.table({
        "key": keys,
        "id": np.arange(3000),
        "tag": pa.array([f"t{i % 7}" for i in range(3000)]).dictionary_encode(),
        "image": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12000).reshape(-1, 2, 2)),
    })  # fmt: skip
    ds = dataset(table.slice(0, 1000), table.slice(1000))
    ds.context.execution_options.resource_limits.object_store_memory = 8 * 9000
    result = pa.concat_tables(blocks_of(ds.sort("key")))
    assert result.schema == table.schema
    assert result.to_pylist() == table.take(np.argsort(keys, kind="stable")).to_pylist()


def test_nan_and_then_null_come_last_in_either_direction():
    ds = dataset({"x": [None, 2.0, math.nan]}, {"x": pa.array([3, None], pa.int32())}, {"x": [1]})
    assert str(column(ds.sort("x"), "x")) == "[1.0, 2.0, 3.0, nan, None, None]"
    assert str(column(ds.sort("x", descending=True), "x")) == "[3.0, 2.0, 1.0, nan, None, None]"


@embedded
def test_each_key_has_its_own_direction():
    rows = [{"a": "xyz"[i % 3], "b": i * 7 % 5, "id": i} for i in range(200)]
    ds = ray.data.from_items(rows, override_num_blocks=4).sort(["a", "b"], [False, True])
    assert ds.take_all() == sorted(rows, key=lambda row: (row["a"], -row["b"]))


@embedded
@pytest.mark.parametrize("common", [0.0, 0.5, None, math.nan])
def test_no_task_of_a_sort_is_given_all_the_rows_of_a_common_key(common):
    keys = [i / 2000 if i % 10 == 0 else common for i in range(2000)]
    table = pa.table({"key": pa.array(keys, pa.float64()), "id": range(2000)})
    ds = dataset(table, block_bytes=4000)
    plan = ds.sort("key")._plan
    tasks = plan.work.partitions(plan.inputs, lambda node: node.pieces, ds._submitter())
    assert max(task.rows for task in tasks) <= 500
    assert column(ds.sort("key")) == table.sort_by("key")["id"].to_pylist()


@embedded
def test_a_sort_larger_than_the_budget_waits_on_disk():
    def in_memory():
        store = "object_store_memory"
        return ray.cluster_resources()[store] - ray.available_resources()[store]

    ds, before, budget = ray.data.range(4_000_000), in_memory(), 12 * 2**20
    ds.context.execution_options.resource_limits.object_store_memory = budget
    expected = 4_000_000
    for batch in ds.sort("id", descending=True).iter_batches(batch_size=500_000):
        assert in_memory() <= max(before, budget)
        assert np.array_equal(batch["id"], np.arange(expected - 1, expected - 500_001, -1))
        expected -= 500_000
    assert expected == 0


@embedded
def test_ragged_tensors_and_python_objects_travel_with_their_rows():
    rows = [{"id": i, "grid": np.full((i % 3 + 1, 2), i), "object": complex(i)} for i in range(12)]
    ds = ray.data.from_items(rows, override_num_blocks=3).random_shuffle().sort("id")
    joined = ds.join(dataset({"id": [11, 12]}), "full_outer", 2).sort("id").take_all()
    assert str(joined) == str([*rows, {"id": 12, "grid": None, "object": None}])


@embedded
def test_sorted_input_is_divided_evenly():
    ds = dataset({"id": range(4000)})
    order = [partitioning.SortKey("id")]
    parts = partitioning.by_range(ds._plan.pieces, order, ds._submitter(), "Sort", 8)
    assert [sum(piece.rows for piece in part) for part in parts] == pytest.approx([500] * 8, abs=20)


@embedded
def test_boundaries_say_where_blocks_are_cut():
    def cut(ds, **arguments):
        return [block["id"].to_pylist() for block in blocks_of(ds.sort("id", **arguments))]

    ds = dataset({"id": [5, None, 1, 3]}, {"id": [4, 0, 2]})
    assert cut(ds, boundaries=[4, 1.5]) == [[0, 1], [2, 3], [4, 5, None]]
    assert cut(ds, boundaries=[2, 4], descending=True) == [[5, 4], [3, 2], [1, 0, None]]
    large = dataset({"id": [2**53 + 1, 2**53]})
    assert cut(large, boundaries=[2**53 + 1]) == [[2**53], [2**53 + 1]]
    assert column(ds.sort("id", boundaries=[-math.inf, 1e30])) == [0, 1, 2, 3, 4, 5, None]
    with pytest.raises(ValueError, match="integers or floats, and 'id' is string"):
        dataset({"id": ["a"]}).sort("id", boundaries=[1]).take_all()


@embedded
def test_a_function_before_a_sort_sees_each_row_once(tmp_path):
    def noted(batch):
        with open(tmp_path / "seen", "a") as file:
            file.write("." * len(batch["id"]))
        return batch

    ds = ray.data.range(100, override_num_blocks=4).map_batches(noted)
    assert column(ds.sort("id", descending=True)) == list(range(99, -1, -1))
    assert len((tmp_path / "seen").read_text()) == 100


def test_a_worker_that_is_killed_in_either_half_is_replaced(tmp_path):
    def die_once(name):
        if not (tmp_path / name).exists():
            (tmp_path / name).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    class Dying(Router):
        count = 2

        def arrange(self, block):
            die_once("first")
            return by_top_bits(block["id"].to_numpy().astype(np.uint64) << np.uint64(63), 2)

    ds = dataset({"id": range(10)})
    parts = scatter(ds._plan.pieces, Dying(), ds._submitter(), "Test", Request())
    assert [column(ds._holding(part)) for part in parts] == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]
    later = ds.sort("id", descending=True).map_batches(lambda b: die_once("second") or b)
    assert column(later) == list(range(9, -1, -1))
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_a_task_is_sent_only_its_own_rows_unless_it_can_read_them_in_place():
    ds = dataset({"id": range(1000)})
    submitter = ds._submitter()
    parts = partitioning.by_hash(ds._plan.pieces, ["id"], submitter, "Test", 4)
    stored = sum(ray.get(piece.ref).num_rows for part in parts for piece in part)
    assert stored == (4000 if submitter.engine.capabilities.reads_in_place else 1000)


def test_a_seed_gives_one_shuffle_however_the_rows_are_divided():
    orders = [
        column(ray.data.range(500, override_num_blocks=blocks).random_shuffle(seed=3))
        for blocks in (1, 5)
    ]
    assert orders[0] == orders[1] != sorted(orders[0]) == list(range(500))
    assert abs(np.corrcoef(orders[0], range(500))[0, 1]) < 0.15


@embedded
def test_a_shuffle_in_several_rounds_gives_the_same_order_as_in_one():
    ds = dataset({"id": range(2000)})
    expected = column(ds.random_shuffle(seed=1))
    ds.context.execution_options.resource_limits.object_store_memory = 8 * 800
    assert column(ds.random_shuffle(seed=1)) == expected


@embedded
def test_each_execution_has_its_own_order_unless_the_seed_is_fixed():
    def twice(seed):
        ds = ray.data.range(50).random_shuffle(seed=seed)
        return column(ds), column(ds)

    fixed, unseeded, by_epoch = twice(7), twice(None), twice(ray.data.RandomSeedConfig(7))
    assert fixed[0] == fixed[1] == by_epoch[0] != by_epoch[1]
    assert unseeded[0] != unseeded[1]
    assert twice(ray.data.RandomSeedConfig(7)) == by_epoch


@embedded
def test_blocks_change_places_and_keep_their_rows():
    runs = [[2 * i, 2 * i + 1] for i in range(10)]
    ds = dataset(*({"id": run} for run in runs)).randomize_block_order(seed=0)
    first, second = ([block["id"].to_pylist() for block in blocks_of(ds)] for _ in range(2))
    assert first == second != sorted(first) == runs


def test_repartition_gives_even_blocks_in_order():
    ds = ray.data.range(10, override_num_blocks=4)
    even = [block["id"].to_pylist() for block in blocks_of(ds.repartition(3))]
    assert even == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]
    sized = blocks_of(ds.repartition(target_num_rows_per_block=4, strict=True))
    assert [block["id"].to_pylist() for block in sized] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


@embedded
def test_repartition_can_shuffle():
    blocks = blocks_of(ray.data.range(90).repartition(3, shuffle=True))
    ids = pa.concat_tables(blocks)["id"].to_pylist()
    assert [block.num_rows for block in blocks] == [30, 30, 30]
    assert ids != sorted(ids) == list(range(90))


def test_equal_keys_share_a_block_whatever_their_types():
    ds = dataset(
        {"k": pa.array([*range(20), None], pa.int32())},
        {"k": list(range(19, -1, -1))},
        {"k": [-0.0, 7.0, math.nan, -math.nan]},
        {"k": [None]},
    )
    blocks = blocks_of(ds.repartition(4, keys=["k"], sort=True))
    keys = [block["k"].to_pylist() for block in blocks]
    homes = [{key if key == key else "nan" for key in each} for each in keys]
    assert (len(blocks), sum(map(len, homes)), sum(map(len, blocks))) == (4, 22, 46)
    assert str(keys) == str([block.sort_by("k")["k"].to_pylist() for block in blocks])


@embedded
@pytest.mark.parametrize(
    "reorder",
    [
        lambda ds: ds.sort("id"),
        lambda ds: ds.sort("id", boundaries=[1]),
        lambda ds: ds.random_shuffle(),
        lambda ds: ds.randomize_block_order(),
        lambda ds: ds.repartition(2),
        lambda ds: ds.repartition(2, keys=["id"], sort=True),
        lambda ds: ds.repartition(target_num_rows_per_block=2),
    ],
)
def test_the_schema_outlives_the_last_row(reorder):
    result = reorder(ray.data.range(10).filter(expr=col("id") < 0)).materialize()
    assert (result.count(), result.schema().names) == (0, ["id"])


@embedded
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ds: ds.sort("idd"), "no column 'idd'.*'id'"),
        (lambda ds: ds.sort("list"), "'list' is list<item: int64>, which cannot be a key"),
        (lambda ds: ds.sort(None), "key must be a column's name"),
        (lambda ds: ds.sort("id", "desc"), "descending must be a bool"),
        (lambda ds: ds.sort("id", [True, False]), "descending has 2 items"),
        (lambda ds: ds.sort("id", boundaries=["a"]), "boundaries must be"),
        (lambda ds: ds.random_shuffle(seed=-1), "seed must be at least 0"),
        (lambda ds: ds.random_shuffle(num_blocks=2), "num_blocks"),
        (lambda ds: ds.repartition(), "one of num_blocks and"),
        (lambda ds: ds.repartition(0), "num_blocks must be at least 1"),
        (lambda ds: ds.repartition(2, sort=True), "needs the keys"),
        (lambda ds: ds.repartition(2, keys=["nope"]), "no column 'nope'"),
        (lambda ds: ds.repartition(None, 5, keys=["id"]), "need num_blocks"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(dataset({"id": [1], "list": [[1]]})).take_all()
