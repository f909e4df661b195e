"""Sources that need no files."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sunglint.data._blocks.block import Block, even_sizes
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import TASK_BYTES, Partition, Summary


def spans(rows: int, count: int) -> list[tuple[int, int]]:
    """At most `count` ranges of nearly equal length, and one even if there are no rows."""
    sizes = even_sizes(rows, max(1, min(count, rows)))
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def block_count(nbytes: int, submitter: Submitter) -> int:
    """Enough blocks to keep every CPU busy, and none of them large."""
    most_bytes = min(TASK_BYTES, submitter.context._block_bytes)
    return max(2 * submitter.capacity.parallelism, math.ceil(nbytes / most_bytes))


@dataclass(frozen=True)
class RangeSource:
    rows: int
    name = "ReadRange"

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        return Summary(self.rows, pa.schema({"id": pa.int64()}))

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        return [
            Partition(functools.partial(_count_up, start, stop), stop - start)
            for start, stop in spans(self.rows, count or block_count(8 * self.rows, submitter))
        ]


def _count_up(start: int, stop: int) -> Iterator[Block]:
    yield pa.table({"id": np.arange(start, stop, dtype=np.int64)})
