"""Mixes a consumer's rows, one window at a time.

A row's place in its window is a hash of the seed and its position. So any window can be mixed
again without those before it, however the rows are cut into blocks.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from sunglint.data._blocks import batching
from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import random_keys
from sunglint.data._exchange.ordering import take
from sunglint.data._seeds import Seed


def shuffled(
    blocks: Iterable[Block], window: int, seed: int | None, first_row: int = 0
) -> Iterator[Block]:
    """`first_row` is the position of the first block, and the start of a window."""
    for run in batching.whole_batches(blocks, window, drop_last=False):
        yield take(run, order(first_row, run.num_rows, window, seed))
        first_row += run.num_rows


def order(first_row: int, rows: int, window: int, seed: int | None) -> NDArray[np.int64]:
    """The order of some whole windows, or of the short one at the end."""
    width = min(window, rows)
    low_bits = np.uint64(2 ** (window - 1).bit_length() - 1)
    keys = random_keys(first_row, rows, Seed(seed).next_salt()).reshape(-1, width)
    # With the index in each key's low bits, a plain sort does it, far faster than argsort.
    keys &= ~low_bits
    keys |= np.arange(width, dtype=np.uint64)
    keys.sort(axis=1)
    within = (keys & low_bits).view(np.int64)
    return (within + np.arange(0, rows, width)[:, None]).reshape(-1)
