"""The functions that create a dataset from what a program already holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from sunglint.data._arguments import optional_number, whole_number
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import BlockInfo, Piece, compact
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import TaskPoolStrategy
from sunglint.data._plan.nodes import Read, Stored
from sunglint.data._sources.memory import RangeSource, block_count, spans
from sunglint.data.context import DataContext
from sunglint.data.dataset import Dataset, MaterializedDataset


def range(
    n: int,
    *,
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
) -> Dataset:
    """The integers from 0 up to `n`, in the column "id"."""
    source = RangeSource(whole_number(n, "n", least=0))
    compute = TaskPoolStrategy(optional_number(concurrency, "concurrency"))
    plan = Read(source, compute, num_blocks=_num_blocks(parallelism, override_num_blocks))
    return Dataset(plan, DataContext.get_current().copy())


def from_items(
    items: Sequence[Any], *, parallelism: int = -1, override_num_blocks: int | None = None
) -> MaterializedDataset:
    """One row for each item. A dict gives its columns; anything else is in the column "item"."""
    if isinstance(items, str | bytes | Mapping):
        raise TypeError(f"from_items takes a list of rows, not a {type(items).__name__}.")
    count = _num_blocks(parallelism, override_num_blocks)
    block = batches.from_rows([i if isinstance(i, Mapping) else {"item": i} for i in items])
    context = DataContext.get_current().copy()
    submitter = Submitter(context)
    pieces = []
    for start, stop in spans(block.num_rows, count or block_count(block.nbytes, submitter)):
        part = compact(block.slice(start, stop - start))
        pieces.append(Piece(submitter.put(part), 0, *BlockInfo.of(part)))
    return MaterializedDataset(Stored(pieces), context)


def _num_blocks(parallelism: int, override_num_blocks: int | None) -> int | None:
    """`parallelism` is the older name, and -1 leaves the choice to us."""
    if override_num_blocks not in (None, -1):
        return whole_number(override_num_blocks, "override_num_blocks")
    return None if parallelism == -1 else whole_number(parallelism, "parallelism")
