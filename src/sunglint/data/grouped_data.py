"""A dataset's rows, grouped by key."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from sunglint.data._aggregation.arguments import On, aggregation, require_some, targets
from sunglint.data._aggregation.operators import Aggregate, GatherGroups, MapGroups
from sunglint.data._arguments import no_such_attribute
from sunglint.data._blocks.batches import parse_format
from sunglint.data._plan.compute import Compute
from sunglint.data._plan.nodes import Exchange, Map
from sunglint.data._transforms.user_function import UserFunction
from sunglint.data.aggregate import AggregateFn, Count, Max, Mean, Min, Std, Sum

if TYPE_CHECKING:
    from sunglint.data._methods.base import DatasetBase
    from sunglint.data.dataset import Dataset

__all__ = ["GroupedData"]


class GroupedData:
    """What `Dataset.groupby` returns. Its methods are lazy, and give groups in key order.

    `on` is a column, a list of them, or None for all but the keys. Null and NaN values are skipped;
    with `ignore_nulls=False`, one of them makes its group's result null.
    """

    def __init__(
        self, dataset: DatasetBase, keys: tuple[str, ...], num_partitions: int | None
    ) -> None:
        self._dataset, self._keys, self._num_partitions = dataset, keys, num_partitions

    def __repr__(self) -> str:
        return f"GroupedData(key={list(self._keys) or None})"

    def aggregate(self, *aggs: AggregateFn) -> Dataset:
        """A row for each group: its keys, and then a column for each aggregation."""
        return self._reduced(require_some(aggs))

    def count(self) -> Dataset:
        """Each group's number of rows, in the column `count()`."""
        return self._reduced([Count()])

    def sum(self, on: On = None, ignore_nulls: bool = True) -> Dataset:
        """Each group's sums, in columns such as `sum(x)`."""
        return self._reduced([Sum(name, ignore_nulls) for name in self._targets(on)])

    def min(self, on: On = None, ignore_nulls: bool = True) -> Dataset:
        """Each group's least values, in columns such as `min(x)`."""
        return self._reduced([Min(name, ignore_nulls) for name in self._targets(on)])

    def max(self, on: On = None, ignore_nulls: bool = True) -> Dataset:
        """Each group's greatest values, in columns such as `max(x)`."""
        return self._reduced([Max(name, ignore_nulls) for name in self._targets(on)])

    def mean(self, on: On = None, ignore_nulls: bool = True) -> Dataset:
        """Each group's means, in columns such as `mean(x)`."""
        return self._reduced([Mean(name, ignore_nulls) for name in self._targets(on)])

    def std(self, on: On = None, ddof: int = 1, ignore_nulls: bool = True) -> Dataset:
        """Each group's standard deviations, in columns such as `std(x)`."""
        return self._reduced([Std(name, ddof, ignore_nulls) for name in self._targets(on)])

    def map_groups(
        self,
        fn: Callable[..., Any],
        *,
        zero_copy_batch: bool = True,
        compute: Compute | None = None,
        batch_format: str | None = "default",
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
        ray_remote_args_fn: Callable[[], Mapping[str, Any]] | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """As `map_batches`, where each batch is one whole group, with its rows in their order.

        The largest group must fit in a worker's memory.
        """
        function = UserFunction.parse(
            fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs
        )
        options = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        placement = function.placement(
            "map_groups",
            compute,
            concurrency,
            {**options, "ray_remote_args_fn": ray_remote_args_fn, **ray_remote_args},
        )
        step = MapGroups(
            function,
            batch_format=parse_format(batch_format),
            zero_copy=zero_copy_batch,
            keys=self._keys,
        )
        gathered = Exchange((self._dataset._plan,), GatherGroups(self._keys, self._num_partitions))
        return self._dataset._derived(Map(gathered, (step,), *placement))

    def _targets(self, on: On) -> Sequence[str]:
        return targets(self._dataset, on, self._keys)

    def _reduced(self, aggs: Sequence[AggregateFn]) -> Dataset:
        work = Aggregate(aggregation(self._keys, aggs), self._num_partitions)
        return self._dataset._derived(Exchange((self._dataset._plan,), work))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_attribute(self, name)
