"""`@serve.multiplexed`: many models behind one deployment, a few in each replica."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, overload

from sunglint.serve._replica.model_cache import models
from sunglint.serve._replica.scope import is_method_call
from sunglint.serve._routing.request_context import current_request

__all__ = ["get_multiplexed_model_id", "multiplexed"]

_F = TypeVar("_F", bound=Callable[..., Coroutine[Any, Any, Any]])


def get_multiplexed_model_id() -> str:
    """The model that this request, or this batch, asked for. Empty if it named none."""
    request = current_request.get()
    return request.multiplexed_model_id if request else ""


@overload
def multiplexed(func: _F, max_num_models_per_replica: int = 3) -> _F: ...
@overload
def multiplexed(func: None = None, max_num_models_per_replica: int = 3) -> Callable[[_F], _F]: ...
def multiplexed(func: Any = None, max_num_models_per_replica: int = 3) -> Any:
    """Keep the models that an `async def` loads by id, and drop the least recently used.

    A limit of -1 keeps them all. Requests prefer a replica that holds their model.
    """
    limit = max_num_models_per_replica
    if not isinstance(limit, int) or isinstance(limit, bool):
        raise TypeError(f"max_num_models_per_replica must be an integer, not {limit!r}.")
    if limit < 1 and limit != -1:
        raise ValueError(f"max_num_models_per_replica must be 1 or more, or -1, not {limit}.")
    if func is None:
        return functools.partial(multiplexed, max_num_models_per_replica=limit)
    if not inspect.iscoroutinefunction(func):
        raise TypeError(f"@serve.multiplexed takes an `async def`, which {func!r} is not.")
    loader = _Loader(func, math.inf if limit == -1 else limit)

    @functools.wraps(func)
    async def cached(*args: Any, **kwargs: Any) -> Any:
        return await loader.get(args, kwargs)

    return cached


class _Loader:
    """Holds no model, so that a class can be pickled at any time."""

    def __init__(self, function: Callable[..., Any], limit: float) -> None:
        self._function = function
        self._limit = limit
        self._parameters = list(inspect.signature(function).parameters)
        if len(self._parameters) not in (1, 2) or self._parameters == ["self"]:
            raise TypeError(f"A multiplexed loader takes a model's id alone: {self._usage()}")

    async def get(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        bound = args[:1] if is_method_call(self._function, self._parameters[0], args) else ()
        given = [*args[len(bound) :], *kwargs.values()]
        if len(given) != 1 or kwargs.keys() - self._parameters:
            raise TypeError(f"A multiplexed loader is called with one model id: {self._usage()}")
        [model_id] = given
        if not isinstance(model_id, str):
            raise TypeError(f"A model's id must be a string, not {type(model_id).__name__}.")
        if not model_id:
            raise ValueError(
                "The model's id is empty. Send the header serve_multiplexed_model_id, or use "
                "handle.options(multiplexed_model_id=...)."
            )
        load = functools.partial(self._function, *bound)
        return await models.get((self, *map(id, bound)), load, self._limit, model_id)

    def _usage(self) -> str:
        return f"{self._function.__name__}(model_id)."
