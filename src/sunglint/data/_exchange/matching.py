"""Joins rows that are in one task's reach. A null key matches nothing, and NaN matches NaN.

One side is held whole, and the other streams past it. Only the keys are compared, and the other
columns are gathered by position, so they may be of any type.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import nulls
from sunglint.data._exchange.ordering import Indices, argsort, equality_codes, take
from sunglint.data._exchange.partitioning import keys_of


class Keep(enum.Enum):
    """Which rows of one side are given by themselves, without a partner."""

    NONE = enum.auto()
    MATCHED = enum.auto()
    UNMATCHED = enum.auto()


class Side(NamedTuple):
    keys: tuple[str, ...]
    keep: Keep


class Matches(NamedTuple):
    """Rows of the result. Where one side is None, the other's rows have no partners."""

    streamed: Block | None
    held: Block | None


def match(
    blocks: Iterable[Block],
    streamed: Side,
    whole: Block,
    held: Side,
    *,
    types: Sequence[pa.DataType],
    pairs: bool,
    most_bytes: int,
) -> Iterator[Matches]:
    """The streamed rows in order, each with its partners if `pairs`; then the held rows' own."""
    held_keys = _keys(whole, held, types)
    usable = np.ones(whole.num_rows, bool)
    for column in held_keys:
        if (missing := nulls(column)) is not None:
            usable &= ~missing
    candidates = np.flatnonzero(usable)
    met = np.zeros(whole.num_rows, bool)
    for block in blocks:
        both = zip(held_keys, _keys(block, streamed, types), strict=True)
        codes, distinct = equality_codes([pa.chunked_array(pair) for pair in both])
        held_codes, codes = codes[candidates], codes[whole.num_rows :]
        sizes = np.bincount(held_codes, minlength=distinct)
        partners = sizes[codes]
        if held.keep is not Keep.NONE:
            met[candidates] |= np.bincount(codes, minlength=distinct)[held_codes] > 0
        if pairs:
            grouped = candidates[argsort(held_codes.view(np.uint64))]
            firsts = (sizes.cumsum() - sizes)[codes]
            step = max(1, most_bytes // (_row_bytes(block) + _row_bytes(whole)))
            for rows, others in _pairs(partners, firsts, grouped, streamed.keep, step):
                yield Matches(take(block, rows), take(whole, others))
        elif streamed.keep is not Keep.NONE:
            kept = (partners > 0) == (streamed.keep is Keep.MATCHED)
            yield Matches(take(block, np.flatnonzero(kept)), None)
    if held.keep is not Keep.NONE:
        yield Matches(None, take(whole, np.flatnonzero(met == (held.keep is Keep.MATCHED))))


def _pairs(
    partners: Indices, firsts: Indices, grouped: Indices, keep: Keep, step: int
) -> Iterator[tuple[Indices, pa.Array]]:
    """Row `i` meets `partners[i]` rows of `grouped` from `firsts[i]`. Give `step` pairs a time."""
    counts = np.maximum(partners, 1) if keep is Keep.UNMATCHED else partners
    ends = counts.cumsum()
    starts = ends - counts
    total = int(counts.sum())
    grouped = np.append(grouped, 0)  # Where a row with no partners may point.
    for start in range(0, total, step):
        stop = min(start + step, total)
        low, high = np.searchsorted(ends, [start, stop - 1], "right")
        span = slice(low, high + 1)
        within = np.minimum(ends[span], stop) - np.maximum(starts[span], start)
        rows = np.repeat(np.arange(low, high + 1), within)
        others = grouped[firsts[rows] + np.arange(start, stop) - starts[rows]]
        yield rows, pa.array(others, mask=partners[rows] == 0)


def _keys(block: Block, side: Side, types: Sequence[pa.DataType]) -> list[pa.Array]:
    return [
        keys_of(block, pa.schema([key])).column(0).combine_chunks()
        for key in zip(side.keys, types, strict=True)
    ]


def _row_bytes(block: Block) -> int:
    return int(block.nbytes // max(block.num_rows, 1)) + 16
