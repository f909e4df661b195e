"""A hash join: both inputs are divided by their keys, and each pair of partitions is matched."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sunglint.data._blocks.block import (
    Block,
    BlockInfo,
    Piece,
    concat,
    conform,
    count_rows,
    resize,
    roomy,
    widen,
)
from sunglint.data._exchange import outputs
from sunglint.data._exchange.keys import plain, plain_type, require_keys
from sunglint.data._exchange.matching import Keep, Side, match
from sunglint.data._exchange.partitioning import by_hash
from sunglint.data._exchange.scatter import Layout, common_schema, count_bytes, drain, runs
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.nodes import Node, Partition, Pieces, Redistribution
from sunglint.data._plan.step import Columns

logger = logging.getLogger("sunglint.data")

LEFT, RIGHT = 0, 1
_SPARE_SUFFIXES = "_left", "_right"


class Kind(NamedTuple):
    pairs: bool
    left: Keep
    right: Keep


KINDS = {
    "inner": Kind(True, Keep.NONE, Keep.NONE),
    "left_outer": Kind(True, Keep.UNMATCHED, Keep.NONE),
    "right_outer": Kind(True, Keep.NONE, Keep.UNMATCHED),
    "full_outer": Kind(True, Keep.UNMATCHED, Keep.UNMATCHED),
    "left_semi": Kind(False, Keep.MATCHED, Keep.NONE),
    "right_semi": Kind(False, Keep.NONE, Keep.MATCHED),
    "left_anti": Kind(False, Keep.UNMATCHED, Keep.NONE),
    "right_anti": Kind(False, Keep.NONE, Keep.UNMATCHED),
}


class _Output(NamedTuple):
    """A column of the result, and its name on the left and on the right, where it comes from."""

    field: pa.Field
    origins: tuple[str | None, str | None]


@dataclass(frozen=True)
class Join(Redistribution):
    kind: str
    least_partitions: int
    on: tuple[tuple[str, ...], tuple[str, ...]]
    """Each side's keys. A pair of them is one column in the result."""
    suffixes: tuple[str | None, str | None] = None, None
    equal: tuple[tuple[str, str], ...] = ()
    """More columns that must be equal, and both stay. Either of a pair may be the left's."""

    name = "Join"

    def needs(self, wanted: Columns) -> Columns:
        if wanted is None:
            return None
        suffixes = [suffix for suffix in (*self.suffixes, *_SPARE_SUFFIXES) if suffix]
        bare = {name.removesuffix(suffix) for name in wanted for suffix in suffixes}
        return wanted.union(bare, *self.on, *self.equal)

    def filterable(self, columns: frozenset[str]) -> Sequence[int]:
        kind = KINDS[self.kind]
        if not kind.pairs:
            return (LEFT if kind.right is Keep.NONE else RIGHT,)
        if any(self.suffixes):
            return ()  # A column of that name in an input may be another in the result.
        sides = [LEFT] if kind.right is Keep.NONE else []
        # The right's keys are not in the result, where their names may be the left's columns.
        if kind.left is Keep.NONE and columns.isdisjoint(self.on[RIGHT]):
            sides.append(RIGHT)
        return sides

    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        stored = [list(run(each)) for each in inputs]
        if self._has_no_rows_or_schema(stored):
            return [outputs.no_rows(pa.schema([]))]
        for side in (LEFT, RIGHT):
            if KINDS[self.kind].pairs and not common_schema(stored[side]):
                stored[side] = self._presumed(side, inputs[side], stored[1 - side], submitter)
        layout = Layout.of(submitter)
        work = self._planned(stored, layout.partition_bytes)
        count = max(self.least_partitions, layout.count(sum(map(count_bytes, stored))))
        divided: list[list[list[Piece]]] = [
            by_hash(drain(pieces), side.keys, submitter, self.name, count, work.types)
            if count_rows(pieces)
            else [[]] * count
            for pieces, side in zip(stored, work.sides, strict=True)
        ]
        tasks = [task for parts in zip(*divided, strict=True) for task in _tasks(work, parts)]
        return tasks or [outputs.no_rows(work.schema)]

    def _has_no_rows_or_schema(self, stored: Sequence[Sequence[Piece]]) -> bool:
        """A schema of only the keys would make later operators miss that side's other columns."""
        kind = KINDS[self.kind]
        keeps = kind.left, kind.right
        return any(
            not common_schema(stored[side])
            and (kind.pairs or keeps[side] is not Keep.NONE)
            and not (keeps[1 - side] is Keep.UNMATCHED and count_rows(stored[1 - side]))
            for side in (LEFT, RIGHT)
        )

    def _presumed(
        self, side: int, plan: Node, others: Sequence[Piece], submitter: Submitter
    ) -> list[Piece]:
        """An empty block for a side of an outer join whose function no row has reached."""
        from sunglint.data._methods.presumed_schema import presumed_schema  # It runs plans.

        keys, taken = self.on[side], {name for each in others for name in each.schema.names}
        schema = presumed_schema(plan, submitter.context, submitter.capacity.lent_cpus)
        if schema is None:
            return []
        logger.warning(
            "join: no row reached a function of the %s dataset, so it is presumed to keep its "
            "columns. Any that it would add are missing from the result.",
            ("left", "right")[side],
        )
        # A guess must not cause an error, so a name that would clash is left out.
        fields = [f for f in schema if f.name in keys or any(self.suffixes) or f.name not in taken]
        fields += [pa.field(key, pa.null()) for key in keys if key not in schema.names]
        block = pa.Table.from_batches([], pa.schema(fields))
        return [Piece(submitter.put(block), 0, *BlockInfo.of(block))]

    def _planned(self, stored: Sequence[Sequence[Piece]], most_bytes: int) -> _Work:
        schemas = []
        for pieces, keys, side in zip(stored, self.on, ("left", "right"), strict=True):
            # A function that was never called, for want of rows, leaves no schema.
            schema = common_schema(pieces) or pa.schema(dict.fromkeys(keys, pa.null()))
            schemas.append(roomy(schema))
            require_keys(schemas[-1], keys, f"join, on its {side}")
        pairs = [*zip(*self.on, strict=True), *(_oriented(pair, schemas) for pair in self.equal)]
        filled = [bool(count_rows(pieces)) for pieces in stored]
        types = [_key_type(pair, schemas, filled) for pair in pairs]
        kind = KINDS[self.kind]
        left, right = zip(*pairs, strict=True)
        sides = Side(left, kind.left), Side(right, kind.right)
        return _Work(schemas, sides, types, kind.pairs, self._outputs(schemas, types), most_bytes)

    def _outputs(self, schemas: Sequence[pa.Schema], types: Sequence[pa.DataType]) -> list[_Output]:
        kind = KINDS[self.kind]
        lefts = [_Output(each.with_nullable(True), (each.name, None)) for each in schemas[LEFT]]
        rights = [_Output(each.with_nullable(True), (None, each.name)) for each in schemas[RIGHT]]
        if not kind.pairs:
            return lefts if kind.right is Keep.NONE else rights
        left_keys, right_keys = self.on
        if self.kind == "right_outer":
            lefts = [each for each in lefts if each.field.name not in left_keys]
            kept_keys: tuple[Sequence[str], Sequence[str]] = (), right_keys
        else:
            rights = [each for each in rights if each.field.name not in right_keys]
            kept_keys = left_keys, ()
        if self.kind == "full_outer":
            for left, right, kind_of_key in zip(left_keys, right_keys, types, strict=False):
                position = schemas[LEFT].get_field_index(left)
                lefts[position] = _Output(pa.field(left, kind_of_key), (left, right))
        return self._told_apart(lefts, rights, kept_keys)

    def _told_apart(
        self, lefts: list[_Output], rights: list[_Output], keys: Sequence[Sequence[str]]
    ) -> list[_Output]:
        shared = {each.field.name for each in lefts} & {each.field.name for each in rights}
        if shared and not any(self.suffixes):
            raise ValueError(
                f"join: both datasets have the columns {sorted(shared)}. Pass left_suffix or "
                "right_suffix, or rename them."
            )
        named = []
        for side, columns in enumerate((lefts, rights)):
            for field, origins in columns:
                name = field.name
                if name in shared and name not in keys[side]:
                    # The other side's key keeps its name, so this column must give way.
                    spare = _SPARE_SUFFIXES[side] if name in keys[1 - side] else ""
                    name += self.suffixes[side] or spare
                named.append(_Output(field.with_name(name), origins))
        name, times = Counter(each.field.name for each in named).most_common(1)[0]
        if times > 1:
            raise ValueError(
                f"join: with left_suffix={self.suffixes[LEFT]!r} and right_suffix="
                f"{self.suffixes[RIGHT]!r}, two columns would be named {name!r}. Choose others."
            )
        return named


