"""Conversions between one Arrow column and NumPy arrays or Python values."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sunglint.data._blocks import python_objects, tensors

Column = Any
"""An Arrow array, chunked or not."""

_LARGEST_EXACT_FLOAT = 2**53
_REFUSED = (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError)


def to_numpy(column: pa.ChunkedArray, writable: bool = False) -> NDArray[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    kind = column.type
    array: NDArray[Any]
    if tensors.is_tensor(kind):
        array = _tensor_rows(column)
    elif python_objects.is_object(kind):
        return tensors.as_objects(python_objects.to_values(column))
    elif float_would_round(column) or nests_null_integers(column):
        array = tensors.as_objects(column.to_pylist())
    else:
        array = column.to_numpy()
    if writable and array.dtype == object and (tensors.is_tensor(kind) or tensors.is_list(kind)):
        return tensors.as_objects([r.copy() if isinstance(r, np.ndarray) else r for r in array])
    return array.copy() if writable and not array.flags.writeable else array


def _tensor_rows(column: pa.ChunkedArray) -> NDArray[Any]:
    chunks = column.chunks or [pa.nulls(0, column.type)]
    if len(chunks) == 1:
        return tensors.to_numpy(chunks[0])
    if tensors.is_ragged(column.type):
        return np.concatenate([tensors.to_numpy(chunk) for chunk in chunks])
    return tensors.to_numpy(pa.concat_arrays(chunks))


def float_would_round(column: pa.ChunkedArray) -> bool:
    """Integers with a null reach NumPy as float64, which cannot hold the large ones."""
    if not (pa.types.is_integer(column.type) and 0 < column.null_count < len(column)):
        return False
    bounds = pc.min_max(column).as_py()
    return bool(max(bounds["max"], -bounds["min"]) > _LARGEST_EXACT_FLOAT)


def nests_null_integers(column: pa.ChunkedArray) -> bool:
    """Inside lists and structs, those are kept as Python values whatever their size."""
    if pa.types.is_struct(column.type):
        children = column.flatten()
    elif tensors.is_list(column.type):
        children = [pc.list_flatten(column)]
    else:
        return False
    return any(
        (pa.types.is_integer(child.type) and child.null_count) or nests_null_integers(child)
        for child in children
    )


def to_values(column: pa.ChunkedArray, writable: bool = False) -> list[Any]:
    """Each row as a Python value, or as an array if it is a tensor."""
    kind = column.type
    if tensors.is_tensor(kind) or python_objects.is_object(kind):
        return list(to_numpy(column, writable))
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    values: list[Any] = (
        column.to_numpy().tolist() if is_number and not column.null_count else column.to_pylist()
    )
    return values


def from_user(values: Any, like: pa.DataType | None = None) -> Column:
    """Convert whatever a user gave as a column. What Arrow cannot hold is pickled.

    `like` is the type of the input column of the same name, which settles what the values leave
    open.
    """
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(
        values, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    ):
        if values.dtype != object:
            with contextlib.suppress(*_REFUSED):
                return pa.array(values, from_pandas=True)
        return _from_values(values.tolist(), like, from_pandas=True)
    if isinstance(values, list | tuple | range):
        # Arrays in a list are the user's own; in an array they may be how NumPy shows lists.
        return _from_values(values, None if tensors.is_list(like) else like)
    if not getattr(values, "ndim", 0) or not hasattr(values, "__array__"):
        raise ValueError(f"it must be an array or a list, not a single {type(values).__name__}")
    array = _plain_array(values)
    if array.dtype == object and array.ndim == 1:
        return _from_values(array.tolist(), like)
    try:
        if array.ndim > 1:
            return tensors.from_numpy(array)
        return pa.array(array.astype(array.dtype.newbyteorder("="), copy=False))
    except _REFUSED:
        return _pickled(list(array))


def restored(array: NDArray[Any], original: pa.ChunkedArray) -> Column:
    """Convert an array that `to_numpy` made of `original`, and that may have been changed since.

    NumPy cannot carry a null among numbers, a time zone or a decimal's precision.
    """
    kind = original.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    if array.shape[:1] != (len(original),) or tensors.is_tensor(kind):
        return from_user(array, kind)
    if python_objects.is_object(kind):
        return _pickled(array.tolist())
    if is_number and original.null_count and array.dtype.kind == "f":
        nulls = original.is_null().to_numpy(zero_copy_only=False) & np.isnan(array)
        column = pa.array(array, mask=nulls)
        with contextlib.suppress(*_REFUSED):
            return column.cast(kind)
        return column
    if fields := _field_paths(kind):
        # Told the type, Arrow would drop a field that was added.
        inferred = from_user(array, kind)
        if not _field_paths(inferred.type) <= fields:
            return inferred
    with contextlib.suppress(*_REFUSED):
        return pa.array(array, kind)
    return from_user(array, kind)


def _field_paths(kind: pa.DataType) -> set[tuple[str, ...]]:
    if tensors.is_list(kind):
        return _field_paths(kind.value_type)
    if not pa.types.is_struct(kind):
        return set()
    return {(field.name, *rest) for field in kind for rest in {(), *_field_paths(field.type)}}


def _plain_array(values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):
        # A torch tensor refuses to convert while it has a gradient or lives on a GPU.
        values = values.detach().cpu()
    array: NDArray[Any] = np.asanyarray(values)
    return array


def _from_values(
    values: Sequence[Any], like: pa.DataType | None, from_pandas: bool = False
) -> Column:
    first = next((value for value in values if value is not None), None)
    if first is None:
        return pa.nulls(len(values))  # The only type that joins with whatever other rows hold.
    try:
        if hasattr(first, "__array__") and not isinstance(first, np.generic):
            return _from_arrays(values, like, from_pandas)
        return _inferred(values, like, from_pandas)
    except _REFUSED:
        return _pickled(values)


def _inferred(values: Sequence[Any], like: pa.DataType | None, from_pandas: bool) -> Column:
    try:
        column = pa.array(values, from_pandas=from_pandas)
    except OverflowError:
        if not all(isinstance(value, int | np.integer | None) for value in values):
            raise
        return pa.array(values, pa.uint64())
    if like is None or like == column.type:
        return column
    with contextlib.suppress(*_REFUSED):
        if pa.types.is_uint64(like) and pa.types.is_integer(column.type):
            return column.cast(like)
        if pa.types.is_timestamp(column.type) and getattr(like, "unit", None) == "ns":
            return pa.array(values, pa.timestamp("ns", column.type.tz), from_pandas=from_pandas)
    return column


def _from_arrays(values: Sequence[Any], like: pa.DataType | None, from_pandas: bool) -> Column:
    if any(hasattr(value, "columns") for value in values):
        raise TypeError("A table is not a tensor.")
    rows = [
        None if row is None or (from_pandas and _is_nan(row)) else _plain_array(row)
        for row in values
    ]
    ranks = {row.ndim for row in rows if row is not None}
    if ranks == {0}:
        return pa.array([None if row is None else row[()] for row in rows])
    holds_objects = any(row is not None and row.dtype == object for row in rows)
    if ranks == {1} and (holds_objects or (like is not None and tensors.is_list(like))):
        return pa.array(rows)
    if len({row.dtype.kind in "biuf" for row in rows if row is not None and row.size}) > 1:
        raise TypeError("NumPy would turn the numbers into text.")
    return tensors.from_arrays(rows)


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value


def _pickled(values: Sequence[Any]) -> Column:
    try:
        return python_objects.from_values(values)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise ValueError(
            f"Arrow has no type for its values, and pickling failed: {error}"
        ) from None
