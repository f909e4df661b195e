"""Regroups rows into other blocks: evenly and in order, or by the hash of their keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sunglint.data._blocks.block import Block, concat, count_rows, divide, even_sizes
from sunglint.data._exchange import outputs
from sunglint.data._exchange.ordering import SortKey
from sunglint.data._exchange.partitioning import by_hash
from sunglint.data._exchange.scatter import drain
from sunglint.data._exchange.sort import sorting
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.nodes import Node, Partition, Pieces, Redistribution
from sunglint.data._plan.step import Columns, Step
from sunglint.data.context import DataContext


@dataclass(frozen=True)
class Repartition(Redistribution):
    blocks: int
    keys: tuple[str, ...] = ()
    sorts: bool = False
    """Each block is sorted by the keys."""

    name = "Repartition"
    keeps_rows = True

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted | set(self.keys)

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        pieces = list(run(inputs[0]))
        if not pieces:
            return []
        schema = max(pieces, key=lambda piece: piece.rows).schema
        if self.keys:
            parts = by_hash(drain(pieces), self.keys, submitter, self.name, self.blocks)
        else:
            parts = divide(pieces, even_sizes(count_rows(pieces), self.blocks))
        order = [SortKey(key) for key in self.keys]
        return [
            sorting(part, order, outputs.fits_a_block(part, submitter))
            if self.sorts and count_rows(part)
            else outputs.one_block(part, schema, submitter)
            for part in parts
        ]


class JoinBlocks(Step):
    """One block of all that a task is given."""

    name = "Repartition"
    keeps_rows = True
    shapes_blocks = True

    def needs(self, wanted: Columns) -> Columns:
        return wanted

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterable[Block]:
        given = list(blocks)
        return [concat(given)] if given else []
