"""Columns whose rows are arrays of one shape, held as Arrow's `fixed_shape_tensor`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def is_tensor(data_type: pa.DataType) -> bool:
    return isinstance(data_type, pa.FixedShapeTensorType)


def from_numpy(array: NDArray[Any]) -> pa.Array:
    """The first axis is the rows. Arrow's own conversion refuses bools and strided arrays."""
    shape = array.shape[1:]
    if 0 in shape:
        raise ValueError(f"its rows have the shape {shape}, which holds nothing")
    values = pa.array(np.ascontiguousarray(array).reshape(-1))
    storage = pa.FixedSizeListArray.from_arrays(values, math.prod(shape))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(values.type, shape), storage)


def to_numpy(column: pa.Array) -> NDArray[Any]:
    """One array of all rows; or, if some are null, an object array of arrays and None."""
    values = column.storage.flatten().to_numpy(zero_copy_only=False)
    dense: NDArray[Any] = values.reshape(len(column) - column.null_count, *column.type.shape)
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
