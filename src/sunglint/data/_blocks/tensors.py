"""Columns whose rows are arrays.

Rows of one shape are held as Arrow's `fixed_shape_tensor`, and any others as a ragged tensor. A
column may be fixed in one block and ragged in the next; joining those blocks makes it ragged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray


class RaggedTensorType(pa.ExtensionType):  # type: ignore[misc]
    """Arrow's own variable-shape tensor cannot mix grey and colour images, which differ in rank."""

    def __init__(self, value_type: pa.DataType) -> None:
        storage = pa.struct({"data": pa.large_list(value_type), "shape": pa.list_(pa.int64())})
        super().__init__(storage, "sunglint.ragged_tensor")

    @property
    def value_type(self) -> pa.DataType:
        return self.storage_type.field("data").type.value_type

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, _: bytes) -> RaggedTensorType:
        return cls(storage.field("data").type.value_type)

    def __hash__(self) -> int:
        return hash(self.storage_type)

    def __str__(self) -> str:
        return f"ragged_tensor<{self.value_type}>"


pa.register_extension_type(RaggedTensorType(pa.uint8()))


def is_fixed(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.FixedShapeTensorType)


def is_ragged(data_type: pa.DataType) -> bool:
    return isinstance(data_type, RaggedTensorType)


def is_tensor(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.FixedShapeTensorType | RaggedTensorType)


def is_list(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and (
        not pa.types.is_map(data_type)
    )


def from_numpy(array: NDArray[Any]) -> pa.Array:
    """The first axis is the rows. Arrow's own conversion refuses bools and strided arrays."""
    shape = array.shape[1:]
    values = _flat_values(array.reshape(-1))
    if 0 in shape:
        return ragged(values, np.zeros(len(array), np.int64), _repeated(shape, len(array)))
    storage = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)


def from_arrays(rows: Sequence[NDArray[Any] | None]) -> pa.Array:
    """A column of these rows, of which at least one is not None."""
    present = [row for row in rows if row is not None]
    if len(present) == len(rows) and len({row.shape for row in present}) == 1:
        return from_numpy(np.stack(present))
    # An empty array is float64 unless its maker took care, and must not widen the others.
    filled = [row.reshape(-1) for row in present if row.size] or [present[0].reshape(-1)]
    sizes = np.array([0 if row is None else row.size for row in rows], np.int64)
    shapes = pa.array([() if row is None else row.shape for row in rows], pa.list_(pa.int64()))
    nulls = pa.array([row is None for row in rows])
    return ragged(_flat_values(np.concatenate(filled)), sizes, shapes, nulls)


def ragged(
    values: pa.Array, sizes: NDArray[Any], shapes: pa.Array, nulls: pa.Array | None = None
) -> pa.Array:
    """Each row takes the next `sizes[row]` of the values, which are not copied."""
    kind = RaggedTensorType(values.type)
    data = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(sizes)]), values)
    mask = nulls if nulls is not None and nulls.true_count else None
    storage = pa.StructArray.from_arrays([data, shapes], fields=list(kind.storage_type), mask=mask)
    return pa.ExtensionArray.from_storage(kind, storage)


def _flat_values(flat: NDArray[Any]) -> pa.Array:
    values = pa.array(np.ascontiguousarray(flat, flat.dtype.newbyteorder("=")))
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _repeated(shape: Sequence[int], rows: int) -> pa.Array:
    return pa.repeat(pa.scalar(list(shape), pa.list_(pa.int64())), rows)


def to_numpy(column: pa.Array) -> NDArray[Any]:
    """One array of all rows; or, if they are ragged or some are null, an array of arrays."""
    if is_ragged(column.type):
        values, sizes, shapes = _parts(column)
        flat = values.to_numpy(zero_copy_only=False)
        spans = zip(np.cumsum(sizes).tolist(), sizes.tolist(), shapes.to_pylist(), strict=True)
        return as_objects(
            [
                None if shape is None else flat[stop - size : stop].reshape(shape)
                for stop, size, shape in spans
            ]
        )
    flat = column.storage.flatten().to_numpy(zero_copy_only=False)
    dense: NDArray[Any] = flat.reshape(len(column) - column.null_count, *column.type.shape)
    if order := column.type.permutation:
        dense = dense.transpose(0, *(axis + 1 for axis in order))
    if not column.null_count:
        return dense
    rows = np.full(len(column), None, dtype=object)
    rows[column.is_valid().to_numpy(zero_copy_only=False)] = as_objects(dense)
    return rows


def as_objects(array: NDArray[Any] | Sequence[Any]) -> NDArray[Any]:
    """A one-dimensional array whose items are the rows of `array`."""
    return np.fromiter(array, dtype=object, count=len(array))


def common_type(first: pa.DataType, second: pa.DataType, value_type: pa.DataType) -> pa.DataType:
    """The type for the rows of both, where one is a tensor and the other a tensor or a list."""
    if is_fixed(first) and is_fixed(second) and _shape(first) == _shape(second):
        return pa.fixed_shape_tensor(value_type, _shape(first))
    return RaggedTensorType(value_type)


def cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Convert tensors or lists to their `common_type`, without copying values of the same type."""
    if is_fixed(column.type) and column.type.permutation and column.null_count < len(column):
        column = from_arrays(list(to_numpy(column)))
    if is_fixed(kind) and is_fixed(column.type):
        return pa.ExtensionArray.from_storage(kind, column.storage.cast(kind.storage_type))
    values, sizes, shapes = _parts(column)
    values = values.cast(kind.value_type)
    if is_fixed(kind):
        return from_sized(values, column.is_null(), kind)
    return ragged(values, sizes, shapes, column.is_null())


def from_sized(values: pa.Array, nulls: pa.Array, kind: pa.DataType) -> pa.Array:
    """Fixed tensors from the values of the rows that are not null."""
    storage = pa.FixedSizeListArray.from_arrays(values, type=kind.storage_type)
    if nulls.true_count:
        missing = nulls.to_numpy(zero_copy_only=False)
        storage = storage.take(pa.array(np.cumsum(~missing) - 1, mask=missing))
    return pa.ExtensionArray.from_storage(kind, storage)


def _shape(fixed: pa.DataType) -> list[int]:
    return [fixed.shape[axis] for axis in fixed.permutation or range(len(fixed.shape))]


def _parts(column: pa.Array) -> tuple[pa.Array, NDArray[Any], pa.Array]:
    """All values of tensors or lists, how many each row has, and the rows' shapes."""
    if is_ragged(column.type):
        lists, shapes = column.storage.flatten()
    else:
        lists = column.storage if is_fixed(column.type) else column
    sizes = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    if is_fixed(column.type):
        shapes = _repeated(_shape(column.type), len(column))
    elif not is_ragged(column.type):
        shapes = pa.ListArray.from_arrays(np.arange(len(column) + 1, dtype=np.int32), sizes)
    return lists.flatten(), sizes, shapes
