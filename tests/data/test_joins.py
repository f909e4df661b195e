"""Every kind of join, against DuckDB's."""

import math
from collections import Counter
from decimal import Decimal

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import sunglint as ray
from sunglint.data.expressions import col

embedded = pytest.mark.parametrize("engine", ["embedded"], indirect=True)
pytestmark = pytest.mark.usefixtures("shared_session")

QUERIES = {
    "inner": "SELECT l.k, a, b FROM l JOIN r USING (k)",
    "left_outer": "SELECT l.k, a, b FROM l LEFT JOIN r USING (k)",
    "right_outer": "SELECT a, r.k, b FROM l RIGHT JOIN r USING (k)",
    "full_outer": "SELECT coalesce(l.k, r.k) AS k, a, b FROM l FULL JOIN r USING (k)",
    "left_semi": "SELECT * FROM l SEMI JOIN r USING (k)",
    "right_semi": "SELECT * FROM r SEMI JOIN l USING (k)",
    "left_anti": "SELECT * FROM l ANTI JOIN r USING (k)",
    "right_anti": "SELECT * FROM r ANTI JOIN l USING (k)",
}


def dataset(**columns):
    return ray.data.from_arrow(pa.table(columns))


def table_of(ds):
    return pa.concat_tables(ray.get(ds.to_arrow_refs()))


def rows_of(table):
    columns = ([value if value == value else "nan" for value in c.to_pylist()] for c in table)
    return Counter(zip(*columns, strict=True))


def check(kind, left, right, partitions=3, block_bytes=2**20):
    ds = ray.data.from_arrow([left.slice(0, 3), left.slice(3)])
    ds.context.target_max_block_size = block_bytes
    result = table_of(ds.join(ray.data.from_arrow(right), kind, partitions, on=("k",)))
    with duckdb.connect() as connection:
        connection.execute("SET disabled_optimizers = 'join_filter_pushdown'")
        connection.register("l", left)
        connection.register("r", right)
        expected = pa.table(connection.sql(QUERIES[kind]))
    assert result.column_names == expected.column_names
    assert rows_of(result) == rows_of(expected)


LEFT = pa.table({"k": [1, 2, 2, None, math.nan, -0.0, 7, None], "a": range(8)})
RIGHT = pa.table({"k": [2, 2, None, math.nan, 0.0, 9], "b": list("uvwxyz")})


@pytest.mark.parametrize("kind", QUERIES)
def test_null_matches_nothing_and_nan_matches_nan(kind):
    check(kind, LEFT, RIGHT)


@embedded
@pytest.mark.parametrize("kind", QUERIES)
def test_either_side_may_be_empty(kind):
    check(kind, LEFT, RIGHT.slice(0, 0), 2)
    check(kind, LEFT.slice(0, 0), RIGHT, 2)


@embedded
@pytest.mark.parametrize("kind", ["inner", "left_outer", "left_semi", "left_anti"])
def test_the_columns_of_a_function_that_no_row_reached_can_be_used_after_a_join(kind):
    nothing = dataset(id=[1]).filter(expr=col("id") > 1).map(lambda row: row | {"new": 1})
    joined = nothing.join(dataset(id=[1], b=[2]), kind, 2)
    assert joined.filter(expr=col("new") == 1).take_all() == []
    assert "id" in joined.schema().names


def test_an_outer_join_keeps_the_columns_ahead_of_a_function_that_no_row_reached(caplog):
    rows = dataset(id=[1], a=["x"], b=[0]).filter(expr=col("id") > 1)
    nothing = rows.map(lambda row: {"id": row["id"], "a": row["a"]})
    joined = table_of(dataset(id=[1], b=[2]).join(nothing, "left_outer", 2))
    assert joined.to_pylist() == [{"id": 1, "b": 2, "a": None}]
    assert joined.schema.field("a").type == pa.string()
    assert "no row reached a function of the right dataset" in caplog.text


@embedded
def test_the_guessed_key_type_of_an_empty_side_does_not_count():
    joined = dataset(id=[2**60 + 1]).join(dataset(id=np.array([])), "full_outer", 2)
    assert joined.take_all() == [{"id": 2**60 + 1}]


@embedded
@pytest.mark.parametrize("kind", QUERIES)
def test_one_key_may_hold_most_rows_of_either_side(kind):
    keys = np.where(np.arange(600) % 10, 5, np.arange(600))
    few = pa.array([5, 5, *range(40)], pa.int32())
    check(kind, pa.table({"k": keys, "a": range(600)}), pa.table({"k": few, "b": few}), 1, 2500)
    check(kind, pa.table({"k": few, "a": few}), pa.table({"k": keys, "b": range(600)}), 1, 2500)


