"""Sources that need no files."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sunglint.core import objects
from sunglint.core.refs import ObjectRef
from sunglint.data._blocks import batches, python_objects, tensors
from sunglint.data._blocks.block import Block, even_sizes
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import TASK_BYTES, Partition, Summary

_ITEMS_AT_ONCE = 64


def spans(rows: int, count: int) -> list[tuple[int, int]]:
    """At most `count` ranges of nearly equal length, and one even if there are no rows."""
    sizes = even_sizes(rows, max(1, min(count, rows)))
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def block_count(nbytes: int, submitter: Submitter) -> int:
    """Enough blocks to keep every CPU busy, and none of them large."""
    most_bytes = min(TASK_BYTES, submitter.block_bytes)
    return max(2 * submitter.grain.parallelism, math.ceil(nbytes / most_bytes))


@dataclass(frozen=True)
class RangeSource:
    rows: int
    shape: tuple[int, ...] | None = None
    """That of a tensor, filled with the row's number."""
    name = "ReadRange"

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        return Summary(self.rows, self._block(0, 0).schema)

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        row_bytes = 8 * math.prod(self.shape or ())
        step = max(1, submitter.block_bytes // row_bytes)
        count = count or block_count(row_bytes * self.rows, submitter)
        return [
            Partition(functools.partial(self._blocks, start, stop, step), stop - start)
            for start, stop in spans(self.rows, count)
        ]

    def _blocks(self, start: int, stop: int, step: int) -> Iterator[Block]:
        for first in range(start, stop, step) or [start]:
            yield self._block(first, min(first + step, stop))

    def _block(self, start: int, stop: int) -> Block:
        ids = np.arange(start, stop, dtype=np.int64)
        if self.shape is None:
            return pa.table({"id": ids})
        filled = ids.repeat(math.prod(self.shape)).reshape(len(ids), *self.shape)
        return pa.table({"data": tensors.from_numpy(filled) if self.shape else filled})


@dataclass(frozen=True, eq=False)
class ObjectSource:
    """A partition for each object. `read` makes blocks of it, in a task."""

    name: str
    values: Sequence[Any]
    """The objects, or refs to them."""
    read: Callable[[Any], Iterable[Block]]

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        return Summary()

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        refs = (v if isinstance(v, ObjectRef) else submitter.put(v) for v in self.values)
        return [Partition(functools.partial(_read_object, self.read, ref)) for ref in refs]


def _read_object(
    read: Callable[..., Iterable[Block]], ref: ObjectRef[Any], *args: Any
) -> Iterable[Block]:
    return read(objects.get(ref), *args)


@dataclass(frozen=True, eq=False)
class IndexedSource:
    """A collection whose items may be slow to make, and which tasks can share out by position."""

    name: str
    items: Sequence[Any]

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        return Summary(len(self.items))

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        ref = submitter.put(self.items)
        return [
            Partition(functools.partial(_read_object, _items_between, ref, a, b), b - a)
            for a, b in spans(len(self.items), count or block_count(0, submitter))
        ]


def _items_between(items: Sequence[Any], start: int, stop: int) -> Iterator[Block]:
    return item_blocks(items[position] for position in range(start, stop))


def item_blocks(items: Iterable[Any]) -> Iterator[Block]:
    remaining = iter(items)
    while some := list(itertools.islice(remaining, _ITEMS_AT_ONCE)):
        # As a list, (0.5, 1) would come back with a float for its label.
        has_tuples = any(isinstance(item, tuple) for item in some)
        yield batches.to_block({"item": python_objects.from_values(some) if has_tuples else some})
