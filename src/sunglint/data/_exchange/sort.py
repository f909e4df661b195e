"""A stable sort: the rows are stored, sampled, divided by range, and each range is sorted."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from sunglint.data._blocks.block import Block, Piece, concat, count_rows
from sunglint.data._exchange import outputs
from sunglint.data._exchange.keys import floats, integers, nulls, plain, plain_type, require_keys
from sunglint.data._exchange.ordering import Indices, SortKey, argsort, sort_block
from sunglint.data._exchange.partitioning import ranges
from sunglint.data._exchange.scatter import Layout, Router, common_schema, drain, runs, scatter
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Node, Partition, Pieces, Redistribution
from sunglint.data._plan.step import Columns


@dataclass(frozen=True)
class Sort(Redistribution):
    order: tuple[SortKey, ...]
    boundaries: tuple[float, ...] = ()
    """Ascending values of the first key, at which the user wants blocks to be cut."""

    name = "Sort"
    keeps_rows = True

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted | {key.column for key in self.order}

    def filterable(self, columns: frozenset[str]) -> Sequence[int]:
        return (0,)

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        pieces = list(run(inputs[0]))
        schema = common_schema(pieces)
        if schema.names:
            require_keys(schema, [key.column for key in self.order], "sort")
        if not count_rows(pieces):
            return [outputs.no_rows(schema)]
        if not self.boundaries:
            return self._sorted(pieces, submitter)
        router = _BoundaryRouter(self.order[0], self.boundaries, schema)
        tasks = []
        for part in scatter(drain(pieces), router, submitter, self.name, Request()):
            if not part:
                tasks.append(outputs.no_rows(schema))
            elif outputs.fits_a_block(part, submitter):
                tasks.append(sorting(part, self.order, whole=True))
            else:
                tasks += self._sorted(part, submitter)
        return tasks

    def _sorted(self, pieces: list[Piece], submitter: Submitter) -> list[Partition]:
        count = outputs.task_count(pieces, submitter)
        tasks: list[Partition] = []
        for part, one_key in ranges(drain(pieces), self.order, submitter, self.name, count):
            if one_key:
                tasks += map(outputs.unchanged, runs(part, Layout.of(submitter).partition_bytes))
            elif part:
                tasks.append(sorting(part, self.order))
        return tasks


def sorting(pieces: Sequence[Piece], order: Sequence[SortKey], whole: bool = False) -> Partition:
    return outputs.reading(functools.partial(_in_order, order), pieces, whole)


def _in_order(order: Sequence[SortKey], *blocks: Block) -> Iterable[Block]:
    return [sort_block(concat(blocks), order)]


class _BoundaryRouter(Router):
    """A value that equals a boundary goes with those above it. NaN and null go last."""

    def __init__(self, key: SortKey, boundaries: Sequence[float], schema: pa.Schema) -> None:
        kind = plain_type(schema.field(key.column).type)
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
            raise ValueError(
                f"sort(boundaries=...) needs a first key of integers or floats, and "
                f"{key.column!r} is {kind}."
            )
        self.count = len(boundaries) + 1
        self._key, self._boundaries = key, boundaries

    def arrange(self, block: Block) -> tuple[Indices, Indices]:
        column = plain(block[self._key.column])
        if (whole := integers(column)) is None:
            values = floats(column).astype(np.float64, copy=False)
            homes = np.searchsorted(np.array(self._boundaries, np.float64), values, "right")
            missing = np.isnan(values)
        else:
            # As floats, integers above 2**53 would be compared inexactly.
            limits = np.iinfo(whole.dtype)
            cuts = [math.ceil(max(b, limits.min)) for b in self._boundaries if b <= limits.max]
            homes = np.searchsorted(np.array(cuts, whole.dtype), whole, "right")
            missing = np.zeros(len(whole), bool) if (mask := nulls(column)) is None else mask
        if self._key.descending:
            homes = self.count - 1 - homes
        homes[missing] = self.count - 1
        return argsort(homes.view(np.uint64)), np.bincount(homes, minlength=self.count).cumsum()
