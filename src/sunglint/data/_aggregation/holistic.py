"""The aggregates that keep values: lists, distinct values and quantiles."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sunglint.data._aggregation.groups import Groups
from sunglint.data._aggregation.reducer import (
    ColumnReducer,
    State,
    Statistic,
    as_floats,
    without_missing,
)
from sunglint.data._blocks import python_objects, tensors
from sunglint.data._blocks.batches import to_rows
from sunglint.data._blocks.block import Block
from sunglint.data._blocks.columns import to_values
from sunglint.data._exchange.keys import canonical, group_codes, plain
from sunglint.data._exchange.ordering import SortKey, sort_indices


@dataclass(frozen=True)
class Listing(ColumnReducer):
    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        values = _collectable(block[self.on])
        if self.ignore_nulls:
            values, groups = without_missing(values, groups)
        return {"values": _gathered(values, groups)}

    def merge(self, state: State, groups: Groups) -> State:
        return {"values": _gathered(*flattened(state["values"], groups))}

    def final(self, state: State) -> pa.Array:
        return _readable(state["values"])


@dataclass(frozen=True)
class Tally(ColumnReducer):
    """The distinct values, in order of first appearance, and how often each appears."""

    flatten: bool = False
    """In a column of lists, count the items."""

    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        values = _collectable(block[self.on])
        if self.flatten and tensors.is_list((lists := vectors_as_lists(values)).type):
            values, groups = flattened(lists, groups)
        if self.ignore_nulls:
            values, groups = without_missing(plain(values), groups)
        return _tally(values, groups, None)

    def merge(self, state: State, groups: Groups) -> State:
        return _tally(*flattened(state["values"], groups), state["counts"].flatten().to_numpy())

    def final(self, state: State) -> pa.Array:
        tally = pa.table({"values": _readable(state["values"]), "counts": state["counts"]})
        if python_objects.is_object(tally["values"].type):
            return python_objects.from_values(to_rows(tally))
        return tally.to_struct_array().combine_chunks()


@dataclass(frozen=True)
class Distinct(Tally):
    def final(self, state: State) -> pa.Array:
        return _readable(state["values"])


@dataclass(frozen=True)
class DistinctCount(Tally):
    def final(self, state: State) -> pa.Array:
        return state["values"].value_lengths()


def _collectable(column: pa.ChunkedArray) -> pa.Array:
    """Tensors are made ragged, since another block's may have another shape."""
    values = plain(column)
    if tensors.is_fixed(values.type):
        return tensors.cast(values, tensors.RaggedTensorType(values.type.value_type))
    return values


def vectors_as_lists(values: pa.Array) -> pa.Array:
    """Tensors of one dimension become lists, and any other column stays as it is."""
    if not tensors.is_tensor(values.type):
        return values
    lists, shapes = _collectable(values).storage.flatten()
    ranks = shapes.value_lengths().filter(values.is_valid()).to_numpy()
    return lists if (ranks == 1).all() else values


def _readable(lists: pa.Array) -> pa.Array:
    """Inside a list, a tensor or a Python object would reach the user as it is stored."""
    kind = lists.type.value_type
    if not (tensors.is_tensor(kind) or python_objects.is_object(kind)):
        return lists
    offsets = np.append(0, lists.value_lengths().to_numpy().cumsum())
    if tensors.is_list((items := vectors_as_lists(lists.flatten())).type):
        return pa.LargeListArray.from_arrays(offsets, items)
    values = to_values(pa.chunked_array([items]))
    return python_objects.from_values(values[a:b] for a, b in itertools.pairwise(offsets))


def _tally(values: pa.Array, groups: Groups, weights: NDArray[np.int64] | None) -> State:
    values = canonical(values)
    key = _comparable(values)
    pairs = Groups(*group_codes([key] if groups.count == 1 else [pa.array(groups.codes), key]))
    counts = pairs.sizes if weights is None else pairs.sums(weights)
    members = pairs.members()
    owners = Groups(groups.codes[members], groups.count)
    return {
        "values": _gathered(values.take(members), owners),
        "counts": _gathered(pa.array(counts), owners),
    }


def _comparable(values: pa.Array) -> pa.Array:
    """Arrow cannot hash nested values, so those are numbered here."""
    values = getattr(values, "storage", values)
    if not pa.types.is_nested(values.type):
        return values
    numbers: dict[Hashable, int] = {}
    codes = [numbers.setdefault(hashable(value), len(numbers)) for value in values.to_pylist()]
    return pa.array(codes, pa.int64())


def hashable(value: Any) -> Any:
    """Lists become tuples, dicts become tuples of pairs, and every NaN the same object."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return tuple(map(hashable, value))
    return value if value == value else np.nan


@dataclass(frozen=True)
class Percentile(Statistic):
    """Exact, and linear between the two nearest values."""

    q: float

    def _partial(self, values: pa.Array, groups: Groups) -> State:
        self.require_numbers(values.type)
        return {"values": _gathered(pa.array(as_floats(values)), groups)}

    def _merge(self, state: State, groups: Groups) -> State:
        return {"values": _gathered(*flattened(state["values"], groups))}

    def _final(self, state: State) -> pa.Array:
        count = len(state["values"])
        values, groups = flattened(state["values"], Groups(np.arange(count), count))
        if not len(values):
            return pa.nulls(count, pa.float64())
        rows = pa.table({"group": groups.codes, "value": values})
        ordered = values.to_numpy()[sort_indices(rows, [SortKey("group"), SortKey("value")])]
        share, rank = np.modf(self.q * np.maximum(groups.sizes - 1, 0))
        places = groups.offsets()[:-1] + rank.astype(np.int64)
        below, above = (ordered.take(at, mode="clip") for at in (places, places + (share > 0)))
        return pa.array(np.where(below == above, below, below * (1 - share) + above * share))


def flattened(lists: pa.Array, groups: Groups) -> tuple[pa.Array, Groups]:
    """The lists' items and the group of each. A null list gives one null item."""
    if lists.null_count:
        lists = lists.cast(pa.large_list(lists.type.value_type))
        lists = lists.fill_null(pa.scalar([None], lists.type))
    lengths = lists.value_lengths().to_numpy()
    return lists.flatten(), Groups(np.repeat(groups.codes, lengths), groups.count)


def _gathered(values: pa.Array, groups: Groups) -> pa.Array:
    """A list of each group's values, in their order."""
    if groups.count > 1:
        values = values.take(groups.order())
    return pa.LargeListArray.from_arrays(groups.offsets(), values)
