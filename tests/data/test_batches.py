"""Conversions between blocks and batches, and the cutting of batches."""

import datetime
import decimal
import fractions
import pickle
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.data import DataContext
from sunglint.data._blocks import batching
from sunglint.data._blocks.batches import to_batch, to_block, to_rows
from sunglint.data._blocks.block import compact, concat, resize
from sunglint.data._blocks.prefetching import prepared
from sunglint.data._ingest import local_shuffle
from sunglint.data._transforms.map_batches import MapBatches
from sunglint.data._transforms.map_rows import MapRows
from sunglint.data._transforms.user_function import UserFunction
from sunglint.data.block import BlockAccessor

quick = settings(max_examples=50, deadline=None, derandomize=True)
block_sizes = st.lists(st.integers(0, 12), max_size=8)

NOON = datetime.datetime(2024, 1, 15, 12, tzinfo=datetime.timezone.utc)
COLUMNS = {
    "large integers and a null": pa.array([2**60 + 1, None, -3]),
    "huge unsigned and a null": pa.array([2**63 + 1, None, 3], pa.uint64()),
    "float32": pa.array([0.5, 1.5, 2.5], pa.float32()),
    "text": pa.array(["a", None, "é"]),
    "bytes": pa.array([b"a\0", None, b""]),
    "bools": pa.array([True, None, False]),
    "dates": pa.array([NOON.date(), None, NOON.date()]),
    "zoned times": pa.array([NOON, None, NOON], pa.timestamp("us", "Europe/Paris")),
    "decimals": pa.array([decimal.Decimal("1.50"), None, 2], pa.decimal128(9, 2)),
    "ragged lists": pa.array([[1], None, [2, 3]]),
    "even lists": pa.array([[1, 2], [3, 4], [5, 6]]),
    "lists with nulls": pa.array([[1, None], [], [5]]),
    "structs": pa.array([{"a": 1, "b": [1]}, None, {"a": None, "b": []}]),
    "tensors": to_block({"x": np.arange(12, dtype=np.uint8).reshape(3, 2, 2)})["x"],
    "small integers and a null": pa.array([1, None, 3], pa.int8()),
    "floats with a null": pa.array([0.5, None, 2.5]),
    "nanoseconds": pa.array([1, None, 3], pa.timestamp("ns")),
    "maps": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int32())),
    "ragged tensors": to_block({"x": [np.ones((1, 2)), None, np.ones((2, 1, 3))]})["x"],
    "objects": to_block({"x": [fractions.Fraction(1, 3), None, "text"]})["x"],
    "bool tensors": to_block({"x": np.eye(3, dtype=bool)})["x"],
}


def numbered(sizes):
    ids = iter(range(sum(sizes)))
    return [pa.table({"id": pa.array([next(ids) for _ in range(n)], pa.int64())}) for n in sizes]


@pytest.mark.parametrize("batch_format", ["numpy", "pandas", "pyarrow"])
@pytest.mark.parametrize("kind", COLUMNS)
def test_an_identity_map_keeps_values_and_types(kind, batch_format):
    block = pa.table({"x": COLUMNS[kind]})
    step = MapBatches(UserFunction.parse(lambda batch: batch), batch_format=batch_format)
    (result,) = step.apply([block], DataContext())
    assert result.equals(block)


@pytest.mark.parametrize("kind", COLUMNS)
def test_an_identity_row_map_keeps_values_and_types(kind):
    block = pa.table({"x": COLUMNS[kind]})
    (result,) = MapRows(UserFunction.parse(lambda row: row)).apply([block], DataContext())
    assert result.equals(block)


@pytest.mark.parametrize("arrow_dtypes", [True, False])
@pytest.mark.parametrize("batch_format", ["numpy", "pandas"])
@pytest.mark.parametrize("column", [[2**63 + 1, None, 3], [[2**60 + 1, None], [2**60 + 3]]])
def test_large_integers_beside_a_null_are_never_rounded(column, batch_format, arrow_dtypes):
    block = to_block({"x": column})
    assert to_block(to_batch(block, batch_format, arrow_dtypes))["x"].to_pylist() == column


def test_batches_of_small_and_of_large_integers_join_again_after_an_identity_map():
    block = pa.table({"x": [1, None, 2**60 + 1, None]})
    step = MapBatches(UserFunction.parse(lambda batch: batch), batch_size=2)
    assert concat(list(step.apply([block], DataContext()))).equals(block)


def test_what_a_function_changes_in_place_is_kept():
    def by_batch(batch):
        batch["n"][1] = 0.5
        batch["nest"][0]["inner"]["new"] = 7
        return batch

    def by_row(row):
        row["nest"]["inner"]["new"] = 7
        return row

    block = pa.table({"n": [1, None], "nest": [{"inner": {"a": 1}}] * 2})
    (result,) = MapBatches(UserFunction.parse(by_batch)).apply([block], DataContext())
    assert result["n"].to_pylist() == [1, 0.5]
    assert [nest["inner"]["new"] for nest in result["nest"].to_pylist()] == [7, None]
    (result,) = MapRows(UserFunction.parse(by_row)).apply([block], DataContext())
    assert result["nest"].to_pylist() == [{"inner": {"a": 1, "new": 7}}] * 2


@pytest.mark.parametrize(
    "values", [[1, "x"], [2**70, 1], [{1: 2}], [1j], [(np.int8(1), "label")], [2**60 + 1, 0.5]]
)
def test_values_that_arrow_lacks_a_type_for_come_back_as_they_were(values):
    joined = concat([to_block({"x": values}), pa.table({"x": [True]})])
    assert [row["x"] for row in to_rows(joined)] == [*values, True]


