"""The aggregations that `Dataset.aggregate` and `GroupedData.aggregate` take.

Each built-in one names its result as in `sum(x)`, unless it is given an `alias_name`. Where it
ignores nulls it ignores NaN too.
"""

from __future__ import annotations

import abc
import functools
import numbers
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from sunglint.data._aggregation import holistic, statistics
from sunglint.data._aggregation.custom import Custom
from sunglint.data._aggregation.partials import Aggregation
from sunglint.data._aggregation.reducer import Reducer, RowCount, ValueCount
from sunglint.data._arguments import refuse
from sunglint.data._blocks.batches import to_block, to_rows
from sunglint.data._blocks.block import Block

__all__ = [
    "AbsMax",
    "AggregateFn",
    "AggregateFnV2",
    "AsList",
    "Count",
    "CountDistinct",
    "Max",
    "Mean",
    "Min",
    "Quantile",
    "Std",
    "Sum",
    "Unique",
    "ValueCounter",
]

_Accumulator = TypeVar("_Accumulator")
_Result = TypeVar("_Result")


class AggregateFn:
    """An aggregation made of functions.

    `init(key)` gives a fresh accumulator, for each block that has rows of the group. One of
    `accumulate_row(accumulator, row)` and `accumulate_block(accumulator, table)` adds rows to it.
    `merge(earlier, later)` joins two, and `finalize(accumulator)` gives the result.
    """

    def __init__(
        self,
        init: Callable[[Any], Any],
        merge: Callable[[Any, Any], Any],
        name: str,
        accumulate_row: Callable[[Any, dict[str, Any]], Any] | None = None,
        accumulate_block: Callable[[Any, Block], Any] | None = None,
        finalize: Callable[[Any], Any] | None = None,
    ) -> None:
        if (accumulate_row is None) == (accumulate_block is None):
            raise ValueError("Give exactly one of accumulate_row and accumulate_block.")
        if not isinstance(name, str):
            raise TypeError(f"An aggregation's name must be a str, not {name!r}.")
        self.name, self.init, self.merge = name, init, merge
        self.accumulate_block = accumulate_block or functools.partial(_row_by_row, accumulate_row)
        self.finalize: Callable[[Any], Any] = finalize or _unchanged

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _reducer(self) -> Reducer:
        return Custom(self.name, self)


def _row_by_row(accumulate: Any, accumulator: Any, block: Block) -> Any:
    return functools.reduce(accumulate, to_rows(block), accumulator)


def _unchanged(accumulator: Any) -> Any:
    return accumulator


class AggregateFnV2(AggregateFn, abc.ABC, Generic[_Accumulator, _Result]):
    """An aggregation to subclass: define `aggregate_block`, `combine` and perhaps `finalize`.

    A null accumulator (None or NaN) is never passed to them. It is skipped with `ignore_nulls`,
    and otherwise it is the group's result.
    """

    def __init__(
        self,
        name: str,
        zero_factory: Callable[[], _Accumulator],
        *,
        on: str | None,
        ignore_nulls: bool,
    ) -> None:
        if not name:
            raise ValueError(f"An aggregation's name must be a str with some text, not {name!r}.")
        self._target_col_name, self._ignore_nulls = on, ignore_nulls
        self._zero_factory = zero_factory
        super().__init__(
            self._zero,
            self._merge_unless_null,
            name,
            accumulate_block=self._accumulate,
            finalize=self._finalize_unless_null,
        )

    def get_target_column(self) -> str | None:
        """The column that was given as `on`."""
        return self._target_col_name

    def get_agg_name(self) -> str:
        """The name without its brackets: `sum` for `sum(x)`."""
        return self.name.partition("(")[0] or self.name

    @abc.abstractmethod
    def aggregate_block(self, block: Block) -> _Accumulator:
        """The accumulator for some rows of one group, which come as an Arrow table."""

    @abc.abstractmethod
    def combine(self, current_accumulator: _Accumulator, new: _Accumulator) -> _Accumulator:
        """The accumulator for the rows of both."""

    def finalize(self, accumulator: _Accumulator) -> Any:
        """The group's result. By default, its accumulator."""
        return accumulator

    def _zero(self, key: Any) -> Any:
        return None if self._ignore_nulls else self._zero_factory()

    def _accumulate(self, zero: Any, block: Block) -> Any:
        accumulator = self.aggregate_block(block)
        return None if self._ignore_nulls and _is_null(accumulator) else accumulator

    def _merge_unless_null(self, earlier: Any, later: Any) -> Any:
        for one, other in ((earlier, later), (later, earlier)):
            if _is_null(one):
                return other if self._ignore_nulls else one
        return self.combine(earlier, later)

    def _finalize_unless_null(self, accumulator: Any) -> Any:
        # The instance's own `finalize` is this method.
        return accumulator if _is_null(accumulator) else type(self).finalize(self, accumulator)


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, numbers.Real) and value != value)


class _BuiltIn(AggregateFnV2[Block, Any]):
    """Its three methods serve code that wraps or overrides them. A dataset uses its reducer."""

    def __init__(self, reducer: Reducer, on: str | None, ignore_nulls: bool) -> None:
        self._alone = Aggregation((), (reducer,))
        super().__init__(reducer.name, self._no_rows, on=on, ignore_nulls=ignore_nulls)

    def aggregate_block(self, block: Block) -> Block:
        return self._alone.partial(to_block(block))

    def combine(self, current_accumulator: Block, new: Block) -> Block:
        return self._alone.merge([current_accumulator, new])

    def finalize(self, accumulator: Block) -> Any:
        return self._alone.values([accumulator])[0]

    def _no_rows(self) -> Block:
        return self._alone.partial(to_block({}))

    def _reducer(self) -> Reducer:
        methods = ("aggregate_block", "combine", "finalize")
        if any(getattr(type(self), name) is not getattr(_BuiltIn, name) for name in methods):
            return super()._reducer()
        return self._alone.reducers[0]


