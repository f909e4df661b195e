"""Blocks as a custom aggregate, source or sink meets them. A block is an Arrow table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sunglint.core.spelling import suggestion
from sunglint.data._blocks import batches, batching
from sunglint.data._blocks.block import Block, compact
from sunglint.data._blocks.schema import Schema
from sunglint.data.context import DataContext

__all__ = [
    "AggType",
    "Block",
    "BlockAccessor",
    "BlockMetadata",
    "DataBatch",
    "KeyType",
    "Schema",
    "T",
    "U",
]

T = TypeVar("T")
U = TypeVar("U")
KeyType = TypeVar("KeyType")
AggType = TypeVar("AggType")

DataBatch: TypeAlias = Any
"""A dict of arrays, a pandas DataFrame or an Arrow table."""

_ROWS_AT_ONCE = 1024


@dataclass
class BlockMetadata:
    """What a source knows of a block before reading it. None is unknown."""

    num_rows: int | None = None
    size_bytes: int | None = None
    exec_stats: Any = None
    input_files: Sequence[str] | None = None
    task_exec_stats: Any = None


class BlockAccessor:
    """Reads one block in whichever form suits the caller."""

    def __init__(self, block: Block) -> None:
        self._block = block

    @classmethod
    def for_block(cls, block: DataBatch) -> BlockAccessor:
        """Wrap an Arrow table, a pandas DataFrame or a dict of arrays."""
        return cls(batches.to_block(block))

    @staticmethod
    def batch_to_block(batch: DataBatch) -> Block:
        """Convert a batch of any format to an Arrow table."""
        return batches.to_block(batch)

    def num_rows(self) -> int:
        """The block's length."""
        return int(self._block.num_rows)

    def size_bytes(self) -> int:
        """The size of the block's values in memory, as Arrow counts it."""
        return int(self._block.nbytes)

    def schema(self) -> pa.Schema:
        """Arrow's own schema, and not the `Schema` that a dataset gives."""
        return self._block.schema

    def column_names(self) -> list[str]:
        """In the block's order."""
        return list(self._block.column_names)

    def get_metadata(self, input_files: Sequence[str] | None = None) -> BlockMetadata:
        """The block's rows and bytes, with the files that the caller says it came from."""
        return BlockMetadata(self.num_rows(), self.size_bytes(), None, input_files)

    def slice(self, start: int, end: int, copy: bool = False) -> Block:
        """The rows from `start` up to `end`. Without `copy`, they share the block's memory."""
        part = self._block[start:end]
        return compact(part) if copy else part

    def take(self, indices: Sequence[int]) -> Block:
        """The rows at these positions, in the order given."""
        return self._block.take(np.asarray(indices, np.int64))

    def select(self, columns: Sequence[str]) -> Block:
        """Only these columns, in the order given. An unknown name is a ValueError."""
        return pa.table({name: self._column(name) for name in columns})

    def iter_rows(self, public_row_format: bool = True) -> Iterator[Mapping[str, Any]]:
        """Each row as a dict, whatever `public_row_format` says."""
        for part in batching.slices(self._block, _ROWS_AT_ONCE):
            yield from batches.to_rows(part)

    def to_arrow(self) -> pa.Table:
        """The block itself, with no copy."""
        return self._block

    def to_block(self) -> Block:
        """The same as `to_arrow()`."""
        return self._block

    def to_pandas(self) -> Any:
        """A DataFrame, with Arrow dtypes unless the current DataContext turns them off."""
        return self.to_batch_format("pandas")

    def to_numpy(self, columns: str | Sequence[str] | None = None) -> Any:
        """One array for one name; otherwise a dict of arrays."""
        if isinstance(columns, str):
            return batches.to_numpy(self._column(columns))
        names = self._block.column_names if columns is None else columns
        return {name: self.to_numpy(name) for name in names}

    def to_batch_format(self, batch_format: str | None) -> DataBatch:
        """The block as `map_batches` would hand it to a function with this `batch_format`."""
        arrow_dtypes = DataContext.get_current().enable_arrow_backed_pandas_conversion
        return batches.to_batch(self._block, batches.parse_format(batch_format), arrow_dtypes)

    def count(self, on: str, ignore_nulls: bool = False) -> int:
        """How many values the column `on` has. Nulls count unless `ignore_nulls`."""
        column = self._column(on)
        return int(len(column) - (column.null_count if ignore_nulls else 0))

    def sum(self, on: str, ignore_nulls: bool = True) -> Any:
        """The column's total. None if it has no values, or a null that is not ignored."""
        return pc.sum(self._column(on), skip_nulls=ignore_nulls).as_py()

    def min(self, on: str, ignore_nulls: bool = True) -> Any:
        """The column's least value. None if it has no values, or a null that is not ignored."""
        return pc.min(self._column(on), skip_nulls=ignore_nulls).as_py()

    def max(self, on: str, ignore_nulls: bool = True) -> Any:
        """The column's highest value. None if it has no values, or a null that is not ignored."""
        return pc.max(self._column(on), skip_nulls=ignore_nulls).as_py()

    def mean(self, on: str, ignore_nulls: bool = True) -> Any:
        """The column's average. None if it has no values, or a null that is not ignored."""
        return pc.mean(self._column(on), skip_nulls=ignore_nulls).as_py()

    def _column(self, name: str) -> pa.ChunkedArray:
        names = self._block.column_names
        if name not in names:
            raise ValueError(f"There is no column {name!r}. {suggestion(name, names)}")
        return self._block[name]
