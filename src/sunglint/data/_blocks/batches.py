"""Conversions between blocks and what users see: NumPy, pandas and Arrow batches, and rows."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sunglint.data._blocks import tensors
from sunglint.data._blocks.block import Block

Format = Literal["numpy", "pandas", "pyarrow"]

_FORMATS: dict[str | None, Format] = {
    "default": "numpy",
    "numpy": "numpy",
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    None: "pyarrow",
}
_LARGEST_EXACT_FLOAT = 2**53


def parse_format(batch_format: str | None) -> Format:
    if batch_format not in _FORMATS:
        raise ValueError(
            f'batch_format must be "numpy", "pandas" or "pyarrow", not {batch_format!r}.'
        )
    return _FORMATS[batch_format]


def to_batch(block: Block, batch_format: Format, arrow_dtypes: bool, writable: bool = False) -> Any:
    if batch_format == "pyarrow":
        return block
    if batch_format == "pandas":
        frame = to_pandas(block, arrow_dtypes, writable)
        return frame.copy() if writable else frame
    return {
        name: to_numpy(column, writable)
        for name, column in zip(block.column_names, block.columns, strict=True)
    }


def to_numpy(column: pa.ChunkedArray, writable: bool = False) -> NDArray[Any]:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    array: NDArray[Any]
    if tensors.is_tensor(column.type):
        whole = column.chunk(0) if column.num_chunks == 1 else _one_chunk(column)
        array = tensors.to_numpy(whole)
    elif _float_would_round(column) or _nests_null_integers(column):
        array = tensors.as_objects(column.to_pylist())
    else:
        array = column.to_numpy()
    if writable and array.dtype == object and pa.types.is_nested(_storage_type(column.type)):
        return tensors.as_objects([r.copy() if isinstance(r, np.ndarray) else r for r in array])
    return array.copy() if writable and not array.flags.writeable else array


def _storage_type(data_type: pa.DataType) -> pa.DataType:
    return getattr(data_type, "storage_type", data_type)


def _one_chunk(column: pa.ChunkedArray) -> pa.Array:
    return pa.concat_arrays(column.chunks) if column.num_chunks else pa.nulls(0, column.type)


def _float_would_round(column: pa.ChunkedArray) -> bool:
    """Integers with a null reach NumPy as float64, which cannot hold the large ones."""
    if not (pa.types.is_integer(column.type) and 0 < column.null_count < len(column)):
        return False
    bounds = pc.min_max(column).as_py()
    return bool(max(bounds["max"], -bounds["min"]) > _LARGEST_EXACT_FLOAT)


def _nests_null_integers(column: pa.ChunkedArray) -> bool:
    """Inside lists and structs, those are kept as Python values whatever their size."""
    kind = column.type
    if pa.types.is_struct(kind):
        children = column.flatten()
    elif pa.types.is_nested(kind) and hasattr(kind, "value_type") and not pa.types.is_map(kind):
        children = [pc.list_flatten(column)]
    else:
        return False
    return any(
        (pa.types.is_integer(child.type) and child.null_count) or _nests_null_integers(child)
        for child in children
    )


def to_pandas(block: Block, arrow_dtypes: bool, writable: bool = False) -> Any:
    try:
        import pandas as pd
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "This needs pandas. Install it with: pip install pandas", name="pandas"
        ) from None

    columns = {}
    for name, column in zip(block.column_names, block.columns, strict=True):
        if tensors.is_tensor(column.type):
            columns[name] = pd.Series(tensors.as_objects(to_numpy(column, writable)), dtype=object)
        elif arrow_dtypes and not pa.types.is_dictionary(column.type):
            columns[name] = pd.Series(pd.arrays.ArrowExtensionArray(column))
        else:
            columns[name] = column.to_pandas(integer_object_nulls=_float_would_round(column))
    return pd.DataFrame(columns, copy=False)


def to_rows(block: Block) -> list[dict[str, Any]]:
    names = block.column_names
    columns = [
        to_numpy(column) if tensors.is_tensor(column.type) else column.to_pylist()
        for column in block.columns
    ]
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def from_rows(rows: Sequence[Mapping[str, Any]]) -> Block:
    names = dict.fromkeys(name for row in rows for name in row)
    return to_block({name: [row.get(name) for row in rows] for name in names})


def to_block(batch: Any, known_types: Mapping[str, pa.DataType] | None = None) -> Block:
    """Convert what a user's function returned.

    `known_types` gives the Arrow types of columns that were passed through, since NumPy has no
    way to carry a time zone or a decimal's precision.
    """
    if isinstance(batch, pa.RecordBatch):
        batch = pa.Table.from_batches([batch])
    pandas = sys.modules.get("pandas")
    is_frame = pandas is not None and isinstance(batch, pandas.DataFrame)
    if not (is_frame or isinstance(batch, pa.Table | Mapping)):
        raise ValueError(
            "A batch must be a dict of arrays, a pandas DataFrame or an Arrow table, not "
            f"{type(batch).__name__}. To return one column, name it: {{'result': values}}."
        )
    is_table = isinstance(batch, pa.Table)
    names = batch.column_names if is_table else [str(name) for name in batch]
    if len(set(names)) < len(names):
        raise ValueError(f"A batch's columns must have different names, not {names}.")
    if is_table:
        return batch

    columns = {}
    for name, (_, values) in zip(names, batch.items(), strict=True):
        try:
            columns[name] = _to_column(values, (known_types or {}).get(name))
        except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError) as error:
            raise ValueError(f"The column {name!r} cannot be stored: {error}.") from None
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"A batch's columns must have the same length, not {lengths}.")
    return pa.table(columns)


def _to_column(values: Any, known_type: pa.DataType | None) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    pandas = sys.modules.get("pandas")
    from_pandas = pandas is not None and isinstance(
        values, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray
    )
    if from_pandas and values.dtype != object:
        return pa.array(values, from_pandas=True)
    if isinstance(values, list | tuple | range):
        values = tensors.as_objects(values)
    elif not isinstance(values, np.ndarray) and hasattr(values, "__array__"):
        values = _plain_array(values)
    if not isinstance(values, np.ndarray) or values.ndim == 0:
        raise ValueError(f"it must be an array or a list, not a single {type(values).__name__}")
    if values.ndim > 1:
        return tensors.from_numpy(values)
    if known_type is not None and _loses_type(known_type):
        return pa.array(values, known_type)
    if values.dtype == object:
        return _from_objects(values, from_pandas)
    return pa.array(values.astype(values.dtype.newbyteorder("="), copy=False))


def _plain_array(values: Any) -> NDArray[Any]:
    # A torch tensor refuses to convert while it has a gradient or lives on a GPU.
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)


def _loses_type(data_type: pa.DataType) -> bool:
    types = pa.types
    return bool(
        types.is_temporal(data_type) or types.is_decimal(data_type) or types.is_nested(data_type)
    )


def _from_objects(values: NDArray[Any], from_pandas: bool) -> Any:
    first = next((value for value in values if value is not None), None)
    if getattr(first, "ndim", 0) and hasattr(first, "__array__"):
        rows = [None if row is None else _plain_array(row) for row in values]
        shapes = {None if row is None else row.shape for row in rows}
        if len(shapes) == 1 and shapes != {(0,)}:
            return tensors.from_numpy(np.array(rows))
        if any(shape is not None and len(shape) > 1 for shape in shapes):
            some = " and ".join(sorted(map(str, shapes))[:2])
            raise ValueError(f"its arrays must have one shape, not {some}. Pad or resize them")
        return pa.array(rows)
    try:
        return pa.array(values, from_pandas=from_pandas)
    except OverflowError:
        return pa.array(values, pa.uint64(), from_pandas=from_pandas)