def _about(label: str, on: str | None, alias_name: str | None) -> tuple[str, str]:
    """The result's name, and the column."""
    if not isinstance(on, str):
        raise ValueError(f"{label} needs the name of one column, such as on='price', not {on!r}.")
    return alias_name or f"{label}({on})", on


class Count(_BuiltIn):
    """The number of rows; or with `on` and `ignore_nulls`, of those that have a value there."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = False, alias_name: str | None = None
    ) -> None:
        reducer: Reducer = RowCount(alias_name or "count()")
        if on is not None:
            reducer = ValueCount(*_about("count", on, alias_name), ignore_nulls)
        super().__init__(reducer, on, ignore_nulls)


class Sum(_BuiltIn):
    """Exact for integers: a column of sums that int64 cannot hold is `decimal128(38, 0)`."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        reducer = statistics.Total(*_about("sum", on, alias_name), ignore_nulls)
        super().__init__(reducer, on, ignore_nulls)


class Min(_BuiltIn):
    """The least number, time or text."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
        zero_factory: Callable[[], Any] | None = None,
    ) -> None:
        """`zero_factory` has no effect: no starting value is needed, whatever the type."""
        reducer = statistics.Extreme(*_about("min", on, alias_name), ignore_nulls, "min")
        super().__init__(reducer, on, ignore_nulls)


class Max(_BuiltIn):
    """The greatest number, time or text."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
        zero_factory: Callable[[], Any] | None = None,
    ) -> None:
        """`zero_factory` has no effect: no starting value is needed, whatever the type."""
        reducer = statistics.Extreme(*_about("max", on, alias_name), ignore_nulls, "max")
        super().__init__(reducer, on, ignore_nulls)


class AbsMax(_BuiltIn):
    """The greatest absolute value."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
        zero_factory: Callable[[], Any] | None = None,
    ) -> None:
        """`zero_factory` has no effect: no starting value is needed, whatever the type."""
        reducer = statistics.Magnitude(*_about("abs_max", on, alias_name), ignore_nulls, "max")
        super().__init__(reducer, on, ignore_nulls)


class Mean(_BuiltIn):
    """The arithmetic mean, as a float."""

    def __init__(
        self, on: str | None = None, ignore_nulls: bool = True, alias_name: str | None = None
    ) -> None:
        reducer = statistics.Average(*_about("mean", on, alias_name), ignore_nulls)
        super().__init__(reducer, on, ignore_nulls)


class Std(_BuiltIn):
    """The standard deviation, dividing by the count less `ddof`. NaN if that is not positive."""

    def __init__(
        self,
        on: str | None = None,
        ddof: int = 1,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
    ) -> None:
        if isinstance(ddof, bool) or not isinstance(ddof, int | float):
            raise ValueError(f"ddof must be a number, not {ddof!r}.")
        reducer = statistics.Deviation(*_about("std", on, alias_name), ignore_nulls, ddof)
        super().__init__(reducer, on, ignore_nulls)


class Quantile(_BuiltIn):
    """The exact quantile, interpolated linearly. One group's values must fit in memory."""

    def __init__(
        self,
        on: str | None = None,
        q: float = 0.5,
        ignore_nulls: bool = True,
        alias_name: str | None = None,
    ) -> None:
        if not 0 <= q <= 1:
            raise ValueError(f"q must be between 0 and 1, not {q!r}.")
        reducer = holistic.Percentile(*_about("quantile", on, alias_name), ignore_nulls, q)
        super().__init__(reducer, on, ignore_nulls)


class AsList(_BuiltIn):
    """The values, in the order of their rows."""

    def __init__(self, on: str, alias_name: str | None = None, ignore_nulls: bool = False) -> None:
        reducer = holistic.Listing(*_about("list", on, alias_name), ignore_nulls)
        super().__init__(reducer, on, ignore_nulls)


class Unique(_BuiltIn):
    """The distinct values, in order of first appearance. `encode_lists` takes lists' items."""

    def __init__(
        self,
        on: str | None = None,
        ignore_nulls: bool = False,
        alias_name: str | None = None,
        encode_lists: bool | str | None = None,
    ) -> None:
        if encode_lists not in (True, "FLATTEN"):
            refuse("Unique", encode_lists=encode_lists)
        about = _about("unique", on, alias_name)
        reducer = holistic.Distinct(*about, ignore_nulls, flatten=bool(encode_lists))
        super().__init__(reducer, on, ignore_nulls)


class CountDistinct(_BuiltIn):
    """The exact number of distinct values."""

    def __init__(self, on: str, ignore_nulls: bool = True, alias_name: str | None = None) -> None:
        reducer = holistic.DistinctCount(*_about("count_distinct", on, alias_name), ignore_nulls)
        super().__init__(reducer, on, ignore_nulls)


class ValueCounter(_BuiltIn):
    """How often each value appears, null among them: `{"values": [...], "counts": [...]}`."""

    def __init__(self, on: str, alias_name: str | None = None) -> None:
        reducer = holistic.Tally(*_about("value_counter", on, alias_name), ignore_nulls=False)
        super().__init__(reducer, on, ignore_nulls=False)
