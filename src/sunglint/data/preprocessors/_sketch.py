"""Quantiles of a whole column in bounded memory, from a weighted sample of its sorted values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sunglint.data._aggregation.groups import Groups
from sunglint.data._aggregation.reducer import State, Statistic, as_floats


@dataclass(frozen=True)
class QuantileSketch(Statistic):
    """For an aggregation without keys. Exact for up to `points` values.

    Each thinning moves a rank by at most one part in `points`.
    """

    quantiles: tuple[float, ...]
    points: int

    def _partial(self, values: pa.Array, groups: Groups) -> State:
        self.require_numbers(values.type)
        return self._thinned(np.sort(as_floats(values)), np.ones(len(values), np.int64), groups)

    def _merge(self, state: State, groups: Groups) -> State:
        values, weights = _unpacked(state)
        order = np.argsort(values, kind="stable")
        return self._thinned(values[order], weights[order], groups)

    def _final(self, state: State) -> pa.Array:
        values, weights = _unpacked(state)
        if not len(values):
            return pa.nulls(len(state["values"]))
        middles = weights.cumsum() - (weights + 1) / 2
        ranks = np.multiply(self.quantiles, weights.sum() - 1)
        return pa.array([np.interp(ranks, middles, values)])

    def _thinned(self, values: NDArray[Any], weights: NDArray[Any], groups: Groups) -> State:
        if len(values) > self.points:
            ends = weights.cumsum()
            bounds = np.linspace(0, ends[-1], self.points + 1).round().astype(np.int64)
            middles = (bounds[:-1] + bounds[1:]) / 2
            values, weights = values[np.searchsorted(ends, middles)], np.diff(bounds)
        offsets = [0, len(values)][: groups.count + 1]
        return {
            "values": pa.LargeListArray.from_arrays(offsets, pa.array(values)),
            "weights": pa.LargeListArray.from_arrays(offsets, pa.array(weights)),
        }


def _unpacked(state: State) -> tuple[NDArray[Any], NDArray[Any]]:
    return state["values"].flatten().to_numpy(), state["weights"].flatten().to_numpy()