def _oriented(pair: tuple[str, str], schemas: Sequence[pa.Schema]) -> tuple[str, str]:
    """The left's column, and then the right's."""
    homes = [[side for side in (LEFT, RIGHT) if name in schemas[side].names] for name in pair]
    if homes not in ([[LEFT], [RIGHT]], [[RIGHT], [LEFT]]):
        raise ValueError(
            f"join: the condition compares {pair[0]!r} with {pair[1]!r}. One must be a column of "
            f"only the left dataset, which has {schemas[LEFT].names}, and the other of only the "
            f"right, which has {schemas[RIGHT].names}."
        )
    left, right = pair if homes[0] == [LEFT] else pair[::-1]
    require_keys(schemas[LEFT], [left], "join")
    require_keys(schemas[RIGHT], [right], "join")
    return left, right


def _key_type(
    names: Sequence[str], schemas: Sequence[pa.Schema], filled: Sequence[bool]
) -> pa.DataType:
    left, right = (plain_type(s.field(name).type) for s, name in zip(schemas, names, strict=True))
    if not all(filled):  # An empty side's types may be guesses, and nothing is compared with them.
        return left if filled[LEFT] or pa.types.is_null(right) else right
    try:
        return widen(pa.schema({"key": left}), pa.schema({"key": right})).field(0).type
    except ValueError:
        raise ValueError(
            f"join: the key {names[LEFT]!r} is {left} on the left, and {names[RIGHT]!r} is {right} "
            "on the right. Cast one of them first."
        ) from None


