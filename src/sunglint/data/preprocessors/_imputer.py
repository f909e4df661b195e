"""The preprocessor that fills in missing values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sunglint.data._aggregation.reducer import Reducer
from sunglint.data._blocks.block import Block
from sunglint.data.aggregate import Mean
from sunglint.data.preprocessors._base import ColumnPreprocessor, with_columns
from sunglint.data.preprocessors._encoders import CategoryTally, most_frequent

_STRATEGIES = ("mean", "most_frequent", "constant")


class SimpleImputer(ColumnPreprocessor):
    """Replaces null and NaN with the "mean", the "most_frequent" value, or a "constant".

    Of equally frequent values the least is taken. A column that a batch lacks is added.
    """

    def __init__(
        self,
        columns: Sequence[str],
        strategy: str = "mean",
        fill_value: Any = None,
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {_STRATEGIES}, not {strategy!r}.")
        if strategy == "constant" and fill_value is None:
            raise ValueError('The strategy "constant" needs a fill_value.')
        self.strategy, self.fill_value = strategy, fill_value
        self._is_fittable = strategy != "constant"

    def _reducers(self) -> list[Reducer]:
        if self.strategy == "mean":
            return [Mean(name)._reducer() for name in self.columns]
        return [
            CategoryTally(f"most_frequent({name})", name, ignore_nulls=True)
            for name in self.columns
        ]

    def _learn(self, results: dict[str, Any]) -> dict[str, Any]:
        if self.strategy == "mean":
            return results
        return {name: next(iter(most_frequent(tally, 1)), None) for name, tally in results.items()}

    def _inputs(self, table: Block) -> list[pa.Array]:
        absent = [name for name in self.columns if name not in table.column_names]
        return super()._inputs(with_columns(table, dict.fromkeys(absent, pa.nulls(len(table)))))

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        fill = self.stats_[f"{self.strategy}({name})"] if self._is_fittable else self.fill_value
        if fill is None:
            raise ValueError(
                f"SimpleImputer has nothing to fill the column {name!r} with, as it had no values "
                'when fitted. Use strategy="constant" for it.'
            )
        filler, absent = pa.scalar(fill), values.is_null(nan_is_null=True)
        if absent.true_count == len(values) and not _alike(values.type, filler.type):
            return pa.repeat(filler, len(values))  # With no value, its type was a guess.
        if pa.types.is_floating(filler.type) and not pa.types.is_floating(values.type):
            self._require_numbers(name, values.type)
            values = values.cast(pa.float64(), safe=False)
        try:
            return pc.if_else(absent, pa.scalar(fill, values.type), values)
        except (ValueError, TypeError, OverflowError):
            raise ValueError(
                f"SimpleImputer cannot put {fill!r} in the column {name!r}, which is {values.type}."
            ) from None


def _alike(column: pa.DataType, filler: pa.DataType) -> bool:
    """Whether the column's type may stand, though it holds no value."""
    if pa.types.is_floating(column):
        return bool(pa.types.is_floating(filler) or pa.types.is_integer(filler))
    return not pa.types.is_null(column)
