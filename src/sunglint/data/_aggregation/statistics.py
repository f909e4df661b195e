"""The aggregates whose state has a fixed size: sums, means, deviations and extremes."""

from __future__ import annotations

import decimal
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sunglint.data._aggregation.groups import Groups
from sunglint.data._aggregation.reducer import State, Statistic, as_floats
from sunglint.data._exchange.keys import integers, nulls

_HALF = 32
_LOW_HALF = 2**_HALF - 1
_WIDE_INTEGER = pa.decimal128(38, 0)


@dataclass(frozen=True)
class Total(Statistic):
    """Exact for integers and decimals.

    Integers add up in `high * 2**32 + low`, floats in `float` and decimals in `decimal`. Blocks may
    differ in type, so a state has all four; those not in use have the null type and take no room.
    """

    def _partial(self, values: pa.Array, groups: Groups) -> State:
        kind = values.type
        self.require_numbers(kind)
        state = dict.fromkeys(("high", "low", "float", "decimal"), pa.nulls(groups.count))
        if pa.types.is_floating(kind):
            state["float"] = pa.array(groups.sums(as_floats(values)))
        elif pa.types.is_decimal(kind):
            # Twenty more digits hold the sum of any number of rows.
            wide = pa.decimal256(min(kind.precision + 20, 76), kind.scale)
            state["decimal"] = _decimal_sums(values.cast(wide), groups)
        elif not pa.types.is_null(kind):
            state |= _integer_sums(_whole(values), groups)
        return state

    def _merge(self, state: State, groups: Groups) -> State:
        merged = dict.fromkeys(("high", "low", "float", "decimal"), pa.nulls(groups.count))
        if _used(state["low"]):
            merged |= _carried(*(groups.sums(_whole(state[half])) for half in ("high", "low")))
        if _used(state["float"]):
            merged["float"] = pa.array(groups.sums(as_floats(state["float"].fill_null(0))))
        if _used(state["decimal"]):
            merged["decimal"] = _decimal_sums(state["decimal"], groups)
        return merged

    def _final(self, state: State) -> pa.Array:
        if _used(state["float"]):
            return pa.array(_rounded_total(state))
        if not _used(state["low"]):
            return _narrowed(state["decimal"]) if _used(state["decimal"]) else state["low"]
        whole = _joined(_whole(state["high"]), _whole(state["low"]))
        if not _used(state["decimal"]):
            return whole
        exact = pa.decimal256(74, state["decimal"].type.scale)
        return _narrowed(pc.add(whole.cast(exact), state["decimal"].cast(exact).fill_null(0)))

    def value(self, state: State) -> Any:
        total = super().value(state)
        overflowed = isinstance(total, decimal.Decimal) and not _used(state["decimal"])
        return int(total) if overflowed else total


@dataclass(frozen=True)
class Average(Total):
    def _final(self, state: State) -> pa.Array:
        return pa.array(_rounded_total(state) / state["count"].to_numpy())


def _used(part: pa.Array) -> bool:
    return not pa.types.is_null(part.type)


def _whole(values: pa.Array) -> NDArray[Any]:
    found = integers(values)
    assert found is not None
    return found if found.dtype == np.uint64 else found.astype(np.int64, copy=False)


def _integer_sums(values: NDArray[Any], groups: Groups) -> State:
    largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
    if largest * len(values) < 2**63:
        return _carried(np.zeros(groups.count, np.int64), groups.sums(values.view(np.int64)))
    halves = values >> _HALF, values & _LOW_HALF
    return _carried(*(groups.sums(half.view(np.int64)) for half in halves))


def _carried(high: NDArray[np.int64], low: NDArray[np.int64]) -> State:
    return {"high": pa.array(high + (low >> _HALF)), "low": pa.array(low & _LOW_HALF)}


def _joined(high: NDArray[np.int64], low: NDArray[np.int64]) -> pa.Array:
    """As int64 if all fit, and otherwise as decimals, whose bits are those of an int128."""
    lower_word, upper_word = (high << _HALF) | low, high >> _HALF
    if np.array_equal(upper_word, lower_word >> 63):
        return pa.array(lower_word)
    words = pa.py_buffer(np.column_stack([lower_word, upper_word]))
    return pa.Array.from_buffers(_WIDE_INTEGER, len(high), [None, words])


def _rounded_total(state: State) -> NDArray[np.float64]:
    total = np.zeros(len(state["count"]))
    if _used(state["low"]):
        total += _whole(state["high"]) * float(2**_HALF) + _whole(state["low"])
    for part in (state["float"], state["decimal"]):
        if _used(part):
            total += as_floats(part.fill_null(0))
    return total


