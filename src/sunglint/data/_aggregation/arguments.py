"""Turns the arguments of the aggregating calls into an aggregation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from sunglint.data._aggregation.partials import Aggregation
from sunglint.data._exchange.keys import key_names
from sunglint.data.aggregate import AggregateFn

if TYPE_CHECKING:
    from sunglint.data._methods.base import DatasetBase

On = str | Sequence[str] | None


def column_names(value: Any, argument: str) -> tuple[str, ...]:
    names = key_names(value, argument)
    if len(set(names)) < len(names):
        raise ValueError(f"{argument} names a column twice: {value!r}.")
    return names


def targets(dataset: DatasetBase, on: On, keys: Sequence[str] = ()) -> Sequence[str]:
    """The columns that `on` names. None means all but the keys, which may take a look at them."""
    if on is not None:
        return column_names(on, "on")
    if (schema := dataset._schema(0)) is None:
        return []
    if not (names := [name for name in schema.names if name not in keys]):
        raise ValueError("There is no column to aggregate but the keys. Name one with on=.")
    return names


def require_some(aggs: Sequence[AggregateFn]) -> Sequence[AggregateFn]:
    if not aggs:
        raise ValueError("aggregate needs at least one aggregation, such as Sum('price').")
    return aggs


def aggregation(keys: tuple[str, ...], aggs: Sequence[AggregateFn]) -> Aggregation:
    """A name that is taken gets a number, as in `sum(x)_2`."""
    taken, reducers = set(keys), []
    for agg in aggs:
        if not isinstance(agg, AggregateFn):
            raise TypeError(
                f"aggregate takes aggregations, such as Sum('price') from sunglint.data.aggregate, "
                f"each as an argument of its own. It was given {agg!r}."
            )
        name, number = agg.name, 1
        while name in taken:
            number += 1
            name = f"{agg.name}_{number}"
        taken.add(name)
        reducers.append(replace(agg._reducer(), name=name))
    return Aggregation(keys, tuple(reducers))
