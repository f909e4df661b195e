"""The preprocessors that shift and scale each column of numbers. Null and NaN pass through."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from sunglint.data._aggregation.reducer import Reducer
from sunglint.data._arguments import whole_number
from sunglint.data.aggregate import AbsMax, Max, Mean, Min, Std
from sunglint.data.preprocessors._base import ColumnPreprocessor
from sunglint.data.preprocessors._sketch import QuantileSketch

_ROUNDING = 10 * sys.float_info.epsilon
_POINTS_PER_PRECISION = 16
_QUANTILES = ("low_quantile", "median", "high_quantile")


class _Scaler(ColumnPreprocessor):
    _statistics: tuple[str, ...]

    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None = None) -> None:
        super().__init__(columns, output_columns)

    def _shift_and_scale(self, *statistics: float) -> tuple[float, float]:
        raise NotImplementedError

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        self._require_numbers(name, values.type)
        kind = pa.float32() if values.type == pa.float32() else pa.float64()
        statistics = [self.stats_[f"{statistic}({name})"] for statistic in self._statistics]
        if None in statistics:
            return pa.nulls(len(values), kind)
        shift, scale = self._shift_and_scale(*map(float, statistics))
        if scale <= _ROUNDING * abs(shift):
            scale = 1.0  # The column was constant, or varied by no more than rounding.
        return pc.divide(pc.subtract(values.cast(pa.float64(), safe=False), shift), scale).cast(
            kind
        )


class StandardScaler(_Scaler):
    """`(x - mean) / std`. A column that was constant is only shifted."""

    _statistics = ("mean", "std")

    def _reducers(self) -> list[Reducer]:
        return [agg._reducer() for name in self.columns for agg in (Mean(name), Std(name, ddof=0))]

    def _shift_and_scale(self, *statistics: float) -> tuple[float, float]:
        mean, std = statistics
        return mean, std


class MinMaxScaler(_Scaler):
    """`(x - min) / (max - min)`. A column that was constant is only shifted."""

    _statistics = ("min", "max")

    def _reducers(self) -> list[Reducer]:
        return [agg._reducer() for name in self.columns for agg in (Min(name), Max(name))]

    def _shift_and_scale(self, *statistics: float) -> tuple[float, float]:
        least, greatest = statistics
        return least, greatest - least


class MaxAbsScaler(_Scaler):
    """`x / max(abs(x))`. A column that was all zeros is left as it is."""

    _statistics = ("abs_max",)

    def _reducers(self) -> list[Reducer]:
        return [AbsMax(name)._reducer() for name in self.columns]

    def _shift_and_scale(self, *statistics: float) -> tuple[float, float]:
        return 0.0, statistics[0]


class RobustScaler(_Scaler):
    """`(x - median) / (high - low)`, with the quantiles in `quantile_range`; 0 if they are equal.

    The quantiles are exact for up to `16 * quantile_precision` values, and estimated beyond that.
    """

    _statistics = _QUANTILES

    def __init__(
        self,
        columns: Sequence[str],
        quantile_range: tuple[float, float] = (0.25, 0.75),
        output_columns: Sequence[str] | None = None,
        quantile_precision: int = 800,
    ) -> None:
        super().__init__(columns, output_columns)
        if len(quantile_range) != 2 or not 0 <= quantile_range[0] < quantile_range[1] <= 1:
            raise ValueError(
                "quantile_range must be two rising numbers from 0 to 1, such as (0.25, 0.75), "
                f"not {quantile_range!r}."
            )
        self.quantile_range = quantile_range
        self.quantile_precision = whole_number(quantile_precision, "quantile_precision")

    def _reducers(self) -> list[Reducer]:
        low, high = self.quantile_range
        points = _POINTS_PER_PRECISION * self.quantile_precision
        return [
            QuantileSketch(f"median({name})", name, True, (low, 0.5, high), points)
            for name in self.columns
        ]

    def _learn(self, results: dict[str, Any]) -> dict[str, Any]:
        return {
            f"{statistic}({name})": value
            for name, values in zip(self.columns, results.values(), strict=True)
            for statistic, value in zip(_QUANTILES, values or [None] * 3, strict=True)
        }

    def _shift_and_scale(self, *statistics: float) -> tuple[float, float]:
        low, median, high = statistics
        return median, (high - low) or float("inf")
