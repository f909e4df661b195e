"""The methods that group and aggregate."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from sunglint.data._aggregation.arguments import (
    On,
    aggregation,
    column_names,
    require_some,
    targets,
)
from sunglint.data._aggregation.operators import partials_of
from sunglint.data._aggregation.partials import Aggregation
from sunglint.data._arguments import optional_number
from sunglint.data._execution.executor import execute
from sunglint.data._methods.base import DatasetBase
from sunglint.data.aggregate import AggregateFn, Max, Mean, Min, Std, Sum, Unique
from sunglint.data.grouped_data import GroupedData
from sunglint.data.iterator import fetch


class GroupingMethods(DatasetBase):
    def groupby(
        self, key: str | Sequence[str] | None, num_partitions: int | None = None
    ) -> GroupedData:
        """Group rows by a column or several; or with None, put them all in one group.

        Null is a key like any other, and so is NaN. `num_partitions` is how many tasks finish the
        work, which by default suits its size.
        """
        keys = () if key in (None, []) else column_names(key, "key")
        return GroupedData(self, keys, optional_number(num_partitions, "num_partitions"))

    def aggregate(self, *aggs: AggregateFn) -> dict[str, Any]:
        """Each aggregation's result over all rows, by its name, from one pass."""
        return self._results(require_some(aggs))

    def unique(self, column: str, ignore_nulls: bool = False) -> list[Any]:
        """The column's distinct values, in order of first appearance."""
        values: list[Any] = self._result([Unique(column, ignore_nulls)])
        return values

    def sum(self, on: On = None, ignore_nulls: bool = True) -> Any:
        """A column's sum; or for several (None is all), a dict with keys such as `sum(x)`.

        Null and NaN are skipped, or with `ignore_nulls=False` make the result None. It is also None
        if there is no value. Integers are added exactly, however large the sum.
        """
        return self._result([Sum(name, ignore_nulls) for name in targets(self, on)])

    def min(self, on: On = None, ignore_nulls: bool = True) -> Any:
        """The least value. The arguments and the result are as for `sum`."""
        return self._result([Min(name, ignore_nulls) for name in targets(self, on)])

    def max(self, on: On = None, ignore_nulls: bool = True) -> Any:
        """The greatest value. The arguments and the result are as for `sum`."""
        return self._result([Max(name, ignore_nulls) for name in targets(self, on)])

    def mean(self, on: On = None, ignore_nulls: bool = True) -> Any:
        """The mean, as a float. The arguments and the result are as for `sum`."""
        return self._result([Mean(name, ignore_nulls) for name in targets(self, on)])

    def std(self, on: On = None, ddof: int = 1, ignore_nulls: bool = True) -> Any:
        """The standard deviation, dividing by the count less `ddof`. Otherwise as `sum`."""
        return self._result([Std(name, ddof, ignore_nulls) for name in targets(self, on)])

    def _result(self, aggs: Sequence[AggregateFn]) -> Any:
        results = self._results(aggs) if aggs else None
        return results[aggs[0].name] if results and len(results) == 1 else results

    def _results(self, aggs: Sequence[AggregateFn]) -> dict[str, Any]:
        whole = aggregation((), aggs)
        values = self._reduce(whole)
        return {each.name: value for each, value in zip(whole.reducers, values, strict=True)}

    def _reduce(self, whole: Aggregation) -> list[Any]:
        """The partials are merged here as they arrive, since the result is wanted here."""
        plan = partials_of(self._plan, whole)
        with contextlib.closing(execute(plan, self._submitter())) as pieces:
            return whole.values(fetch(piece) for piece in pieces)