def test_small_integers_with_a_null_reach_numpy_as_floats():
    batch = to_batch(pa.table({"x": [1, None]}), "numpy", True)
    np.testing.assert_array_equal(batch["x"], np.array([1.0, np.nan]), strict=True)


@pytest.mark.parametrize(
    "form", [np.asarray, list, np.asfortranarray, lambda a: pd.Series(list(a))]
)
def test_arrays_of_one_shape_become_a_tensor_column(form):
    images = np.arange(24, dtype=np.float32).reshape(4, 3, 2)
    block = to_block({"image": form(images)})
    assert block.schema.types == [pa.fixed_shape_tensor(pa.float32(), (3, 2))]
    joined = concat([block.slice(1, 1), block.slice(2)])
    np.testing.assert_array_equal(to_batch(joined, "numpy", True)["image"], images[1:], strict=True)
    np.testing.assert_array_equal(to_rows(block)[2]["image"], images[2], strict=True)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.zeros(3), "must be a dict of arrays.*not ndarray"),
        (None, "not NoneType"),
        ({"a": 1}, "'a' cannot be stored: it must be an array or a list"),
        ({"a": np.float32(1)}, "'a' cannot be stored: it must be an array or a list"),
        ({"a": "text"}, "'a' cannot be stored: it must be an array or a list"),
        ({"a": [1, 2], "b": [1]}, r"same length, not \{'a': 2, 'b': 1\}"),
        ({"a": [threading.Lock()]}, "'a' cannot be stored.*cannot pickle"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "different names"),
    ],
)
def test_a_batch_of_the_wrong_shape_is_explained(batch, message):
    with pytest.raises(ValueError, match=message):
        to_block(batch)


def test_joining_blocks_widens_types_but_never_rounds():
    halves = pa.table({"a": [0.5], "b": ["x"]})
    assert concat([pa.table({"a": [1]}), halves]).to_pydict() == {"a": [1, 0.5], "b": [None, "x"]}
    with pytest.raises(ValueError, match=r"'a' is int64.*double.*without loss"):
        concat([pa.table({"a": [2**60 + 1]}), halves])
    with pytest.raises(
        ValueError, match=r"'b' has types that cannot be combined.*int64 and string"
    ):
        concat([pa.table({"b": [1]}), halves])


def test_a_stored_slice_does_not_carry_its_parent():
    rows = np.arange(50_000)
    block = to_block({"id": rows, "pair": np.stack([rows, rows], 1), "text": rows.astype(str)})
    part = compact(block.slice(10, 5))
    assert part.equals(block.slice(10, 5))
    assert len(pickle.dumps(part)) < 2000


@quick
@given(block_sizes, st.integers(1, 9), st.booleans())
def test_batches_are_full_and_in_order_whatever_the_blocks(sizes, size, drop_last):
    runs = batching.whole_batches(numbered(sizes), size, drop_last)
    batches = [b["id"].tolist() for run in runs for b in batching.numpy_batches(run, size)]
    ids = list(range(sum(sizes)))
    expected = [ids[start : start + size] for start in range(0, len(ids), size)]
    assert batches == [batch for batch in expected if len(batch) == size or not drop_last]


@quick
@given(block_sizes, st.integers(8, 100))
def test_resizing_keeps_the_rows_and_the_schema_and_bounds_the_blocks(sizes, most_bytes):
    blocks = list(resize(numbered(sizes), most_bytes))
    assert [i for block in blocks for i in block["id"].to_pylist()] == list(range(sum(sizes)))
    assert bool(blocks) == bool(sizes)
    assert all(block.nbytes <= 1.5 * most_bytes for block in blocks)


def test_a_local_shuffle_keeps_every_row_and_follows_its_seed():
    def order(seed):
        blocks = local_shuffle.shuffled(numbered([30, 0, 7, 50, 13]), 10, seed)
        return [i for block in blocks for i in block["id"].to_pylist()]

    assert sorted(order(1)) == list(range(100)) != order(1)
    assert order(1) == order(1) != order(2)


def test_prefetching_runs_ahead_and_gives_what_came_before_an_error():
    second_is_ready = threading.Event()

    def batches():
        yield from (1, 2)
        raise OSError("the source broke")

    def prepare(batch):
        if batch == 2:
            second_is_ready.set()
        return -batch

    stream = prepared(batches(), prepare, ahead=1)
    assert next(stream) == -1
    assert second_is_ready.wait(30)
    assert next(stream) == -2
    with pytest.raises(OSError, match="the source broke"):
        next(stream)


def test_an_accessor_reads_a_block_of_any_form():
    accessor = BlockAccessor.for_block(pd.DataFrame({"n": [1.0, None, 5.0]}))
    assert (accessor.num_rows(), accessor.count("n", ignore_nulls=True)) == (3, 2)
    assert (accessor.sum("n"), accessor.mean("n"), accessor.max("n", False)) == (6, 3, None)
    assert list(accessor.iter_rows()) == [{"n": 1}, {"n": None}, {"n": 5}]
    with pytest.raises(ValueError, match="no column 'm'"):
        accessor.to_numpy("m")


@pytest.mark.parametrize(("second", "bits"), [(0, 8), (100, 32)])
def test_the_indices_of_categories_widen_only_when_they_must(second, bits):
    names = [[str(n) for n in range(start, start + 100)] for start in (0, second)]
    joined = compact(concat([pa.table({"c": pd.Categorical(each)}) for each in names]))
    assert joined["c"].to_pylist() == names[0] + names[1]
    assert joined["c"].type.index_type.bit_width == bits


def test_any_integer_fits_in_a_column_with_decimals():
    numbers = [2**63 - 1, decimal.Decimal("1.5")]
    assert concat([pa.table({"n": [each]}) for each in numbers])["n"].to_pylist() == numbers
