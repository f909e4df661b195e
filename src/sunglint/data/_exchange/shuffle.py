"""Random orders, of rows and of blocks.

Each row's key is a hash of the seed and the row's position, and rows end in the order of their
keys. So one seed gives one order, however many blocks or CPUs there are.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from sunglint.data._blocks.block import Block, concat, count_rows
from sunglint.data._exchange import outputs
from sunglint.data._exchange.keys import random_keys
from sunglint.data._exchange.ordering import Indices, argsort, take
from sunglint.data._exchange.scatter import Router, by_top_bits, common_schema, drain, scatter
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Node, Partition, Pieces, Redistribution
from sunglint.data._plan.step import Columns
from sunglint.data._seeds import Seed


@dataclass(frozen=True)
class RandomShuffle(Redistribution):
    seed: Seed
    request: Request = field(default_factory=Request)

    name = "RandomShuffle"
    keeps_rows = True

    def needs(self, wanted: Columns) -> Columns:
        return wanted

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        salt = self.seed.next_salt()
        pieces = list(run(inputs[0]))
        if not count_rows(pieces):
            return [outputs.no_rows(common_schema(pieces))]
        router = _RandomRouter(outputs.task_count(pieces, submitter), salt)
        if router.count == 1:
            return [outputs.reading(functools.partial(_shuffled, router), pieces)]
        parts = scatter(drain(pieces), router, submitter, self.name, self.request)
        return [outputs.reading(_by_key, part) for part in parts if part]


@dataclass(frozen=True)
class RandomizeBlockOrder(Redistribution):
    """It needs every column, since dropping one would change where blocks are cut."""

    seed: Seed

    name = "RandomizeBlockOrder"
    keeps_rows = True

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        salt = self.seed.next_salt()
        pieces = list(run(inputs[0]))
        filled = [piece for piece in pieces if piece.rows]
        if not filled:
            return [outputs.no_rows(common_schema(pieces))]
        order = argsort(random_keys(0, len(filled), salt))
        return [outputs.unchanged([filled[index]]) for index in order]


@dataclass
class _RandomRouter(Router):
    """The keys travel as the last column."""

    count: int
    salt: int

    def marked(self, block: Block, first_row: int) -> Block:
        keys = pa.array(random_keys(first_row, block.num_rows, self.salt))
        return block.append_column("__shuffle_key", keys)

    def arrange(self, block: Block) -> tuple[Indices, Indices]:
        return by_top_bits(block.columns[-1].to_numpy(), self.count)


def _shuffled(router: _RandomRouter, *blocks: Block) -> Iterable[Block]:
    return _by_key(router.marked(concat(blocks), 0))


def _by_key(*blocks: Block) -> Iterable[Block]:
    block = concat(blocks)
    order = argsort(block.columns[-1].to_numpy())
    return [take(block.remove_column(block.num_columns - 1), order)]
