"""Divides stored rows by their keys: by hash, or by range. Equal keys share a partition.

A partition is a list of pieces, which may be empty. If there are no rows at all, the one partition
holds an empty piece, for its schema.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sunglint.data._blocks.block import Block, Piece, concat, conform, count_rows
from sunglint.data._exchange.keys import group_codes, hash_rows, plain, plain_type, require_keys
from sunglint.data._exchange.ordering import Indices, SortKey, sort_block, sort_indices, take
from sunglint.data._exchange.scatter import (
    Layout,
    Router,
    arguments,
    by_top_bits,
    common_schema,
    count_bytes,
    drain,
    rows_of,
    runs,
    scatter,
)
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request

_SAMPLES_PER_PARTITION = 128
_RUNS_PER_SAMPLER = 4


def by_hash(
    pieces: Iterable[Piece],
    keys: Sequence[str],
    submitter: Submitter,
    name: str,
    count: int | None = None,
    types: Sequence[pa.DataType] | None = None,
) -> list[list[Piece]]:
    """`count` partitions, or as many as suit their size. Keys are hashed as `types`, if given."""
    pieces = list(pieces)
    schema = common_schema(pieces)
    if schema.names:
        require_keys(schema, keys, name)
    if not count_rows(pieces):
        return [list(pieces[:1])]
    types = types or [plain_type(schema.field(key).type) for key in keys]
    count = count or Layout.of(submitter).count(count_bytes(pieces))
    router = _HashRouter(count, pa.schema(zip(keys, types, strict=True)))
    return scatter(drain(pieces), router, submitter, name, Request())


def by_range(
    pieces: Iterable[Piece],
    order: Sequence[SortKey],
    submitter: Submitter,
    name: str,
    count: int | None = None,
) -> list[list[Piece]]:
    """About `count` partitions, or as many as suit their size, in the order of their keys."""
    return [each.pieces for each in ranges(pieces, order, submitter, name, count)]


class Range(NamedTuple):
    pieces: list[Piece]
    one_key: bool = False
    """All of its rows have the same key, so they are in order as they stand."""


def ranges(
    pieces: Iterable[Piece],
    order: Sequence[SortKey],
    submitter: Submitter,
    name: str,
    count: int | None = None,
) -> list[Range]:
    """As `by_range`. A key that would fill a partition gets one to itself."""
    pieces = list(pieces)
    schema = common_schema(pieces)
    if schema.names:
        require_keys(schema, [key.column for key in order], name)
    if not count_rows(pieces):
        return [Range(list(pieces[:1]))]
    count = count or Layout.of(submitter).count(count_bytes(pieces))
    if count == 1:
        return [Range(list(pieces))]
    sample = _sample(pieces, key_schema(schema, order), count, submitter, name)
    router, alone = choose_cuts(sample, order, count)
    parts = scatter(drain(pieces), router, submitter, name, Request())
    return [Range(part, index in alone) for index, part in enumerate(parts)]


def key_schema(schema: pa.Schema, order: Sequence[SortKey]) -> pa.Schema:
    return pa.schema({key.column: plain_type(schema.field(key.column).type) for key in order})


def keys_of(block: Block, schema: pa.Schema) -> Block:
    """The block's keys, in the types in which they are compared."""
    present = {name: plain(block[name]) for name in schema.names if name in block.schema.names}
    if not (present and block.num_rows):
        return pa.table({each.name: pa.nulls(block.num_rows, each.type) for each in schema})
    return conform(pa.table(present), schema)


@dataclass
class _HashRouter(Router):
    count: int
    keys: pa.Schema

    def arrange(self, block: Block) -> tuple[Indices, Indices]:
        columns = [keys_of(block, pa.schema([key])).column(0) for key in self.keys]
        return by_top_bits(hash_rows(columns), self.count)


class RangeRouter(Router):
    """Cuts just `before` the rows with some keys, and just `after` those with others."""

    def __init__(self, order: Sequence[SortKey], before: Block, after: Block) -> None:
        self.count = before.num_rows + after.num_rows + 1
        self._order, self._before, self._after = order, before, after

    def arrange(self, block: Block) -> tuple[Indices, Indices]:
        # The cuts are sorted among the rows, so the two can never disagree about the order.
        keys = pa.concat_tables([self._before, keys_of(block, self._before.schema), self._after])
        indices = sort_indices(keys, self._order)
        indices -= self._before.num_rows
        is_cut = (indices < 0) | (indices >= block.num_rows)
        ends = np.flatnonzero(is_cut) - np.arange(self.count - 1)
        return indices[~is_cut], np.append(ends, block.num_rows)


def choose_cuts(
    sample: Block, order: Sequence[SortKey], count: int
) -> tuple[RangeRouter, set[int]]:
    """A router that gives about `count` equal partitions, and which of them hold a single key."""
    sample = sort_block(sample, order)
    codes, _ = group_codes(sample.columns)
    places = np.arange(1, count) * len(codes) // count
    chosen, firsts = np.unique(codes[places], return_index=True)
    places = places[firsts]
    heavy = np.bincount(codes)[chosen] * count >= len(codes)
    alone = (np.arange(1, len(places) + 1) + heavy.cumsum() - 1)[heavy]
    router = RangeRouter(order, take(sample, places), take(sample, places[heavy]))
    return router, set(alone.tolist())


def _sample(
    pieces: Sequence[Piece], keys: pa.Schema, count: int, submitter: Submitter, name: str
) -> Block:
    """Keys drawn evenly over the bytes, since those are what partitions should be equal in."""
    rate = _SAMPLES_PER_PARTITION * count / max(1, count_bytes(pieces))
    nbytes = _RUNS_PER_SAMPLER * Layout.of(submitter).partition_bytes
    calls, seeds = [], itertools.count()
    for run in runs(pieces, nbytes):
        sizes = [max(1, round(piece.nbytes * rate)) for piece in run]
        calls.append((keys, sizes, next(seeds), *arguments(run)))
    return concat(submitter.run_each(_sample_run, f"{name}Sample", Request(), calls))


def _sample_run(
    keys: pa.Schema, sizes: list[int], seed: int, slices: list[tuple[int, int]], *blocks: Block
) -> Block:
    random = np.random.default_rng(seed)
    samples = []
    for block, size in zip(rows_of(slices, blocks), sizes, strict=True):
        # One from each stretch: a fixed stride could fall in step with a pattern in the keys.
        rows = ((np.arange(size) + random.random(size)) * block.num_rows / size).astype(np.int64)
        present = [name for name in keys.names if name in block.schema.names]
        block = block.select(present or [0])
        samples.append(keys_of(take(block, np.minimum(rows, block.num_rows - 1)), keys))
    return concat(samples).combine_chunks()
