"""Applies a user's function to batches: `map_batches` and `add_column`."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa

from sunglint.data._blocks import batches, batching, columns
from sunglint.data._blocks.block import Block
from sunglint.data._transforms.bad_rows import UserStep
from sunglint.data._transforms.user_function import BATCHES_AT_ONCE, Failed
from sunglint.data.context import DataContext

_AUTO_BYTES = 16 * 2**20


@dataclass(frozen=True)
class MapBatches(UserStep):
    batch_size: int | Literal["auto"] | None = None
    batch_format: batches.Format = "numpy"
    zero_copy: bool = True
    same_rows: bool = False
    """The user's promise that the function neither adds rows nor drops them."""

    @property
    def name(self) -> str:
        return f"MapBatches({self.fn.name})"

    @property
    def min_rows(self) -> int:
        return self.batch_size if isinstance(self.batch_size, int) else 0

    @property
    def keeps_rows(self) -> bool:
        return self.same_rows and self.bad_rows is None

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        return self._mapped(self._cut(blocks), context)

    def _cut(self, blocks: Iterable[Block]) -> Iterator[Block]:
        size = self.min_rows or None
        for run in batching.whole_batches(blocks, size, drop_last=False):
            if self.batch_size == "auto":
                size = max(1, _AUTO_BYTES * run.num_rows // max(run.nbytes, 1))
            yield from batching.slices(run, size)

    def _mapped(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        for block, given, result in self._calls(blocks, context):
            if type(result) is Failed:
                errors: dict[int, Exception] = {}
                rescued = list(self._rescue(block, 0, result.error, errors, context))
                self.set_aside(block, errors)
                yield from rescued
            else:
                yield from _blocks_of(result, block, given)

    def _calls(
        self, blocks: Iterable[Block], context: DataContext
    ) -> Iterator[tuple[Block, dict[str, Any], Any]]:
        """Each block, the NumPy arrays that were made of it, and the function's result."""
        waiting: deque[tuple[Block, dict[str, Any]]] = deque()

        def batch_of(block: Block) -> Any:
            arrow_dtypes = context.enable_arrow_backed_pandas_conversion
            batch = batches.to_batch(block, self.batch_format, arrow_dtypes, not self.zero_copy)
            waiting.append((block, dict(batch) if self.batch_format == "numpy" else {}))
            return batch

        catch = self.bad_rows is not None
        for result in self.fn.results(map(batch_of, blocks), BATCHES_AT_ONCE, catch=catch):
            yield (*waiting.popleft(), result)

    def _rescue(
        self,
        block: Block,
        start: int,
        error: Exception,
        errors: dict[int, Exception],
        context: DataContext,
    ) -> Iterator[Block]:
        """Halve a batch that failed until each bad row is alone, and yield the others' results."""
        if block.num_rows == 1:
            errors[start] = error
            return
        middle = block.num_rows // 2
        for half, given, result in self._calls([block[:middle], block[middle:]], context):
            if type(result) is Failed:
                yield from self._rescue(half, start, result.error, errors, context)
            else:
                yield from _blocks_of(result, half, given)
            start += middle


def _blocks_of(result: Any, block: Block, given: dict[str, Any]) -> Iterator[Block]:
    for output in result if isinstance(result, Iterator) else (result,):
        if isinstance(output, dict):
            output = output | {
                name: _passed_through(array, block[name])
                for name, array in given.items()
                if output.get(name) is array
            }
        yield batches.to_block(output, block.schema)


def _passed_through(array: Any, column: pa.ChunkedArray) -> Any:
    if not array.flags.writeable and array.shape[:1] == (len(column),):
        return column
    with contextlib.suppress(ValueError):  # Converting the batch raises it again, with a name.
        return columns.restored(array, column)
    return array


@dataclass(frozen=True)
class AddColumn(UserStep):
    column: str = ""
    batch_format: batches.Format = "pandas"

    @property
    def name(self) -> str:
        return f"AddColumn({self.column})"

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        arrow_dtypes = context.enable_arrow_backed_pandas_conversion
        for block in batching.whole_batches(blocks, None, drop_last=False):
            values = self.fn(batches.to_batch(block, self.batch_format, arrow_dtypes))
            if self.batch_format == "pandas":
                values = _as_assigned(values, block.num_rows)
            column = batches.to_column(self.column, values)
            if len(column) != block.num_rows:
                raise ValueError(
                    f"add_column's function gave {len(column)} values for {block.num_rows} rows."
                )
            if (position := block.schema.get_field_index(self.column)) >= 0:
                yield block.set_column(position, self.column, column)
            else:
                yield block.append_column(self.column, column)


def _as_assigned(values: Any, rows: int) -> Any:
    """As in `frame[name] = values`: a scalar is repeated, and a Series goes by its index."""
    pandas = sys.modules["pandas"]
    if isinstance(values, pandas.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if isinstance(values, pandas.Series):
        is_reordered = values.index.sort_values().equals(pandas.RangeIndex(rows))
        return values.sort_index() if is_reordered else values
    return [values] * rows if values is not None and pandas.api.types.is_scalar(values) else values
