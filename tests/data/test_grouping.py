"""Grouping and aggregating datasets from end to end, on each engine."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sunglint import data
from sunglint.data.aggregate import AggregateFn, AsList, Count, Max, Sum

pytestmark = pytest.mark.usefixtures("shared_session")

NAN = float("nan")


def columns(dataset):
    return pa.Table.from_pylist(dataset.take_all()).to_pydict()


def with_small_blocks(dataset):
    dataset.context.target_min_block_size = 1
    dataset.context.target_max_block_size = 16_000
    return dataset


def test_nan_is_one_group_across_blocks():
    dataset = data.from_items([{"k": k} for k in (5, NAN, 5, NAN, 7)], override_num_blocks=3)
    for partitions in (None, 3):
        found = columns(dataset.groupby("k", partitions).count())
        assert repr(found) == "{'k': [5.0, 7.0, nan], 'count()': [2, 1, 2]}"


def test_a_whole_dataset_gives_a_value_for_one_column_and_a_dict_for_several():
    rows = [{"a": a, "b": b} for a, b in [(1, 2.0), (2, None), (2, 4.0), (7, 6.0)]]
    dataset = data.from_items(rows, override_num_blocks=2)
    assert dataset.sum("a") == 12
    assert dataset.mean() == {"mean(a)": 3, "mean(b)": 4}
    assert dataset.min(["a", "b"], ignore_nulls=False) == {"min(a)": 1, "min(b)": None}
    assert (dataset.max(["b"]), dataset.std("b")) == (6, 2)
    assert dataset.unique("a") == [1, 2, 7]
    assert dataset.aggregate(Count(), Max("a", alias_name="top")) == {"count()": 4, "top": 7}
    assert dataset.groupby(None).sum().take_all() == [{"sum(a)": 12, "sum(b)": 12}]
    assert columns(dataset.groupby("a").max()) == {"a": [1, 2, 7], "max(b)": [2, 4, 6]}


def test_files_are_counted_and_grouped_by_several_keys(tmp_path):
    for name in "12":
        table = pa.table({"a": [2, 1, 2], "b": ["x", None, "w"], "x": [int(name)] * 3})
        pq.write_table(table, tmp_path / f"{name}.parquet")
    dataset = data.read_parquet(str(tmp_path))
    assert dataset.aggregate(Count()) == {"count()": 6}
    found = columns(dataset.groupby(["a", "b"]).aggregate(AsList("x")))
    assert found == {"a": [1, 2, 2], "b": [None, "w", "x"], "list(x)": [[1, 2]] * 3}
    with pytest.raises(ValueError, match=r"no column 'xx'.*'x'"):
        dataset.groupby("a").sum("xx").take_all()


def test_as_many_groups_as_rows_are_finished_in_several_tasks():
    dataset = with_small_blocks(data.range(3000, override_num_blocks=3))
    keyed = dataset.map_batches(lambda b: {"k": b["id"] * 7919 % 3000, "x": b["id"] * 7919 % 3000})
    result = keyed.groupby("k").sum("x").materialize()
    assert result.num_blocks() > 3
    assert columns(result) == {"k": list(range(3000)), "sum(x)": list(range(3000))}


def test_no_rows_count_zero_and_leave_no_groups_but_a_schema():
    empty = data.from_items([{"k": "a", "x": 1}]).filter(lambda row: False)
    assert (empty.sum("x"), empty.unique("k")) == (None, [])
    for no_rows in (empty, empty.map(lambda row: 1 / 0)):
        totals = {"count()": 0, "max(x)": None}
        assert no_rows.aggregate(Count(), Max("x")) == totals
        assert no_rows.groupby(None).aggregate(Count(), Max("x")).take_all() == [totals]
    result = empty.groupby("k").aggregate(Sum("x"), Count())
    assert result.take_all() == []
    expected = pa.schema({"k": pa.string(), "sum(x)": pa.int64(), "count()": pa.int64()})
    assert result.schema().base_schema == expected
    mapped = empty.groupby("k").map_groups(lambda group: 1 / 0)
    assert (mapped.take_all(), mapped.schema().names) == ([], ["k", "x"])


def test_a_users_aggregation_may_read_any_column_and_return_any_object():
    seen = AggregateFn(
        init=lambda key: set(),
        accumulate_row=lambda seen, row: seen | {row["x"]},
        merge=set.union,
        name="seen",
    )
    dataset = data.from_items([{"k": i % 2, "x": i // 3} for i in range(4)], override_num_blocks=2)
    assert dataset.aggregate(seen) == {"seen": {0, 1}}
    found = dataset.groupby("k").aggregate(seen).take_all()
    assert [(row["k"], set(row["seen"])) for row in found] == [(0, {0}), (1, {0, 1})]


def test_a_function_gets_each_group_whole_even_if_it_outgrows_a_block():
    def describe(group, *, scale):
        in_order = bool((np.diff(group["id"]) > 0).all())
        return {"k": group["k"][:1] * scale, "rows": [len(group["k"])], "in_order": [in_order]}

    dataset = with_small_blocks(data.range(9000, override_num_blocks=2))
    keyed = dataset.map_batches(lambda b: b | {"k": 2 - b["id"] % 3})
    found = columns(keyed.groupby("k").map_groups(describe, fn_kwargs={"scale": 10}))
    assert found == {"k": [0, 10, 20], "rows": [3000] * 3, "in_order": [True] * 3}
    everything = keyed.groupby(None).map_groups(lambda group: {"rows": [len(group["k"])]})
    assert everything.take_all() == [{"rows": 9000}]


def test_a_class_maps_groups_on_a_pool():
    class Largest:
        def __init__(self, count):
            self.count = count

        def __call__(self, table):
            return table.sort_by([("x", "descending")])[: self.count]

    keys = [NAN, None, 1.0] * 3
    dataset = data.from_items([{"k": k, "x": x} for x, k in enumerate(keys)], override_num_blocks=3)
    result = dataset.groupby("k").map_groups(
        Largest, fn_constructor_args=[2], batch_format="pyarrow", concurrency=1
    )
    assert columns(result)["x"] == [8, 5, 6, 3, 7, 4]


def test_a_pool_with_more_actors_than_groups_does_not_share_one_out():
    class Size:
        def __call__(self, group):
            return {"rows": [len(group["id"])]}

    grouped = with_small_blocks(data.range(9000, override_num_blocks=2)).groupby(None)
    assert grouped.map_groups(Size, concurrency=2, num_cpus=0.5).take_all() == [{"rows": 9000}]


def test_a_stratified_split_takes_classes_as_groupby_does():
    train, test = data.from_items([0.0, -0.0, NAN, -NAN]).train_test_split(0.5, stratify="item")
    assert repr([columns(train), columns(test)]) == "[{'item': [0.0, nan]}, {'item': [-0.0, nan]}]"
    with pytest.raises(ValueError, match=r"stratify: the column 'item' is list.*cannot be a key"):
        data.from_items([[1], [1]]).train_test_split(0.5, stratify="item")


def test_bad_arguments_are_refused_before_anything_runs():
    dataset = data.range(1)
    with pytest.raises(ValueError, match="key must be a column's name"):
        dataset.groupby(lambda row: row["id"])
    with pytest.raises(ValueError, match="num_partitions must be at least 1"):
        dataset.groupby("id", 0)
    with pytest.raises(ValueError, match="at least one aggregation"):
        dataset.groupby("id").aggregate()
    with pytest.raises(ValueError, match="no column to aggregate"):
        dataset.groupby("id").sum()
