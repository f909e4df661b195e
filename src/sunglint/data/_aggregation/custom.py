"""Runs a user's aggregation, one group at a time. Its accumulators travel pickled."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sunglint.core import pickling
from sunglint.data._aggregation.groups import Groups
from sunglint.data._aggregation.reducer import Reducer, State
from sunglint.data._blocks.batches import to_column
from sunglint.data._blocks.block import Block
from sunglint.data._exchange.ordering import take
from sunglint.data._plan.step import Columns

if TYPE_CHECKING:
    from sunglint.data.aggregate import AggregateFn


@dataclass(frozen=True)
class Custom(Reducer):
    fn: AggregateFn

    @property
    def needs(self) -> Columns:
        return None  # It is handed whole rows, and may read any column.

    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        if groups.count > 1:
            block = take(block, groups.order())
        labels = [key.to_pylist() for key in keys]
        names: Iterable[Any] = (tuple(each[at] for each in labels) for at in range(groups.count))
        if len(labels) == 1:
            names = labels[0]
        return _packed(
            self.fn.accumulate_block(self.fn.init(name), block[start:stop])
            for name, (start, stop) in zip(names, groups.spans(), strict=True)
        )

    def merge(self, state: State, groups: Groups) -> State:
        packed = state["accumulator"].take(groups.order()).to_pylist()
        if not packed:
            return _packed(self.fn.init(()) for _ in range(groups.count))
        return _packed(
            functools.reduce(self.fn.merge, map(pickle.loads, packed[start:stop]))
            for start, stop in groups.spans()
        )

    def final(self, state: State) -> pa.Array:
        results = [self.fn.finalize(pickle.loads(a)) for a in state["accumulator"].to_pylist()]
        return to_column(self.name, results) if results else pa.nulls(0)

    def value(self, state: State) -> Any:
        return self.fn.finalize(pickle.loads(state["accumulator"][0].as_py()))


def _packed(accumulators: Iterable[Any]) -> State:
    return {"accumulator": pa.array([pickling.dumps(a) for a in accumulators], pa.large_binary())}
