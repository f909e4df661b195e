"""Moves each stored row to its partition, in bounded memory, and keeps the order of equal keys.

A task takes a run of rows, and gives one part for each partition. There are then runs x partitions
parts, which would come to cost more than the rows do. So a part has a least size: runs grow as far
as the memory budget lets them, and past that the rows move in several rounds, each of which narrows
the range of partitions that they may be in.
"""

from __future__ import annotations

import abc
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from sunglint.core import objects
from sunglint.data._blocks.block import Block, Piece, compact, concat, conform, widen
from sunglint.data._exchange.keys import Hashes
from sunglint.data._exchange.ordering import Indices, argsort, take
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import TASK_BYTES

T = TypeVar("T")

_LEAST_SLICE_BYTES = 2**17
_LEAST_OBJECT_BYTES = 2**20
_LEAST_FAN_OUT = 16
_MOST_RUN_BYTES = 2**28
_SHARES_OF_BUDGET = 8
"""A task holds about four copies of its rows at once, and is seldom alone."""


class Router(abc.ABC):
    """Says which of `count` partitions each row belongs in."""

    count: int

    def marked(self, block: Block, first_row: int) -> Block:
        """The block with whatever must be noted before its rows leave their positions."""
        return block

    @abc.abstractmethod
    def arrange(self, block: Block) -> tuple[Indices, Indices]:
        """An order that puts the rows partition by partition, and where each partition ends."""


def by_top_bits(hashes: Hashes, count: int) -> tuple[Indices, Indices]:
    """As `Router.arrange`, where the partitions are equal ranges of a 64-bit number."""
    homes = ((hashes >> np.uint64(32)) * np.uint64(count)) >> np.uint64(32)
    return argsort(homes), np.bincount(homes.view(np.int64), minlength=count).cumsum()


