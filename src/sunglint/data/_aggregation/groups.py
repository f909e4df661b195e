"""Which rows of a block belong together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sunglint.data._exchange.keys import Codes, canonical, group_codes
from sunglint.data._exchange.ordering import argsort


class Groups:
    """Each row's group, as a number below `count`."""

    def __init__(self, codes: Codes, count: int) -> None:
        self.codes = codes
        self.count = count

    @classmethod
    def single(cls, rows: int) -> Groups:
        """All rows in one group; or, with no rows, no group."""
        return cls(np.zeros(rows, np.int64), min(rows, 1))

    @functools.cached_property
    def sizes(self) -> NDArray[np.int64]:
        if self.count == 1:
            return np.array([len(self.codes)])
        sizes = np.zeros(self.count, np.int64)
        np.add.at(sizes, self.codes, 1)  # Twice as fast as bincount.
        return sizes

    def where(self, kept: NDArray[np.bool_]) -> Groups:
        """The groups of some of the rows. They keep their numbers, so some may be empty."""
        return Groups(self.codes[kept], self.count)

    def sums(self, values: NDArray[Any]) -> NDArray[Any]:
        if self.count == 1:
            return values.sum(keepdims=True)  # type: ignore[no-any-return]
        sums = np.zeros(self.count, values.dtype)
        np.add.at(sums, self.codes, values)
        return sums

    def order(self) -> Codes:
        """The rows' numbers, group by group."""
        return argsort(self.codes.view(np.uint64))

    def offsets(self) -> NDArray[np.int64]:
        """Where each group starts in `order`, and then where the last one ends."""
        return np.append(0, self.sizes.cumsum())

    def spans(self) -> Iterator[tuple[int, int]]:
        return itertools.pairwise(self.offsets().tolist())

    def members(self) -> Codes:
        """One row of each group, none of which may be empty."""
        rows = np.empty(self.count, np.int64)
        rows[self.codes] = np.arange(len(self.codes))
        return rows


def group(columns: Sequence[pa.ChunkedArray], rows: int) -> tuple[Groups, list[pa.Array]]:
    """Group `rows` rows by their keys. Also return the keys, with a row for each group."""
    if not columns:
        return Groups.single(rows), []
    keys = [canonical(column) for column in columns]
    if len(keys) == 1 and (found := _by_offset(keys[0])):
        return found
    groups = Groups(*group_codes(keys))
    members = groups.members()
    return groups, [key.take(members) for key in keys]


def _by_offset(key: pa.Array) -> tuple[Groups, list[pa.Array]] | None:
    """Integers that lie close together need no hash table."""
    if not (pa.types.is_signed_integer(key.type) and len(key)) or key.null_count:
        return None
    values = key.to_numpy().astype(np.int64, copy=False)
    low, high = int(values.min()), int(values.max())
    if high - low > 2 * len(values):
        return None
    slots = Groups(values - low if low else values, high - low + 1)
    used = np.flatnonzero(slots.sizes)
    groups = slots
    if len(used) < slots.count:
        groups = Groups((np.cumsum(slots.sizes > 0) - 1)[slots.codes], len(used))
        groups.sizes = slots.sizes[used]
    return groups, [pa.array(used + low, key.type)]
