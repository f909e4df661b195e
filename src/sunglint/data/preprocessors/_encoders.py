"""The preprocessors that turn categories into numbers. Categories are numbered in sorted order."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sunglint.data._aggregation.groups import Groups
from sunglint.data._aggregation.holistic import Tally, flattened, hashable, vectors_as_lists
from sunglint.data._aggregation.reducer import Reducer, State, missing
from sunglint.data._arguments import whole_number
from sunglint.data._blocks.block import Block
from sunglint.data._blocks.python_objects import is_object
from sunglint.data._blocks.tensors import is_list, is_tensor
from sunglint.data._exchange.keys import canonical, plain, require_columns
from sunglint.data.preprocessors._base import ColumnPreprocessor, with_columns

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


@dataclass(frozen=True)
class CategoryTally(Tally):
    """For values that can be put in order, and looked up in a column."""

    def partial(self, block: Block, groups: Groups, keys: Sequence[pa.Array]) -> State:
        kind = vectors_as_lists(plain(block[self.on])).type
        if is_object(kind) or is_tensor(kind):
            raise ValueError(
                f"The column {self.on!r} is {kind}, and categories must be numbers, text or times "
                "of one type, or lists of them. Convert it first."
            )
        return super().partial(block, groups, keys)


class _Encoder(ColumnPreprocessor):
    """`stats_["unique_values(x)"]` maps each category of the column `x` to its number."""

    _flattens = False

    def _reducers(self) -> list[Reducer]:
        return [
            CategoryTally(
                f"unique_values({name})", name, ignore_nulls=False, flatten=self._flattens
            )
            for name in self.columns
        ]

    def _learn(self, results: dict[str, Any]) -> dict[str, Any]:
        stats = {}
        for name, (statistic, tally) in zip(self.columns, results.items(), strict=True):
            if any(value is None or value != value for value in tally["values"]):
                raise self._has_nulls(name)
            kept = sorted(most_frequent(tally, self._limit(name)))
            stats[statistic] = {value: number for number, value in enumerate(kept)}
        return stats

    def _inputs(self, table: Block) -> list[pa.Array]:
        return [vectors_as_lists(values) for values in super()._inputs(table)]

    def _limit(self, name: str) -> int | None:
        return None

    def _categories(self, name: str) -> list[Any]:
        numbers = self.stats_[f"unique_values({name})"]
        return sorted(numbers, key=numbers.get)

    def _numbers(self, name: str, values: pa.Array) -> pa.Array:
        """Null for a category that was not seen."""
        if missing(values) is not None:
            raise self._has_nulls(name)
        return _positions(name, values, self._categories(name)).cast(pa.int64())

    def _has_nulls(self, name: str) -> ValueError:
        return ValueError(
            f"{type(self).__name__} cannot encode the column {name!r}, which has null values. "
            "Fill them first, as with SimpleImputer."
        )


def most_frequent(tally: Mapping[str, list[Any]], limit: int | None) -> list[Any]:
    """A tie goes to the lesser value, so that the order of rows does not matter."""
    values = [hashable(value) for value in tally["values"]]
    if limit is None:
        return values
    ranked = zip((-count for count in tally["counts"]), values, strict=True)
    return [value for _, value in heapq.nsmallest(limit, ranked)]


def _as_array(categories: Sequence[Any]) -> pa.Array:
    """Left to itself, Arrow cuts pandas' times to microseconds."""
    array = pa.array(categories)
    if pa.types.is_timestamp(array.type) and any(getattr(c, "nanosecond", 0) for c in categories):
        return pa.array(categories, pa.timestamp("ns", array.type.tz))
    if pa.types.is_duration(array.type) and any(getattr(c, "nanoseconds", 0) for c in categories):
        return pa.array(categories, pa.duration("ns"))
    return array


def _positions(name: str, values: pa.Array, categories: Sequence[Any]) -> pa.Array:
    if not categories or values.null_count == len(values):
        return pa.nulls(len(values), pa.int32())
    if pa.types.is_nested(values.type):
        # Arrow cannot look up lists.
        numbers = {category: number for number, category in enumerate(categories)}
        return pa.array([numbers.get(hashable(v)) for v in values.to_pylist()], pa.int32())
    known = _as_array(categories)
    try:
        schemas = [pa.schema({name: each.type}) for each in (values, known)]
        kind = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (TypeError, ValueError):
        raise ValueError(
            f"The column {name!r} is {values.type}, but its categories are {known.type}, "
            f"such as {categories[0]!r}. Cast it."
        ) from None
    return pc.index_in(canonical(values.cast(kind)), known.cast(kind))


