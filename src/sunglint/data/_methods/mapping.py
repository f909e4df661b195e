"""The methods that apply a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from sunglint.data._arguments import optional_number, refuse
from sunglint.data._blocks import batches
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Compute, Request, choose_compute
from sunglint.data._plan.nodes import (
    Map,
)
from sunglint.data._transforms.map_batches import MapBatches

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class MappingMethods(DatasetBase):
    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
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
        ray_remote_args_fn: None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Apply `fn` to batches of at most `batch_size` rows, or with None to whole blocks.

        `fn` returns or yields dicts of arrays, DataFrames or Arrow tables. A function runs on
        tasks. A class is constructed once in each actor of a pool, and its instance is called.
        Batches are read-only unless `zero_copy_batch` is False.
        """
        refuse("map_batches", ray_remote_args_fn=ray_remote_args_fn)
        is_class = _check_callable(fn)
        if not is_class and (fn_constructor_args or fn_constructor_kwargs):
            raise ValueError("fn_constructor_args and fn_constructor_kwargs need fn to be a class.")
        size = optional_number(batch_size, "batch_size")
        if num_gpus and size is None:
            raise ValueError("With num_gpus, give a batch_size: a whole block may not fit a GPU.")
        chosen = choose_compute(is_class, compute, concurrency)
        resources = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        request = Request.parse("map_batches", chosen, ray_remote_args, **resources)
        constructor = tuple(fn_constructor_args or ()), dict(fn_constructor_kwargs or {})
        step = MapBatches(
            fn,
            size,
            batches.parse_format(batch_format),
            zero_copy_batch,
            tuple(fn_args or ()),
            dict(fn_kwargs or {}),
            constructor if is_class else None,
        )
        return self._derived(Map(self._plan, (step,), chosen, request))


def _check_callable(fn: Any) -> bool:
    """Return whether `fn` is a class."""
    is_class = inspect.isclass(fn)
    call = inspect.getattr_static(fn, "__call__", None) if is_class else fn
    if not callable(fn) or (is_class and not any("__call__" in vars(c) for c in fn.__mro__)):
        raise ValueError(f"fn must be a function, or a class with a __call__ method, not {fn!r}.")
    if inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
        raise ValueError("Sunglint does not support an async fn. Call asyncio.run() inside it.")
    return is_class