class Layout(NamedTuple):
    """The sizes in which rows move."""

    partition_bytes: int
    most_run_bytes: int
    sliced: bool
    """A run is stored whole, since a task can read its part of it and pay for no more."""

    @classmethod
    def of(cls, submitter: Submitter) -> Layout:
        most = max(1, min(_MOST_RUN_BYTES, submitter.grain.memory_budget // _SHARES_OF_BUDGET))
        partition = min(TASK_BYTES, submitter.context._block_bytes, most)
        return cls(partition, most, submitter.engine.capabilities.reads_in_place)

    def count(self, nbytes: int) -> int:
        return max(1, math.ceil(nbytes / self.partition_bytes))

    def round(self, partitions: int) -> tuple[int, int]:
        """Into how many parts to cut a run that is bound for `partitions`, and a run's bytes."""
        least = _LEAST_SLICE_BYTES if self.sliced else _LEAST_OBJECT_BYTES
        most = max(_LEAST_FAN_OUT, self.most_run_bytes // least)
        rounds = next(n for n in itertools.count(1) if most**n >= partitions)
        fan_out = next(n for n in itertools.count(1) if n**rounds >= partitions)
        return fan_out, min(self.most_run_bytes, max(self.partition_bytes, fan_out * least))


class _Span(NamedTuple):
    """The rows of the partitions from `first` up to `stop`."""

    first: int
    stop: int
    pieces: list[Piece]


class _Job(NamedTuple):
    router: Router
    schema: pa.Schema | None
    """In the first round, what all blocks must be cast to."""
    first_row: int
    edges: Sequence[int]
    """The partition at which each part starts, and where the last one stops."""
    sliced: bool


def drain(items: list[T]) -> Iterator[T]:
    """Hand the items over, so that the list no longer keeps them alive."""
    items.reverse()
    while items:
        yield items.pop()


def count_bytes(pieces: Iterable[Piece]) -> int:
    return sum(piece.nbytes for piece in pieces)


def common_schema(pieces: Sequence[Piece]) -> pa.Schema:
    """An empty block's types may be guesses, and count only if there are no others."""
    schemas = [piece.schema for piece in pieces if piece.rows] or [p.schema for p in pieces[:1]]
    return functools.reduce(widen, schemas) if schemas else pa.schema([])


def runs(pieces: Iterable[Piece], nbytes: int) -> Iterator[list[Piece]]:
    """The rows in order, in runs of about `nbytes`."""
    run: list[Piece] = []
    size = 0
    for whole in pieces:
        cuts = min(whole.rows, max(1, math.ceil(whole.nbytes / nbytes - 0.25)))
        for cut in range(cuts):
            piece = whole.cut(whole.rows * cut // cuts, whole.rows * (cut + 1) // cuts)
            if run and size + piece.nbytes > nbytes * 1.25:
                yield run
                run, size = [], 0
            run.append(piece)
            size += piece.nbytes
    if run:
        yield run


def arguments(run: Sequence[Piece]) -> tuple[Any, ...]:
    """How a task is given a run, for `rows_of`."""
    return [(piece.start, piece.rows) for piece in run], *(piece.ref for piece in run)


def rows_of(slices: Sequence[tuple[int, int]], blocks: Sequence[Block]) -> list[Block]:
    return [block.slice(*rows) for block, rows in zip(blocks, slices, strict=True)]


def scatter(
    pieces: Iterable[Piece], router: Router, submitter: Submitter, name: str, request: Request
) -> list[list[Piece]]:
    """The pieces of each partition. Given a `drain`, it frees the old rows as they move."""
    layout = Layout.of(submitter)
    spans = [_Span(0, router.count, [piece for piece in pieces if piece.rows])]
    schema: pa.Schema | None = common_schema(spans[0].pieces)
    widest = router.count
    while widest > 1:
        fan_out, run_bytes = layout.round(widest)
        calls, targets, narrower = [], [], []
        for first, stop, held in spans:
            edges = [first + (stop - first) * part // fan_out for part in range(fan_out + 1)]
            parts = [_Span(low, high, []) for low, high in itertools.pairwise(edges)]
            narrower += [part for part in parts if part.stop > part.first]
            first_row = 0
            for run in runs(drain(held), run_bytes):
                job = _Job(router, schema, first_row, edges, layout.sliced)
                calls.append((job, *arguments(run)))
                targets.append(parts)
                first_row += sum(piece.rows for piece in run)
        returns = 2 if layout.sliced else fan_out + 1
        results = submitter.finish_each(_scatter_run, f"{name}Map", request, drain(calls), returns)
        for parts, (*refs, report) in zip(targets, drain(results), strict=True):
            stored, sizes = objects.get(report)
            start = 0
            for part, ref, (rows, nbytes) in zip(parts, itertools.cycle(refs), sizes):
                if rows:
                    part.pieces.append(Piece(ref, start, rows, nbytes, stored))
                start += rows if layout.sliced else 0
        spans, schema = narrower, None
        widest = max(span.stop - span.first for span in spans)
    return [span.pieces for span in spans]


def _scatter_run(job: _Job, slices: Sequence[tuple[int, int]], *blocks: Block) -> tuple[Any, ...]:
    """The run or its parts, and then their schema and each part's rows and bytes."""
    given = rows_of(slices, blocks)
    if job.schema is None:
        block = concat(given)
    else:
        block = concat([conform(each, job.schema) for each in given])
        block = job.router.marked(block, job.first_row)
    indices, ends = job.router.arrange(block)
    cuts = list(itertools.pairwise(np.append(0, ends)[job.edges].tolist()))
    if job.sliced:
        stored = [compact(take(block, indices))]
        parts = [stored[0].slice(start, stop - start) for start, stop in cuts]
    else:
        block = block.combine_chunks()  # Or each `take` would.
        stored = parts = [compact(take(block, indices[start:stop])) for start, stop in cuts]
    return *stored, (stored[0].schema, [(part.num_rows, part.nbytes) for part in parts])
