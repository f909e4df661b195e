"""The steps that filter by, compute, select and rename columns."""

from __future__ import annotations

import abc
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from sunglint.data._blocks.block import Block
from sunglint.data._expressions.analysis import can_fail, columns_of, conjuncts, renamed
from sunglint.data._expressions.evaluation import evaluate, holds, require_columns
from sunglint.data._expressions.expr import Expr
from sunglint.data._expressions.udf import construct_instances
from sunglint.data._plan.step import Columns, Step

if TYPE_CHECKING:
    from sunglint.data.context import DataContext


class _ColumnStep(Step):
    """Changes each block by itself. Empty ones too, so that the schema is right without rows."""

    @abc.abstractmethod
    def change(self, block: Block) -> Block: ...

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        for block in blocks:
            # With neither rows nor columns, it says only that the schema is unknown.
            yield self.change(block) if block.num_rows or block.num_columns else block

    @property
    def keeps_rows(self) -> bool:
        return True

    @property
    def is_pure(self) -> bool:
        return True


class _Test(_ColumnStep):
    @property
    def keeps_rows(self) -> bool:
        return False

    def before(self, condition: Expr) -> Expr:
        return condition


def _passing(block: Block, mask: pa.Array | pa.ChunkedArray) -> Block:
    return block if pc.all(mask, skip_nulls=False, min_count=0).as_py() else block.filter(mask)


@dataclass(frozen=True, eq=False)
class Filter(_Test):
    condition: Expr

    @property
    def name(self) -> str:
        return f"Filter({self.condition!r})"

    @functools.cached_property
    def is_pure(self) -> bool:
        return not can_fail(self.condition)

    @property
    def conditions(self) -> tuple[Expr, ...]:
        # Were rows dropped early by one part, an error in another part might never be raised.
        return tuple(conjuncts(self.condition)) if self.is_pure else ()

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted | columns_of(self.condition)

    def started(self) -> Filter:
        construct_instances(self.condition)
        return self

    def change(self, block: Block) -> Block:
        return _passing(block, holds(self.condition, block))


@dataclass(frozen=True, eq=False)
class Prefilter(_Test):
    """Drops rows that a later filter would. What it cannot test, it leaves to that filter."""

    tests: tuple[Expr, ...]

    @property
    def name(self) -> str:
        return f"Prefilter({', '.join(map(repr, self.tests))})"

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted | columns_of(*self.tests)

    def change(self, block: Block) -> Block:
        for test in self.tests:
            try:
                mask = holds(test, block)
            except (ValueError, TypeError):
                continue
            block = _passing(block, mask)
        return block


@dataclass(frozen=True, eq=False)
class WithColumns(_ColumnStep):
    """Each expression sees the input, and not what the others assign."""

    assigned: Mapping[str, Expr]

    @property
    def name(self) -> str:
        return f"WithColumns({_listed(self.assigned)})"

    @functools.cached_property
    def is_pure(self) -> bool:
        return not any(map(can_fail, self.assigned.values()))

    def needs(self, wanted: Columns) -> Columns:
        # Even an unwanted column is computed, as that may raise.
        used = columns_of(*self.assigned.values())
        return None if wanted is None else wanted.difference(self.assigned) | used

    def before(self, condition: Expr) -> Expr | None:
        return condition if columns_of(condition).isdisjoint(self.assigned) else None

    def started(self) -> WithColumns:
        construct_instances(*self.assigned.values())
        return self

    def change(self, block: Block) -> Block:
        computed = {name: evaluate(each, block) for name, each in self.assigned.items()}
        for name, column in computed.items():
            block = with_column(block, name, column)
        return block


def with_column(block: Block, name: str, column: pa.Array | pa.ChunkedArray) -> Block:
    """Replace a column where it is, or else add it last."""
    position = block.schema.get_field_index(name)
    if position < 0:
        return block.append_column(name, column)
    return block.set_column(position, name, column)


@dataclass(frozen=True, eq=False)
class Select(_ColumnStep):
    columns: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"Select({_listed(self.columns)})"

    def needs(self, wanted: Columns) -> Columns:
        return frozenset(self.columns) if wanted is None else wanted.intersection(self.columns)

    def before(self, condition: Expr) -> Expr | None:
        return condition if columns_of(condition).issubset(self.columns) else None

    def change(self, block: Block) -> Block:
        require_columns(block.column_names, self.columns)
        return block.select(self.columns)


@dataclass(frozen=True, eq=False)
class Drop(_ColumnStep):
    columns: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"Drop({_listed(self.columns)})"

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted.difference(self.columns)

    def before(self, condition: Expr) -> Expr | None:
        return condition if columns_of(condition).isdisjoint(self.columns) else None

    def change(self, block: Block) -> Block:
        require_columns(block.column_names, self.columns)
        if block.num_columns == len(self.columns):
            raise ValueError(f"Dropping {_listed(self.columns)} would leave no column.")
        return block.drop_columns(list(self.columns))


@dataclass(frozen=True, eq=False)
class Rename(_ColumnStep):
    names: Mapping[str, str]

    @property
    def name(self) -> str:
        return f"Rename({_listed(f'{old} to {new}' for old, new in self.names.items())})"

    @property
    def _old_names(self) -> dict[str, str]:
        return {new: old for old, new in self.names.items()}

    def needs(self, wanted: Columns) -> Columns:
        old = self._old_names
        return None if wanted is None else frozenset(old.get(name, name) for name in wanted)

    def before(self, condition: Expr) -> Expr | None:
        gone = self.names.keys() - self.names.values()
        return None if columns_of(condition) & gone else renamed(condition, self._old_names)

    def change(self, block: Block) -> Block:
        require_columns(block.column_names, self.names)
        names = [self.names.get(name, name) for name in block.column_names]
        for name, count in Counter(names).items():
            if count > 1:
                raise ValueError(
                    f"Renaming would give two columns the name {name!r}. Drop or rename the "
                    "one that has it now."
                )
        return block.rename_columns(names)


@dataclass(frozen=True, eq=False)
class RenameAll(_ColumnStep):
    """By position, so that building the dataset need not run it to learn the old names."""

    names: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"Rename({_listed(self.names)})"

    def change(self, block: Block) -> Block:
        if block.num_columns != len(self.names):
            raise ValueError(
                f"rename_columns needs a name for each of {block.column_names}, and was given "
                f"{list(self.names)}. To rename only some, pass a dict."
            )
        return block.rename_columns(self.names)


@dataclass(frozen=True, eq=False)
class Blank(_ColumnStep):
    """Puts nulls, which take no memory, in the columns that nothing will look at."""

    kept: frozenset[str]

    @property
    def name(self) -> str:
        return f"Keep({_listed(sorted(self.kept))})" if self.kept else "Count"

    def needs(self, wanted: Columns) -> Columns:
        return self.kept

    def change(self, block: Block) -> Block:
        names, nulls = block.column_names, pa.nulls(block.num_rows)
        if self.kept.issuperset(names):
            return block
        return pa.table([block[name] if name in self.kept else nulls for name in names], names)


def _listed(names: Iterable[str], most: int = 6) -> str:
    shown = list(names)
    more = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more
