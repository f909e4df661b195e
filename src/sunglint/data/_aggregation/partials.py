"""Several aggregates over the same keys, as pure functions of blocks.

A partial is a block with a row for each group: its keys, and then each reducer's state.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sunglint.data._aggregation.groups import Groups, group
from sunglint.data._aggregation.reducer import Reducer, State
from sunglint.data._blocks.block import Block, concat
from sunglint.data._exchange.keys import plain, require_columns, require_keys
from sunglint.data._exchange.ordering import SortKey, sort_block
from sunglint.data._plan.step import Columns

_WORTH_MERGING = 4 * 2**20


@dataclass(frozen=True)
class Aggregation:
    keys: tuple[str, ...]
    reducers: tuple[Reducer, ...]

    @property
    def needs(self) -> Columns:
        columns = frozenset(self.keys)
        for reducer in self.reducers:
            if reducer.needs is None:
                return None
            columns |= reducer.needs
        return columns

    def partial(self, block: Block) -> Block:
        named = [*self.keys, *(name for each in self.reducers for name in each.needs or ())]
        if not block.num_rows:
            # A function that was never called could not say which columns it adds.
            held = dict(zip(block.column_names, block.columns, strict=True))
            block = pa.table(dict.fromkeys(named, pa.nulls(0)) | held)
        require_columns(block.schema, self.keys, "groupby, in a block of its input")
        require_columns(block.schema, named, "aggregate, in a block of its input")
        require_keys(block.schema, self.keys, "groupby")
        groups, keys = group([block[key] for key in self.keys], block.num_rows)
        return self._packed(keys, [each.partial(block, groups, keys) for each in self.reducers])

    def merge(self, partials: Sequence[Block]) -> Block:
        block = concat(partials)
        groups, keys = group([block[key] for key in self.keys], block.num_rows)
        if groups.count == block.num_rows:
            return block
        return self._packed(
            keys, [each.merge(state, groups) for each, state in self._states(block)]
        )

    def condense(self, partials: Iterable[Block], most_bytes: float) -> Iterator[Block]:
        """Merge a stream of partials, letting go of what has grown to half of `most_bytes`."""
        held: list[Block] = []
        size = kept = 0
        for partial in partials:
            held.append(partial)
            size += partial.nbytes
            # Waiting for twice what the last merge left keeps the total work linear.
            if size >= max(2 * kept, min(most_bytes, _WORTH_MERGING)):
                held = [self.merge(held) if len(held) > 1 else partial]
                size = kept = held[0].nbytes
                if 2 * size >= most_bytes:
                    yield held.pop()
                    size = kept = 0
        if held:
            yield self.merge(held) if len(held) > 1 else held[0]

    def finish(self, *partials: Block) -> Iterator[Block]:
        """The results in key order, from all the partials of their groups."""
        block = self._completed(partials)
        results = [reducer.final(state) for reducer, state in self._states(block)]
        names = [*self.keys, *(reducer.name for reducer in self.reducers)]
        table = pa.table([*(block[key] for key in self.keys), *results], names)
        yield sort_block(table, [SortKey(key) for key in self.keys])

    def values(self, partials: Iterable[Block]) -> list[Any]:
        """Each reducer's result, where there are no keys."""
        block = self._completed(list(self.condense(partials, float("inf"))))
        return [reducer.value(state) for reducer, state in self._states(block)]

    def _completed(self, partials: Sequence[Block]) -> Block:
        """Without keys there is one group even if it has no rows, so that it counts 0."""
        block = self.merge(partials or [self.partial(pa.table({}))])
        if self.keys or block.num_rows:
            return block
        empty = Groups(np.zeros(0, np.int64), 1)
        return self._packed([], [each.merge(state, empty) for each, state in self._states(block)])

    def _packed(self, keys: Sequence[pa.Array], states: Sequence[State]) -> Block:
        columns = dict(zip(self.keys, keys, strict=True))
        for prefix, state in zip(self._prefixes(), states, strict=True):
            columns |= {prefix + part: column for part, column in state.items()}
        return pa.table(columns)

    def _states(self, block: Block) -> Iterator[tuple[Reducer, State]]:
        states: dict[str, State] = {prefix: {} for prefix in self._prefixes()}
        for name, column in zip(block.column_names, block.columns, strict=True):
            if name not in self.keys:
                part = name.rpartition(" ")[2]
                states[name.removesuffix(part)][part] = plain(column)
        return zip(self.reducers, states.values(), strict=True)

    def _prefixes(self) -> list[str]:
        # They show in the error for a column whose types differ between blocks.
        return [f"{each.name} #{number} " for number, each in enumerate(self.reducers, 1)]
