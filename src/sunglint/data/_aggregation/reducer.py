"""What computes one aggregate, for all of a block's groups at once."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sunglint.data._aggregation.groups import Groups
from sunglint.data._blocks.batches import to_rows
from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import nulls, plain
from sunglint.data._plan.step import Columns

State = dict[str, pa.Array]
"""What is known of some rows of each group: named columns, with a row for each group."""


@dataclass(frozen=True)
class Reducer(abc.ABC):
    name: str

    @property
    @abc.abstractmethod
    def needs(self) -> Columns: ...

    @abc.abstractmethod
    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State: ...

    @abc.abstractmethod
    def merge(self, state: State, groups: Groups) -> State:
        """Join the rows of `state` that are about the same group, earlier ones first."""

    @abc.abstractmethod
    def final(self, state: State) -> pa.Array: ...

    def value(self, state: State) -> Any:
        """The result of a state with one row, in Python's terms."""
        return to_rows(pa.table({"result": self.final(state)}))[0]["result"]


@dataclass(frozen=True)
class RowCount(Reducer):
    @property
    def needs(self) -> Columns:
        return frozenset()

    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        return {"count": pa.array(groups.sizes)}

    def merge(self, state: State, groups: Groups) -> State:
        return {"count": added(state["count"], groups)}

    def final(self, state: State) -> pa.Array:
        return state["count"]


@dataclass(frozen=True)
class ColumnReducer(Reducer):
    on: str
    ignore_nulls: bool

    @property
    def needs(self) -> Columns:
        return frozenset([self.on])

    def wrong_type(self, kind: pa.DataType, wanted: str) -> ValueError:
        return ValueError(
            f"{self.name} needs {wanted}, and the column {self.on!r} is {kind}. "
            "Cast it, or name other columns with on=."
        )

    def require_numbers(self, kind: pa.DataType) -> None:
        if not is_number(kind):
            raise self.wrong_type(kind, "numbers")


@dataclass(frozen=True)
class ValueCount(ColumnReducer):
    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        if self.ignore_nulls and (absent := missing(plain(block[self.on]))) is not None:
            groups = groups.where(~absent)
        return {"count": pa.array(groups.sizes)}

    def merge(self, state: State, groups: Groups) -> State:
        return {"count": added(state["count"], groups)}

    def final(self, state: State) -> pa.Array:
        return state["count"]


@dataclass(frozen=True)
class Statistic(ColumnReducer):
    """It is null for a group with no value; and for one with a null or a NaN, unless ignored.

    Its state always has `count`, the number of values.
    """

    @abc.abstractmethod
    def _partial(self, values: pa.Array, groups: Groups) -> State:
        """No value is missing, and a group may be empty."""

    @abc.abstractmethod
    def _merge(self, state: State, groups: Groups) -> State: ...

    @abc.abstractmethod
    def _final(self, state: State) -> pa.Array: ...

    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        values, present = without_missing(plain(block[self.on]), groups)
        state = {"count": pa.array(present.sizes)}
        if not self.ignore_nulls:
            state["missing"] = pa.array(groups.sizes - present.sizes)
        with np.errstate(all="ignore"):
            return state | self._partial(values, present)

    def merge(self, state: State, groups: Groups) -> State:
        counts = {
            part: added(state[part], groups) for part in ("count", "missing") if part in state
        }
        with np.errstate(all="ignore"):
            return counts | self._merge(state, groups)

    def final(self, state: State) -> pa.Array:
        with np.errstate(all="ignore"):
            result = self._final(state)
        void = state["count"].to_numpy() == 0
        if not self.ignore_nulls:
            void |= state["missing"].to_numpy() > 0
        return result.take(pa.array(np.arange(len(void)), mask=void)) if void.any() else result


def is_number(kind: pa.DataType) -> bool:
    """Bools count, and so does a column of nothing but nulls."""
    types = pa.types
    checks = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return types.is_null(kind) or any(check(kind) for check in checks)


def missing(values: pa.Array) -> NDArray[np.bool_] | None:
    """Where the nulls and NaNs are, if there are any."""
    if not pa.types.is_floating(values.type):
        return nulls(values)
    absent: NDArray[np.bool_] = np.isnan(values.to_numpy(zero_copy_only=False))
    return absent if absent.any() else None


def without_missing(values: pa.Array, groups: Groups) -> tuple[pa.Array, Groups]:
    if (absent := missing(values)) is None:
        return values, groups
    return values.filter(~absent), groups.where(~absent)


def as_floats(values: pa.Array) -> NDArray[np.float64]:
    """A null becomes NaN."""
    if values.type != pa.float64():
        values = pc.cast(values, pa.float64(), safe=False)
    return values.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def added(counts: pa.Array, groups: Groups) -> pa.Array:
    return pa.array(groups.sums(counts.to_numpy()))