def test_columns_of_any_type_are_carried():
    right = {
        "list": pa.array([[1], [2, 3]]),
        "struct": pa.array([{"x": 1}, {"x": 2}]),
        "nothing": pa.nulls(2),
        "tag": pa.array(["p", "q"]).dictionary_encode(),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4).reshape(2, 2)),
    }
    joined = dataset(id=[2, 3]).join(dataset(id=[1, 2], **right), "left_outer", 2)
    result = table_of(joined)
    assert result.schema.types[1:] == [array.type for array in right.values()]
    assert sorted(result.to_pylist(), key=lambda row: row["id"]) == [
        {"id": 2} | {name: array[1].as_py() for name, array in right.items()},
        {"id": 3} | dict.fromkeys(right),
    ]


@embedded
def test_blocks_may_have_more_categories_together_than_their_indices_can_number():
    tags = [f"t{i}" for i in range(300)]
    kind = pa.dictionary(pa.int8(), pa.string())
    ds = ray.data.from_arrow([
        pa.table({"id": range(at, at + 100), "tag": pa.array(tags[at : at + 100], kind)})
        for at in (0, 100, 200)
    ])  # fmt: skip
    for partitions in (1, 2):
        joined = ds.join(dataset(id=range(300)), "inner", partitions).random_shuffle().sort("id")
        assert [row["tag"] for row in joined.take_all()] == tags


@embedded
def test_an_integer_matches_a_decimal():
    assert dataset(id=[1, 2]).join(dataset(id=[Decimal("1.0")]), "inner", 2).take_all() == [
        {"id": 1}
    ]


@embedded
def test_string_views_can_be_keys_and_be_carried():
    views = pa.array(["a", "b"], pa.string_view())
    joined = dataset(id=["b"]).join(dataset(id=views, view=views), "inner", 2)
    assert joined.take_all() == [{"id": "b", "view": "b"}]


@embedded
def test_keys_may_be_several_and_differ_in_name_and_encoding():
    left = dataset(city=pa.array(["x", "y", "y"]).dictionary_encode(), day=[1, 1, 2])
    right = dataset(town=["y", "y", "z"], date=pa.array([2, None, 1], pa.int8()), n=[7, 8, 9])
    joined = left.join(right, "full_outer", 4, on=("city", "day"), right_on=("town", "date"))
    result = table_of(joined)
    assert result.column_names == ["city", "day", "n"]
    assert set(rows_of(result)) == {
        ("x", 1, None), ("y", 1, None), ("y", 2, 7), ("y", None, 8), ("z", 1, 9),
    }  # fmt: skip


@embedded
def test_columns_on_both_sides_take_suffixes():
    def joined(right, **arguments):
        return dataset(id=[1], v=["l"]).join(right, "inner", 1, **arguments)

    right = dataset(id=[1], v=["r"])
    both = joined(right, left_suffix="_l", right_suffix="_r")
    assert both.take_all() == [{"id": 1, "v_l": "l", "v_r": "r"}]
    assert both.select_columns(["v_r"]).take_all() == [{"v_r": "r"}]
    one = joined(right, left_suffix="_l")
    assert one.filter(expr=col("v") == "r").take_all() == [{"id": 1, "v_l": "l", "v": "r"}]
    named_as_the_key = joined(dataset(k=[1], id=[5]), right_on=("k",), left_suffix="_l")
    assert named_as_the_key.take_all() == [{"id": 1, "v": "l", "id_right": 5}]


@embedded
def test_a_condition_adds_columns_that_must_be_equal_and_both_stay():
    left, right = dataset(id=[1, 1], a=[5, 6]), dataset(id=[1], b=[6])
    joined = left.join(right, "left_outer", 1, condition=col("b") == col("a"))
    assert joined.take_all() == [{"id": 1, "a": 5, "b": None}, {"id": 1, "a": 6, "b": 6}]


@embedded
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"join_type": "left"}, "'left' is not a join_type.*left_"),
        ({"num_partitions": 0}, "num_partitions must be at least 1"),
        ({"right_on": ("id", "v")}, "on has 1 columns, and right_on has 2"),
        ({"right_on": ("key",)}, "on its right: there is no column 'key'"),
        ({"right_on": ("v",)}, "'id' is int64 on the left, and 'v' is string"),
        ({}, r"both datasets have the columns \['v'\]"),
        ({"left_suffix": "_x", "right_suffix": "_x"}, "two columns would be named 'v_x'"),
        ({"condition": col("v") < col("id")}, "Use filter"),
        ({"condition": col("v") == col("id")}, "only the left"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    ds = dataset(id=[1], v=["a"])
    with pytest.raises(ValueError, match=message):
        ds.join(ds, **{"join_type": "inner", "num_partitions": 1} | arguments).take_all()


@embedded
def test_keys_can_be_checked_before_anything_is_consumed():
    with pytest.raises(ValueError, match="on its left: there is no column 'k'"):
        dataset(id=[1]).join(dataset(k=[1]), "inner", 1, on=("k",), validate_schemas=True)
