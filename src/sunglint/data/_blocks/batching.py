"""Cuts a stream of blocks into batches of one size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from sunglint.data._blocks import batches, tensors
from sunglint.data._blocks.block import Block, concat


def whole_batches(blocks: Iterable[Block], size: int | None, drop_last: bool) -> Iterator[Block]:
    """Regroup rows so that each block but the last holds a whole number of batches."""
    held: list[Block] = []
    missing = 0
    for block in blocks:
        if not block.num_rows:
            continue
        if size is None:
            yield block
            continue
        if held:
            held.append(block.slice(0, missing))
            block = block.slice(held[-1].num_rows)
            missing -= held[-1].num_rows
            if missing:
                continue
            yield concat(held)
            held = []
        spare = block.num_rows % size
        if block.num_rows > spare:
            yield block.slice(0, block.num_rows - spare)
        if spare:
            held, missing = [block.slice(block.num_rows - spare)], size - spare
    if held and not drop_last:
        yield concat(held)


def slices(block: Block, size: int | None) -> Iterator[Block]:
    step = size or block.num_rows
    return (block.slice(start, step) for start in range(0, block.num_rows, step))


def numpy_batches(block: Block, size: int | None) -> Iterator[dict[str, Any]]:
    """As `to_batch` on each slice, but many times faster: NumPy slices cost less than Arrow's."""
    step = size or block.num_rows
    cutters = list(zip(block.column_names, map(_cutter, block.columns), strict=True))
    for start in range(0, block.num_rows, step):
        rows = slice(start, start + step)
        yield {name: cut(rows) for name, cut in cutters}


def _cutter(column: pa.ChunkedArray) -> Callable[[slice], Any]:
    kind = column.type
    if not column.null_count and (pa.types.is_primitive(kind) or tensors.is_fixed(kind)):
        return batches.to_numpy(column).__getitem__
    # Whether a batch has a null decides its dtype, so each is converted by itself.
    return lambda rows: batches.to_numpy(column[rows])
