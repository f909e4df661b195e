"""Applies a user's function to batches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from sunglint.data._blocks import batches, batching
from sunglint.data._blocks.block import Block
from sunglint.data._plan.step import Step
from sunglint.data.context import DataContext


@dataclass(frozen=True)
class MapBatches(Step):
    fn: Callable[..., Any]
    batch_size: int | None
    batch_format: batches.Format
    zero_copy: bool
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    constructor: tuple[tuple[Any, ...], Mapping[str, Any]] | None
    """The arguments for `fn`, if it is a class."""

    @property
    def name(self) -> str:
        fn = getattr(self.fn, "func", self.fn)
        return f"MapBatches({getattr(fn, '__name__', type(fn).__name__)})"

    @property
    def min_rows(self) -> int:
        return self.batch_size or 0

    def started(self) -> MapBatches:
        if self.constructor is None:
            return self
        args, kwargs = self.constructor
        return replace(self, fn=self.fn(*args, **kwargs), constructor=None)

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        arrow_dtypes = context.enable_arrow_backed_pandas_conversion
        for run in batching.whole_batches(blocks, self.batch_size, drop_last=False):
            for block in batching.slices(run, self.batch_size):
                batch = batches.to_batch(
                    block, self.batch_format, arrow_dtypes, writable=not self.zero_copy
                )
                given = dict(batch) if self.batch_format == "numpy" else {}
                result = self.fn(batch, *self.args, **self.kwargs)
                for output in result if isinstance(result, Iterator) else (result,):
                    yield batches.to_block(output, _passed_through(block, given, output))


def _passed_through(block: Block, given: dict[str, Any], output: Any) -> dict[str, pa.DataType]:
    if not isinstance(output, dict):
        return {}
    schema = block.schema
    return {
        name: schema.field(name).type for name, array in given.items() if output.get(name) is array
    }
