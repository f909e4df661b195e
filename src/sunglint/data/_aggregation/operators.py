"""Grouping in a plan: the steps, and the exchanges that bring a group's rows together."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sunglint.data._aggregation.groups import group
from sunglint.data._aggregation.partials import Aggregation
from sunglint.data._blocks.block import Block, Piece, concat, count_rows
from sunglint.data._exchange.ordering import SortKey, sort_block
from sunglint.data._exchange.partitioning import by_range
from sunglint.data._exchange.scatter import Layout, count_bytes, drain
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Map, Node, Partition, Pieces, Redistribution
from sunglint.data._plan.step import Columns, Step
from sunglint.data._transforms.map_batches import MapBatches
from sunglint.data.context import DataContext

_PARTITIONS_PER_CPU = 4
"""A user's function may be slow on few rows, so even a small input is shared out."""


@dataclass(frozen=True)
class PartialAggregate(Step):
    aggregation: Aggregation

    name = "PartialAggregate"

    def needs(self, wanted: Columns) -> Columns:
        return self.aggregation.needs

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterable[Block]:
        partials = (self.aggregation.partial(block) for block in blocks)
        return self.aggregation.condense(partials, context._block_bytes)


def partials_of(plan: Node, aggregation: Aggregation) -> Node:
    return Map(plan, (PartialAggregate(aggregation),), TaskPoolStrategy(), Request())


@dataclass(frozen=True)
class Aggregate(Redistribution):
    aggregation: Aggregation
    count: int | None

    name = "Aggregate"

    def needs(self, wanted: Columns) -> Columns:
        return self.aggregation.needs

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        pieces = list(run(partials_of(inputs[0], self.aggregation)))
        parts = _divide(pieces, self.aggregation.keys, self.count, submitter, self.name)
        if not parts and not self.aggregation.keys:
            parts = [[]]
        return [Partition(self.aggregation.finish, inputs=part) for part in parts]


@dataclass(frozen=True)
class GatherGroups(Redistribution):
    """Gives blocks in key order, each of which holds whole groups."""

    keys: tuple[str, ...]
    count: int | None

    name = "GroupBy"

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        pieces = list(run(inputs[0]))
        count = self.count or max(
            Layout.of(submitter).count(count_bytes(pieces)),
            min(_PARTITIONS_PER_CPU * submitter.grain.parallelism, count_rows(pieces)),
        )
        parts = _divide(pieces, self.keys, count, submitter, "groupby")
        return [Partition(self._sorted, inputs=part, whole=True) for part in parts]

    def _sorted(self, *blocks: Block) -> Iterator[Block]:
        yield sort_block(concat(blocks), [SortKey(key) for key in self.keys])


def _divide(
    pieces: list[Piece], keys: Sequence[str], count: int | None, submitter: Submitter, name: str
) -> list[list[Piece]]:
    order = [SortKey(key) for key in keys]
    parts = by_range(drain(pieces), order, submitter, name, count) if keys else [pieces]
    return [part for part in parts if part]


@dataclass(frozen=True)
class MapGroups(MapBatches):
    """Follows `GatherGroups`. Each of its batches is one group."""

    keys: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"MapGroups({self.fn.name})"

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        return super().apply((rows for block in blocks for rows in self._groups(block)), context)

    def _groups(self, block: Block) -> Iterator[Block]:
        if not block.num_rows:
            return
        groups, _ = group([block[key] for key in self.keys], block.num_rows)
        starts = np.flatnonzero(np.diff(groups.codes)) + 1
        for start, stop in itertools.pairwise([0, *starts.tolist(), block.num_rows]):
            yield block.slice(start, stop - start)
