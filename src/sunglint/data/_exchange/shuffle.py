"""A global shuffle, in two stages of tasks.

Each row's key is a hash of the seed and the row's position, and rows end in the order of their
keys. So one seed gives one order, however many blocks or CPUs there are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sunglint.core import objects
from sunglint.data._blocks.block import Block, BlockInfo, Piece, compact, concat
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import TASK_BYTES

_Keyed = tuple[Block, NDArray[np.uint64]]


def shuffle(pieces: Sequence[Piece], seed: int | None, submitter: Submitter) -> list[Piece]:
    salt = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    pieces = [piece for piece in pieces if piece.rows]
    nbytes = sum(piece.nbytes for piece in pieces)
    count = max(2 * submitter.capacity.parallelism, math.ceil(nbytes / (4 * TASK_BYTES)))
    offsets = itertools.accumulate((piece.rows for piece in pieces), initial=0)
    scatters = [
        (piece.ref, piece.start, piece.rows, offset, salt, count)
        for piece, offset in zip(pieces, offsets, strict=False)
    ]
    parts = submitter.finish_each(_scatter, "ShuffleMap", Request(), scatters, count + 1)
    gathers = [[refs[index] for refs in parts] for index in range(count)]
    results = submitter.finish_each(_gather, "ShuffleReduce", Request(), gathers, 2)
    shuffled = [Piece(block, 0, *objects.get(info)) for block, info in results]
    return [piece for piece in shuffled if piece.rows]


def _keys(first_row: int, rows: int, salt: int) -> NDArray[np.uint64]:
    """SplitMix64, which never gives two positions the same key."""
    keys = np.arange(first_row, first_row + rows, dtype=np.uint64)
    keys = keys * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def _scatter(
    block: Block, start: int, rows: int, first_row: int, salt: int, count: int
) -> tuple[_Keyed | None, ...]:
    """One part for each reducer, and then None: a small result that shows that it succeeded."""
    keys = _keys(first_row, rows, salt)
    order = np.argsort(keys)
    keys, block = keys[order], block.slice(start, rows)
    bounds = np.array([part * 2**64 // count for part in range(count)], dtype=np.uint64)
    cuts = itertools.pairwise([*np.searchsorted(keys, bounds), rows])
    return (*((block.take(order[a:b]), keys[a:b].copy()) for a, b in cuts), None)


def _gather(*parts: _Keyed) -> tuple[Block, BlockInfo]:
    order = np.argsort(np.concatenate([keys for _, keys in parts]), kind="stable")
    block = compact(concat([block for block, _ in parts]).take(order))
    return block, BlockInfo.of(block)
