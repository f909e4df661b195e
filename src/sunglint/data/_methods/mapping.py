"""The methods that apply a user's function, or chance, to each row or batch."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from sunglint.data._arguments import optional_number
from sunglint.data._blocks import batches
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Compute, Request, TaskPoolStrategy, choose_compute
from sunglint.data._plan.nodes import Map
from sunglint.data._seeds import RandomSeedConfig, Seed
from sunglint.data._transforms.bad_rows import OnError, UserStep, parse_on_error
from sunglint.data._transforms.map_batches import AddColumn, MapBatches
from sunglint.data._transforms.map_rows import FlatMapRows, MapRows
from sunglint.data._transforms.sampling import Sample, ShuffleBatches
from sunglint.data._transforms.user_function import UserFunction

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class MappingMethods(DatasetBase):
    def map(
        self,
        fn: Callable[..., Any],
        *,
        compute: Compute | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
        on_error: OnError = "raise",
        **ray_remote_args: Any,
    ) -> Dataset:
        """Apply `fn` to each row. It takes a dict, returns one, and may be async.

        A function runs on tasks. A class is constructed once in each actor of a pool, and its
        instance is called. With a `BadRows` as `on_error`, rows on which `fn` raises are set aside.
        `ray_remote_args` are the workers' other options, such as `label_selector` or `resources`.
        """
        function = UserFunction.parse(
            fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs
        )
        ray_remote_args |= {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        step = MapRows(function, parse_on_error(on_error))
        return self._applying("map", step, compute, concurrency, ray_remote_args)

    def flat_map(
        self,
        fn: Callable[..., Any],
        *,
        compute: Compute | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
        on_error: OnError = "raise",
        **ray_remote_args: Any,
    ) -> Dataset:
        """As `map`, but `fn` returns a list of any number of rows, or yields them."""
        function = UserFunction.parse(
            fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs
        )
        ray_remote_args |= {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        step = FlatMapRows(function, parse_on_error(on_error))
        return self._applying("flat_map", step, compute, concurrency, ray_remote_args)

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | Literal["auto"] | None = None,
        compute: Compute | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
        udf_modifying_row_count: bool = True,
        on_error: OnError = "raise",
        **ray_remote_args: Any,
    ) -> Dataset:
        """As `map`, on batches of at most `batch_size` rows. None is a block; "auto" is 16 MiB.

        `fn` returns or yields dicts of arrays, DataFrames or Arrow tables, and never gets an empty
        batch. Batches are read-only unless `zero_copy_batch` is False. With `on_error`, a batch
        that fails is halved and tried again, until each bad row is alone.
        """
        function = UserFunction.parse(
            fn, fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs
        )
        ray_remote_args |= {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        size = None if batch_size == "auto" else optional_number(batch_size, "batch_size")
        if num_gpus and size is None:
            raise ValueError("With num_gpus, give a batch_size in rows, so that it fits the GPU.")
        step = MapBatches(
            function,
            parse_on_error(on_error),
            "auto" if batch_size == "auto" else size,
            batches.parse_format(batch_format),
            zero_copy_batch,
            same_rows=not udf_modifying_row_count,
        )
        return self._applying("map_batches", step, compute, concurrency, ray_remote_args)

    def add_column(
        self,
        col: str,
        fn: Callable[..., Any],
        *,
        batch_format: str | None = "pandas",
        compute: Compute | None = None,
        concurrency: int | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Add or replace the column `col`. `fn` takes a batch and returns a value for each row."""
        if not isinstance(col, str):
            raise TypeError(f"col must be the name of a column, not {col!r}.")
        step = AddColumn(UserFunction.parse(fn), None, col, batches.parse_format(batch_format))
        return self._applying("add_column", step, compute, concurrency, ray_remote_args)

    def random_sample(
        self, fraction: float, *, seed: int | RandomSeedConfig | None = None
    ) -> Dataset:
        """Keep each row with the chance `fraction`. A seed picks the same rows on any machine."""
        if not (isinstance(fraction, numbers.Real) and 0 <= fraction <= 1):
            raise ValueError(f"fraction must be between 0 and 1, not {fraction!r}.")
        step = Sample(Seed.parse(seed), 0, fraction)
        return self._derived(
            Map(self._plan, (step,), TaskPoolStrategy(), Request(), needs_min_rows=True)
        )

    def shuffle_batches(
        self,
        batch_size: int | None = None,
        *,
        seed: int | RandomSeedConfig | None = None,
        compute: TaskPoolStrategy | None = None,
        num_cpus: float | None = None,
        memory: float | None = None,
    ) -> Dataset:
        """Shuffle the rows within each run of at most `batch_size`, or with None of each block."""
        if not isinstance(compute, TaskPoolStrategy | None):
            raise TypeError(f"compute must be a TaskPoolStrategy, not {compute!r}.")
        step = ShuffleBatches(Seed.parse(seed), optional_number(batch_size, "batch_size"))
        chosen = choose_compute(False, compute, None)
        request = Request.parse("shuffle_batches", chosen, None, num_cpus=num_cpus, memory=memory)
        return self._derived(Map(self._plan, (step,), chosen, request, needs_min_rows=True))

    def _applying(
        self, call: str, step: UserStep, compute: Any, concurrency: Any, options: dict[str, Any]
    ) -> Dataset:
        chosen, request = step.fn.placement(call, compute, concurrency, options)
        return self._derived(Map(self._plan, (step,), chosen, request))