@dataclass(frozen=True)
class _Work:
    """What a task needs, to join its blocks."""

    schemas: Sequence[pa.Schema]
    sides: tuple[Side, Side]
    types: Sequence[pa.DataType]
    pairs: bool
    columns: Sequence[_Output]
    most_bytes: int

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(each.field for each in self.columns)

    def without(self, side: int) -> _Work:
        """The same, less the rows that one side gives by themselves."""
        sides = list(self.sides)
        sides[side] = sides[side]._replace(keep=Keep.NONE)
        return replace(self, sides=(sides[LEFT], sides[RIGHT]))

    def run(self, held: int, count: int, *blocks: Block) -> Iterator[Block]:
        """The first `count` blocks are those of the side that is `held`."""
        other = 1 - held
        blocks = tuple(
            conform(block, self.schemas[held if index < count else other])
            for index, block in enumerate(blocks)
        )
        whole = concat(blocks[:count] or [pa.Table.from_batches([], self.schemas[held])])
        yield pa.Table.from_batches([], self.schema)
        for found in match(
            resize(blocks[count:], max(self.most_bytes, whole.nbytes)),
            self.sides[other],
            whole.combine_chunks(),
            self.sides[held],
            types=self.types,
            pairs=self.pairs,
            most_bytes=self.most_bytes,
        ):
            yield self._assembled(found if held == RIGHT else found[::-1])

    def _assembled(self, sides: Sequence[Block | None]) -> Block:
        rows = next(block.num_rows for block in sides if block is not None)
        arrays = []
        for field, origins in self.columns:
            found = [
                block[name]
                for block, name in zip(sides, origins, strict=True)
                if block is not None and name is not None and block[name].null_count < rows
            ]
            if None not in origins:
                found = [plain(column).cast(field.type) for column in found]
            if len(found) == 2:
                found = [pc.coalesce(*found)]
            arrays.append(found[0] if found else pa.nulls(rows, field.type))
        return pa.Table.from_arrays(arrays, schema=self.schema)


def _tasks(work: _Work, parts: Sequence[Sequence[Piece]]) -> Iterator[Partition]:
    """One task for a pair of partitions; or, where a common key has made one large, several."""
    sizes = [count_bytes(part) for part in parts]
    held = LEFT if sizes[RIGHT] > max(sizes[LEFT], work.most_bytes) else RIGHT
    other = 1 - held

    def task(work: _Work, streamed: Sequence[Piece]) -> Iterator[Partition]:
        alone = any(
            given and work.sides[side].keep is not Keep.NONE
            for side, given in ((held, parts[held]), (other, streamed))
        )
        if alone or (work.pairs and parts[held] and streamed):
            read = functools.partial(work.run, held, len(parts[held]))
            yield Partition(read, inputs=[*parts[held], *streamed])

    if sizes[other] <= 2 * work.most_bytes:
        yield from task(work, parts[other])
        return
    for run in runs(parts[other], max(work.most_bytes, sizes[held])):
        yield from task(work.without(held), run)
    # Whether a held row has a partner is known only to a task that sees every key.
    yield from task(replace(work.without(other), pairs=False), parts[other])
