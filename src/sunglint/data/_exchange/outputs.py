"""The second halves that several exchanges share: tasks that give rows as they are stored."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import pyarrow as pa

from sunglint.data._blocks.block import Block, Piece, concat, count_rows
from sunglint.data._exchange.scatter import Layout, count_bytes
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.nodes import Partition
from sunglint.data._plan.step import Reader


def task_count(pieces: Sequence[Piece], submitter: Submitter) -> int:
    """Enough for each task to fit in memory, and to keep what follows as parallel as it was."""
    filled = sum(1 for piece in pieces if piece.rows)
    least = min(filled, 2 * submitter.grain.parallelism)
    return max(least, Layout.of(submitter).count(count_bytes(pieces)))


def reading(read: Reader, pieces: Sequence[Piece], whole: bool = False) -> Partition:
    """A task that gives as many rows as it is given."""
    return Partition(read, count_rows(pieces), inputs=pieces, whole=whole)


def unchanged(pieces: Sequence[Piece]) -> Partition:
    return reading(_as_given, pieces)


def one_block(pieces: Sequence[Piece], schema: pa.Schema, submitter: Submitter) -> Partition:
    """One block, unless it would be larger than the user allows."""
    if not count_rows(pieces):
        return no_rows(schema)
    if not fits_a_block(pieces, submitter):
        return unchanged(pieces)
    return reading(_joined, pieces, whole=True)


def fits_a_block(pieces: Sequence[Piece], submitter: Submitter) -> bool:
    most = submitter.context.target_max_block_size
    return most is None or count_bytes(pieces) <= most


def no_rows(schema: pa.Schema) -> Partition:
    return Partition(functools.partial(_empty, schema), 0)


def _as_given(*blocks: Block) -> Iterable[Block]:
    return blocks


def _joined(*blocks: Block) -> Iterable[Block]:
    return [concat(blocks)]


def _empty(schema: pa.Schema) -> Iterable[Block]:
    return [pa.Table.from_batches([], schema)] if schema.names else []
