"""What a plan tells a source about the columns and rows that it will go on to use.

It is advice: the steps that select and filter stay in the plan. A source keeps the name of every
column, and puts nulls, which take no memory, in those that it does not read. So whatever depends
on names, from the order of columns to an error's "did you mean", is the same with or without it.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from sunglint.data._expressions.analysis import columns_of
from sunglint.data._expressions.evaluation import holds
from sunglint.data._expressions.expr import Call, Column, Expr, Literal, fold
from sunglint.data._plan.step import Columns

Mask = npt.NDArray[np.bool_]

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "=="}
_REFUTATIONS = {"<": (operator.ge, "low"), "<=": (operator.gt, "low")}
_REFUTATIONS |= {">": (operator.le, "high"), ">=": (operator.lt, "high")}
_MOST_CHOICES = 100
"""Of an `is_in` with more, only the least and the greatest are compared."""
_UNUSABLE = (ValueError, TypeError, OverflowError, pa.ArrowException)


class Bounds(NamedTuple):
    """What is known of a column in a part of a source. NaNs may lie outside the bounds."""

    low: Any = None
    high: Any = None
    nulls: bool = True
    """Whether it may hold a null."""
    exact: bool = False

    @classmethod
    def exactly(cls, value: Any) -> Bounds:
        """Every row has this value, as under a partition's folder."""
        return cls(value, value, value is None, exact=True)


@dataclass(frozen=True, eq=False)
class Pushdown:
    columns: Columns = None
    """Those whose values are used. It may name some that the source lacks."""
    conditions: tuple[Expr, ...] = ()
    """A row that fails any of these is not used."""

    def __and__(self, other: Pushdown) -> Pushdown:
        given = [each.columns for each in (self, other) if each.columns is not None]
        conditions = {id(each): each for each in (*self.conditions, *other.conditions)}
        return Pushdown(given[0] & given[-1] if given else None, tuple(conditions.values()))

    def reads(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def blanked(self, schema: pa.Schema) -> pa.Schema:
        """The schema of blocks in which only the used columns were read."""
        return pa.schema(f if self.reads(f.name) else pa.field(f.name, pa.null()) for f in schema)

    @property
    def tested(self) -> frozenset[str]:
        """The columns whose bounds are of use to `may_match`."""
        return columns_of(*self.conditions)

    def may_match(self, schema: pa.Schema, parts: Sequence[Mapping[str, Bounds]]) -> list[bool]:
        """For each part, False if it is certain that none of its rows is used."""
        knowledge = _Knowledge(schema, parts)
        excluded = knowledge.nothing
        for condition in self.conditions:
            excluded = excluded | fold(condition, knowledge.excludes)
        return [not each for each in excluded.tolist()]


class _Knowledge:
    """Finds the parts in which a condition is never true, with the kernels that a filter uses."""

    def __init__(self, schema: pa.Schema, parts: Sequence[Mapping[str, Bounds]]) -> None:
        self._schema = schema
        self._parts = parts
        self.nothing: Mask = np.zeros(len(parts), bool)

    def excludes(self, node: Expr, operands: list[Mask]) -> Mask:
        name = node.function.name if isinstance(node, Call) else None
        if name == "&":
            return operands[0] | operands[1]
        if name == "|":
            return operands[0] & operands[1]
        try:
            return self._by_constants(node) | self._by_bounds(name, node._operands)
        except _UNUSABLE:
            return self.nothing  # If the condition is at fault, its filter will say so.

    def _by_constants(self, condition: Expr) -> Mask:
        names = sorted(columns_of(condition))
        exact = np.array([[each.exact for each in self._bounds(name)] for name in names], bool)
        if not exact.any():
            return self.nothing
        certain: Mask = np.logical_and.reduce(exact)
        return certain & ~self._true(condition, names, "low")

    def _by_bounds(self, name: str | None, operands: Sequence[Expr]) -> Mask:
        match name, operands:
            case "is_null", [Column(column)]:
                return np.array([not each.nulls for each in self._bounds(column)], bool)
            case "is_in", [Column() as column, Literal(pa.ListScalar() as choices)]:
                return self._holds_none_of(column, choices.values)
            case str(), [Column() as column, Literal() as value] if name in _MIRRORED:
                return self._refutes(column, name, value)
            case str(), [Literal() as value, Column() as column] if name in _MIRRORED:
                return self._refutes(column, _MIRRORED[name], value)
        return self.nothing

    def _refutes(self, column: Column, symbol: str, value: Literal) -> Mask:
        if symbol == "==":
            return self._refutes(column, "<=", value) | self._refutes(column, ">=", value)
        opposite, end = _REFUTATIONS[symbol]
        return self._true(opposite(column, value), [column.column], end)

    def _holds_none_of(self, column: Column, choices: pa.Array) -> Mask:
        # is_in finds nulls and NaNs, which have no bounds, and converts to the column's type.
        if not len(choices) or choices.is_null(nan_is_null=True).true_count:
            return self.nothing
        choices = choices.cast(self._type(column.column)).sort()
        if len(choices) > _MOST_CHOICES:
            below = self._refutes(column, ">=", Literal(choices[0]))
            return below | self._refutes(column, "<=", Literal(choices[-1]))
        refuted = [self._refutes(column, "==", Literal(choice)) for choice in choices]
        return np.logical_and.reduce(refuted)  # type: ignore[no-any-return]

    def _true(self, condition: Expr, names: Sequence[str], end: str) -> Mask:
        """Where a condition holds of one end of the columns' bounds."""
        ends = {
            name: pa.array([getattr(each, end) for each in self._bounds(name)], self._type(name))
            for name in names
        }
        return np.asarray(holds(condition, pa.table(ends)).fill_null(False), bool)

    def _bounds(self, name: str) -> list[Bounds]:
        unknown = Bounds()
        return [part.get(name, unknown) for part in self._parts]

    def _type(self, name: str) -> pa.DataType:
        if name not in self._schema.names:
            raise ValueError(name)
        found = self._schema.field(name).type
        return found.value_type if pa.types.is_dictionary(found) else found
