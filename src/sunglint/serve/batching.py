"""`@serve.batch`: gathers single calls into lists, for a handler that is faster on many."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from sunglint.metrics.definitions import serve as definitions
from sunglint.serve import context
from sunglint.serve._replica.batch_plan import Limits
from sunglint.serve._replica.batch_queue import BatchedCall, BatchQueue
from sunglint.serve._replica.scope import is_method_call
from sunglint.serve._routing.request_context import RequestContext, current_request
from sunglint.serve._telemetry.measure import is_exported, measure

__all__ = ["batch"]

logger = logging.getLogger("sunglint.serve")


def batch(
    _func: Callable[..., Any] | None = None,
    /,
    max_batch_size: int = 10,
    batch_wait_timeout_s: float = 0.01,
    max_concurrent_batches: int = 1,
    batch_size_fn: Callable[[list[Any]], float] | None = None,
) -> Callable[..., Any]:
    """Call an `async def`, or an async generator, with a list in place of each argument.

    Each caller passes one item and gets one result. A batch runs when it is full, or
    `batch_wait_timeout_s` after its first call. `batch_size_fn` measures a list of first
    arguments, where a batch's size is not its length. The result has `set_max_batch_size` and
    `set_batch_wait_timeout_s`.
    """
    limits = Limits(
        _count(max_batch_size, "max_batch_size"),
        _seconds(batch_wait_timeout_s),
        _count(max_concurrent_batches, "max_concurrent_batches"),
    )
    if batch_size_fn is not None and not callable(batch_size_fn):
        raise TypeError(f"batch_size_fn must be a function or None, not {batch_size_fn!r}.")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        is_generator = inspect.isasyncgenfunction(function)
        if not (is_generator or inspect.iscoroutinefunction(function)):
            raise TypeError(
                f"@serve.batch takes an `async def`, which {function!r} is not. "
                "Give its options by name."
            )
        batched = _Batched(function, limits, batch_size_fn)

        async def one_result(*args: Any, **kwargs: Any) -> Any:
            with batched.queued(args, kwargs) as call:
                await call.has_more()
                return call.take()

        async def many_results(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
            with batched.queued(args, kwargs) as call:
                while await call.has_more():
                    yield call.take()

        wrapper = functools.wraps(function)(many_results if is_generator else one_result)
        vars(wrapper).update(
            _batched=batched,
            set_max_batch_size=batched.set_max_batch_size,
            set_batch_wait_timeout_s=batched.set_batch_wait_timeout_s,
        )
        return wrapper

    return decorate if _func is None else decorate(_func)


def _shortfalls(deployment: str, target: Any, max_ongoing_requests: int) -> list[str]:
    """A warning for each batched function of a class or function whose batches cannot fill."""
    members = [target]
    if inspect.isclass(target):
        by_name = {name: each for cls in target.__mro__[::-1] for name, each in vars(cls).items()}
        members = [each for each in by_name.values() if inspect.isfunction(each)]
    for function in [inspect.unwrap(each) for each in members]:
        if inspect.isfunction(function):
            members += map(function.__globals__.get, function.__code__.co_names)
    found = [vars(each).get("_batched") for each in members if inspect.isfunction(each)]
    texts = [each.shortfall(deployment, max_ongoing_requests) for each in found if each]
    return [text for text in dict.fromkeys(texts) if text]


class _Batched:
    """One decorated function: its limits, and a queue for each instance and model in use."""

    def __init__(
        self, function: Callable[..., Any], limits: Limits, size_fn: Callable[..., Any] | None
    ) -> None:
        self._function = function
        self._limits = limits
        self._size_fn = size_fn
        self._queues: dict[tuple[Any, ...], BatchQueue] = {}
        self._warning: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_signature"}
        return state | {"_queues": {}, "_warning": None}

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function)

    def set_max_batch_size(self, new_max_batch_size: int) -> None:
        self._set(
            self._limits._replace(max_batch_size=_count(new_max_batch_size, "max_batch_size"))
        )

    def set_batch_wait_timeout_s(self, new_batch_wait_timeout_s: float) -> None:
        self._set(self._limits._replace(wait_s=_seconds(new_batch_wait_timeout_s)))

    def shortfall(self, deployment: str, max_ongoing_requests: int) -> str | None:
        size, _, concurrent = self._limits
        # With `batch_size_fn`, the size says nothing of how many calls fill a batch.
        if self._size_fn or size * concurrent <= max_ongoing_requests:
            return None
        times = f" and max_concurrent_batches={concurrent}" if concurrent > 1 else ""
        lower = f"max_batch_size to {max_ongoing_requests // concurrent}"
        if concurrent > max_ongoing_requests:
            lower = "max_concurrent_batches"
        return (
            f"{self._function.__name__}() has max_batch_size={size}{times}, but deployment "
            f"{deployment!r} has max_ongoing_requests={max_ongoing_requests}, so its batches "
            f"cannot fill. Raise max_ongoing_requests to {size * concurrent}, or lower {lower}."
        )

    @contextlib.contextmanager
    def queued(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[BatchedCall]:
        # Binding refuses a bad call alone, and makes f(1) and f(x=1) alike.
        bound = self._signature.bind(*args, **kwargs)
        args, request = bound.args, current_request.get() or RequestContext()
        first_parameter = next(iter(self._signature.parameters), "")
        instance = args[:1] if is_method_call(self._function, first_parameter, args) else ()
        call = BatchedCall(args[len(instance) :], bound.kwargs, request.route)
        if self._size_fn and not (call.args or call.kwargs):
            raise TypeError(f"batch_size_fn needs an argument of {self._function.__name__}().")
        queue = self._queue(instance, request.multiplexed_model_id)
        queue.add(call)
        try:
            yield call
        finally:
            queue.withdraw(call)

    def _queue(self, instance: tuple[Any, ...], model_id: str) -> BatchQueue:
        key = (asyncio.get_running_loop(), model_id, *map(id, instance))
        if key not in self._queues:
            self._warn()
            self._queues[key] = BatchQueue(
                functools.partial(self._function, *instance),
                self._function.__name__,
                model_id,
                lambda: self._limits,
                self._size_fn,
                functools.partial(self._changed, key),
            )
        return self._queues[key]

    def _changed(self, key: tuple[Any, ...]) -> None:
        # An idle queue goes, so that it keeps no instance, loop or model id alive.
        if (queue := self._queues.get(key)) and not (queue.plan.waiting or queue.plan.running):
            del self._queues[key]
        if is_exported():
            waiting = sum(each.plan.waiting for each in list(self._queues.values()))
            tags = context._replica_tags() | {"function_name": self._function.__name__}
            measure(definitions.BATCH_QUEUE, waiting, **tags)

    def _set(self, limits: Limits) -> None:
        """On any thread: a sync `reconfigure` has its own."""
        self._limits = limits
        self._warn()
        for queue in list(self._queues.values()):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                queue.loop.call_soon_threadsafe(queue.reconsider)

    def _warn(self) -> None:
        if replica := context._current:
            text = self.shortfall(replica.deployment, replica._max_ongoing_requests)
            if text and text != self._warning:
                logger.warning("%s", text)
            self._warning = text


def _count(value: Any, name: str) -> int:
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be 1 or more, not {value}.")
    return int(value)


def _seconds(value: Any) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"batch_wait_timeout_s must be a number, not {value!r}.")
    if not value >= 0:
        raise ValueError(f"batch_wait_timeout_s must be 0 or more, not {value}.")
    return float(value)
