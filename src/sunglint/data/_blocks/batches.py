"""Conversions between blocks and what users see: NumPy, pandas and Arrow batches, and rows."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa

from sunglint.data._blocks import columns, python_objects, tensors
from sunglint.data._blocks.block import Block
from sunglint.data._blocks.columns import to_numpy as to_numpy

logger = logging.getLogger("sunglint.data")

Format = Literal["numpy", "pandas", "pyarrow"]

_FORMATS: dict[str | None, Format] = {
    "default": "numpy",
    "numpy": "numpy",
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    None: "pyarrow",
}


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


def to_pandas(block: Block, arrow_dtypes: bool, writable: bool = False) -> Any:
    try:
        import pandas as pd
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "This needs pandas. Install it with: pip install pandas", name="pandas"
        ) from None

    series = {}
    for name, column in zip(block.column_names, block.columns, strict=True):
        kind = column.type
        is_special = tensors.is_tensor(kind) or python_objects.is_object(kind)
        if arrow_dtypes and not is_special and not pa.types.is_dictionary(kind):
            series[name] = pd.Series(pd.arrays.ArrowExtensionArray(column))
        elif is_special or columns.float_would_round(column) or columns.nests_null_integers(column):
            series[name] = pd.Series(tensors.as_objects(to_numpy(column, writable)), dtype=object)
        else:
            series[name] = column.to_pandas()
    return pd.DataFrame(series, copy=False)


def to_rows(block: Block, writable: bool = False) -> list[dict[str, Any]]:
    return rows_of(to_lists(block, writable), block.num_rows)


def to_lists(block: Block, writable: bool = False) -> dict[str, list[Any]]:
    return {
        name: columns.to_values(column, writable)
        for name, column in zip(block.column_names, block.columns, strict=True)
    }


def rows_of(lists: Mapping[str, Sequence[Any]], count: int) -> list[dict[str, Any]]:
    # Filling by column takes under half the time of a dict(zip(...)) for each row.
    rows: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, values in lists.items():
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return rows


def lists_of(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The rows' values by column, with None where a row lacks one."""
    if set(map(type, rows)) == {dict} and len(set(map(len, rows))) == 1:
        with contextlib.suppress(KeyError):
            return {name: [row[name] for row in rows] for name in rows[0]}
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def from_rows(rows: Sequence[Mapping[str, Any]], like: pa.Schema | None = None) -> Block:
    lists = lists_of(rows)
    if rows and not lists:
        raise ValueError("A row must have at least one column, and these are empty dicts.")
    return to_block(lists, like)


def to_block(batch: Any, like: pa.Schema | None = None) -> Block:
    """Convert a user's batch. `like` is the schema of the batch that it was made from."""
    if isinstance(batch, pa.RecordBatch):
        batch = pa.Table.from_batches([batch])
    pandas = sys.modules.get("pandas")
    is_frame = pandas is not None and isinstance(batch, pandas.DataFrame)
    if not (is_frame or isinstance(batch, pa.Table | Mapping)):
        advice = (
            "Is a return missing?"
            if batch is None
            else "To return one column, name it: {'result': values}."
        )
        raise ValueError(
            "A batch must be a dict of arrays, a pandas DataFrame or an Arrow table, not "
            f"{type(batch).__name__}. {advice}"
        )
    is_table = isinstance(batch, pa.Table)
    names = batch.column_names if is_table else [str(name) for name in batch]
    if len(set(names)) < len(names):
        raise ValueError(f"A batch's columns must have different names, not {names}.")
    if is_table:
        return batch

    types = {} if like is None else dict(zip(like.names, like.types, strict=True))
    made = {
        name: to_column(name, values, types.get(name))
        for name, (_, values) in zip(names, batch.items(), strict=True)
    }
    lengths = {name: len(column) for name, column in made.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"A batch's columns must have the same length, not {lengths}.")
    return pa.table(made)


def to_column(name: str, values: Any, like: pa.DataType | None = None) -> columns.Column:
    try:
        column = columns.from_user(values, like)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The column {name!r} cannot be stored: {error}.") from None
    is_pickled = python_objects.is_object(column.type) and column is not values
    if is_pickled and not python_objects.is_object(like):
        _warn_of_pickling(name)
    return column


@functools.cache
def _warn_of_pickling(name: str) -> None:
    logger.warning(
        "The column %r mixes types, or holds one that Arrow lacks, so its values are pickled. That "
        "is slow, and they cannot be sorted, compared or read back from a file.",
        name,
    )
