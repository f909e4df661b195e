"""Conversions between blocks and batches, and the cutting of batches."""

import datetime
import decimal
import pickle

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
from sunglint.data._transforms.map_batches import MapBatches
from sunglint.data._transforms.user_function import UserFunction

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
        ({"a": [np.zeros((1, 2)), np.zeros((2, 2))]}, "'a'.*must have one shape"),
        ({"a": [object()]}, "'a' cannot be stored"),
        ({"a": [1, "x"]}, "'a' cannot be stored"),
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
        blocks = batching.shuffled(numbered([30, 0, 7, 50, 13]), 10, seed)
        return [i for block in blocks for i in block["id"].to_pylist()]

    assert sorted(order(1)) == list(range(100)) != order(1)
    assert order(1) == order(1) != order(2)