class OrdinalEncoder(_Encoder):
    """Replaces each category with its number, or with null if it was not seen.

    In a column of lists each item is encoded; or, with `encode_lists=False`, each whole list.
    """

    def __init__(
        self,
        columns: Sequence[str],
        *,
        encode_lists: bool = True,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.encode_lists = self._flattens = encode_lists

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        if not (self.encode_lists and is_list(values.type)) or values.null_count:
            return self._numbers(name, values)
        offsets = np.append(0, values.value_lengths().to_numpy().cumsum())
        return pa.ListArray.from_arrays(offsets, self._numbers(name, values.flatten()))


class LabelEncoder(_Encoder):
    """Replaces each label with its number, or with null if it was not seen."""

    def __init__(self, label_column: str, *, output_column: str | None = None) -> None:
        super().__init__([label_column], [output_column or label_column])
        self.label_column, self.output_column = label_column, output_column or label_column

    def inverse_transform(self, ds: Dataset) -> Dataset:
        """Turn the numbers in the output column back into labels, in the label column."""
        self._require_fit("inverse_transform")
        return ds.map_batches(self._frozen("_decode"), batch_format="pyarrow")

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        return self._numbers(name, values)

    def _decode(self, table: Block) -> Block:
        require_columns(table.schema, [self.output_column], "inverse_transform")
        labels = self._categories(self.label_column)
        numbers = canonical(table[self.output_column])
        places = _positions(self.output_column, numbers, range(len(labels)))
        return with_columns(table, {self.label_column: _as_array(labels).take(places)})


class _HotEncoder(_Encoder):
    def __init__(
        self,
        columns: Sequence[str],
        *,
        max_categories: Mapping[str, int] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.max_categories = dict(max_categories or {})
        for name, limit in self.max_categories.items():
            if name not in self.columns:
                raise ValueError(f"max_categories names {name!r}, which is not in {self.columns}.")
            whole_number(limit, f"max_categories[{name!r}]")

    def _limit(self, name: str) -> int | None:
        return self.max_categories.get(name)

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        rows = Groups(np.arange(len(values)), len(values))
        if self._flattens and is_list(values.type):
            values, rows = flattened(values, rows)
        numbers = self._numbers(name, values).fill_null(-1).to_numpy()
        if not (width := len(self.stats_[f"unique_values({name})"])):
            return pa.repeat(pa.scalar([], pa.list_(pa.uint8())), rows.count)
        counts = np.zeros((rows.count, width), np.int64 if self._flattens else np.uint8)
        seen = numbers >= 0
        np.add.at(
            counts.reshape(-1), rows.codes[seen] * width + numbers[seen], counts.dtype.type(1)
        )
        return pa.FixedSizeListArray.from_arrays(counts.reshape(-1), width)


class OneHotEncoder(_HotEncoder):
    """Replaces each category with a list that has 1 in its place, or all zeros if it was not seen.

    `max_categories={"x": 10}` keeps only the ten most frequent of the column `x`.
    """


class MultiHotEncoder(_HotEncoder):
    """Replaces each list with a count of each category in it. Those not seen are left out.

    `max_categories={"x": 10}` keeps only the ten most frequent of the column `x`.
    """

    _flattens = True


class Categorizer(ColumnPreprocessor):
    """Gives columns pandas' categorical type, with the same categories in every block.

    `dtypes` may give a column's `CategoricalDtype`; `stats_` has each. Other values become null.
    """

    def __init__(
        self,
        columns: Sequence[str],
        dtypes: Mapping[str, Any] | None = None,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        self.dtypes = dict(dtypes or {})

    def _reducers(self) -> list[Reducer]:
        return [CategoryTally(name, name, True) for name in self.columns if name not in self.dtypes]

    def _learn(self, results: dict[str, Any]) -> dict[str, Any]:
        import pandas as pd

        found = {name: sorted(most_frequent(tally, None)) for name, tally in results.items()}
        return self.dtypes | {name: pd.CategoricalDtype(values) for name, values in found.items()}

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        dtype = self.stats_[name]
        categories = dtype.categories.tolist()
        places = _positions(name, values, categories)
        return pa.DictionaryArray.from_arrays(places, _as_array(categories), ordered=dtype.ordered)
