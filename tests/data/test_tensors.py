"""Fixed and ragged tensor columns, and those that Ray wrote."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.data._blocks import foreign, tensors
from sunglint.data._blocks.batches import to_batch, to_block, to_rows
from sunglint.data._blocks.block import compact, concat

shapes = st.none() | st.sampled_from([(2,), (3,), (0,), (2, 2), (2, 0), (1, 2, 3)])
blocks_of_shapes = st.lists(
    st.tuples(st.lists(shapes, min_size=1, max_size=3), st.sampled_from(["uint8", "float32"])),
    min_size=1,
    max_size=4,
)


def plain(rows):
    return [None if row is None else (row.shape, row.reshape(-1).tolist()) for row in rows]


def values(block):
    return plain(row["x"] for row in to_rows(block))


def through_parquet(block):
    file = io.BytesIO()
    pq.write_table(block, file)
    return foreign.adopt(pq.read_table(file))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(blocks_of_shapes)
def test_any_mix_of_shapes_survives_joining_taking_storing_and_each_format(described):
    random = np.random.default_rng(0)
    parts = [
        [None if shape is None else random.integers(9, size=shape).astype(dtype) for shape in some]
        for some, dtype in described
    ]
    expected = plain(row for part in parts for row in part)
    joined = concat([to_block({"x": part}) for part in parts])
    assert values(joined) == expected
    assert values(joined.take(np.arange(len(expected))[::-1])) == expected[::-1]
    assert values(pickle.loads(pickle.dumps(compact(joined[1:])))) == expected[1:]
    assert values(through_parquet(joined)) == expected
    if tensors.is_tensor(joined["x"].type):
        for form in ("numpy", "pandas"):
            assert values(to_block(to_batch(joined, form, True))) == expected


def test_joining_and_reading_tensors_copies_no_pixel():
    small, large = np.ones((2, 3, 3), np.uint8), np.ones((1, 5, 4, 3), np.uint8)
    joined = concat([to_block({"x": small}), to_block({"x": large})])
    assert str(joined["x"].type) == "ragged_tensor<uint8>"
    rows = to_batch(joined, "numpy", True)["x"]
    assert [row.shape for row in rows] == [(3, 3), (3, 3), (5, 4, 3)]
    assert all(map(np.shares_memory, rows, [small, small, large]))


def test_tensors_join_with_lists_and_with_blocks_that_lack_the_column():
    blocks = [
        to_block({"x": np.ones((1, 2), np.int8)}),
        pa.table({"x": [[5]]}),
        pa.table({"y": [0]}),
    ]
    assert values(concat(blocks)) == [((2,), [1, 1]), ((1,), [5]), None]


def as_ray_writes(column, name, parameters):
    metadata = {"ARROW:extension:name": name, "ARROW:extension:metadata": parameters}
    return pa.table([column], pa.schema([pa.field("x", column.type, metadata=metadata)]))


def test_rays_tensor_types_are_read_as_ours():
    lists = pa.array([[1, 2, 3, 4], None, [5, 6, 7, 8]], pa.large_list(pa.uint8()))
    fixed = through_parquet(as_ray_writes(lists, "ray.data.arrow_tensor_v2", "[2, 2]"))
    assert fixed.schema.types == [pa.fixed_shape_tensor(pa.uint8(), (2, 2))]
    assert values(fixed) == [((2, 2), [1, 2, 3, 4]), None, ((2, 2), [5, 6, 7, 8])]

    rows = [{"data": [1, 2], "shape": [2, 1]}, {"data": [3], "shape": [1, 1]}]
    storage = pa.array(rows, tensors.RaggedTensorType(pa.uint8()).storage_type)
    ragged = through_parquet(as_ray_writes(storage, "ray.data.arrow_variable_shaped_tensor", "2"))
    assert values(ragged) == [((2, 1), [1, 2]), ((1, 1), [3])]

    with pytest.raises(ValueError, match="'x' is a pickle"):
        foreign.adopt(as_ray_writes(lists, "ray.data.arrow_tensor", pickle.dumps((2, 2))))


def test_pickled_objects_in_a_file_come_back_as_bytes():
    (row,) = to_rows(through_parquet(to_block({"x": [1j]})))
    assert pickle.loads(row["x"]) == 1j