def _decimal_sums(values: pa.Array, groups: Groups) -> pa.Array:
    return _by_arrow("sum", values, groups).cast(values.type)


def _narrowed(sums: pa.Array) -> pa.Array:
    try:
        return sums.cast(pa.decimal128(38, sums.type.scale))
    except ValueError:
        return sums


def _by_arrow(function: str, values: pa.Array, groups: Groups) -> pa.Array:
    """For the types that NumPy lacks. An empty group gets a null."""
    grouped = pa.table({"group": groups.codes, "value": values}).group_by("group", False)
    found = grouped.aggregate([("value", function)])
    places = pc.index_in(np.arange(groups.count), found["group"].combine_chunks())
    return found[f"value_{function}"].take(places).combine_chunks()


@dataclass(frozen=True)
class Deviation(Statistic):
    """Keeps squared distances from the mean: a plain sum of squares would cancel to noise.

    The mean is `centre + drift`, since one float cannot tell apart the means of two blocks of
    large values that vary little.
    """

    ddof: float

    def _partial(self, values: pa.Array, groups: Groups) -> State:
        self.require_numbers(values.type)
        numbers, counts = as_floats(values), np.maximum(groups.sizes, 1)
        centre = groups.sums(numbers) / counts
        distances = numbers - centre[groups.codes]
        drift = groups.sums(distances) / counts
        distances -= drift[groups.codes]
        return _moments(centre, drift, groups.sums(distances * distances))

    def _merge(self, state: State, groups: Groups) -> State:
        weights, centres, drifts, squares = (
            state[part].to_numpy() for part in ("count", "centre", "drift", "squares")
        )
        counts = np.maximum(groups.sums(weights), 1)
        centre = groups.sums(centres * weights) / counts
        distances = np.where(weights > 0, centres - centre[groups.codes] + drifts, 0)
        drift = groups.sums(distances * weights) / counts
        distances -= drift[groups.codes]
        return _moments(centre, drift, groups.sums(squares + weights * distances * distances))

    def _final(self, state: State) -> pa.Array:
        freedom = state["count"].to_numpy() - self.ddof
        variance = np.where(freedom > 0, state["squares"].to_numpy() / freedom, np.nan)
        return pa.array(np.sqrt(variance))


def _moments(centre: NDArray[Any], drift: NDArray[Any], squares: NDArray[Any]) -> State:
    return {"centre": pa.array(centre), "drift": pa.array(drift), "squares": pa.array(squares)}


@dataclass(frozen=True)
class Extreme(Statistic):
    which: Literal["min", "max"]

    def _partial(self, values: pa.Array, groups: Groups) -> State:
        if pa.types.is_nested(values.type) or isinstance(values.type, pa.BaseExtensionType):
            raise self.wrong_type(values.type, "numbers, text or times")
        return {"value": self._pick(values, groups)}

    def _merge(self, state: State, groups: Groups) -> State:
        values = state["value"]
        if (absent := nulls(values)) is not None:
            values, groups = values.drop_null(), groups.where(~absent)
        return {"value": self._pick(values, groups)}

    def _final(self, state: State) -> pa.Array:
        return state["value"]

    def _pick(self, values: pa.Array, groups: Groups) -> pa.Array:
        kind = values.type
        if not len(values):
            return pa.nulls(groups.count, kind)
        numbers = values.to_numpy() if pa.types.is_floating(kind) else integers(values)
        if numbers is None:
            return _by_arrow(self.which, values, groups)
        better = np.minimum if self.which == "min" else np.maximum
        if groups.count == 1:
            best = better.reduce(numbers, keepdims=True)
        else:
            best = np.full(groups.count, numbers.max() if self.which == "min" else numbers.min())
            better.at(best, groups.codes, numbers)
        return pa.array(best, mask=groups.sizes == 0).cast(kind)


@dataclass(frozen=True)
class Magnitude(Extreme):
    def _partial(self, values: pa.Array, groups: Groups) -> State:
        kind = values.type
        self.require_numbers(kind)
        if pa.types.is_signed_integer(kind):
            # A signed type cannot hold the magnitude of its lowest value.
            sizes = np.abs(_whole(values))
            values = pa.array(sizes)
            if sizes.min(initial=0) < 0:
                values = values.view(pa.uint64()).cast(_WIDE_INTEGER)
        elif pa.types.is_floating(kind) or pa.types.is_decimal(kind):
            values = pc.abs(values)
        return super()._partial(values, groups)
