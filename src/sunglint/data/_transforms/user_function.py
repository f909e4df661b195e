"""A user's function or class, plain or async, with its arguments and what it runs on."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from sunglint.data._plan.compute import Compute, Request, choose_compute

ROWS_AT_ONCE = 16
BATCHES_AT_ONCE = 4
"""How many calls of an async function are in progress in one worker."""


class Failed(NamedTuple):
    """Stands for the result of a call that raised."""

    error: Exception


@dataclass(frozen=True, eq=False)
class UserFunction:
    fn: Callable[..., Any]
    name: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    constructor: tuple[tuple[Any, ...], Mapping[str, Any]] | None = None
    """The arguments for `fn`, while it is a class."""

    @classmethod
    def parse(
        cls,
        fn: Any,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
    ) -> UserFunction:
        is_class = inspect.isclass(fn)
        if not callable(fn) or (is_class and not any("__call__" in vars(c) for c in fn.__mro__)):
            raise ValueError(
                f"fn must be a function, or a class with a __call__ method, not {fn!r}."
            )
        constructor = (
            _positional(fn_constructor_args, "fn_constructor_args"),
            dict(fn_constructor_kwargs or {}),
        )
        if any(constructor) and not is_class:
            raise ValueError("fn_constructor_args and fn_constructor_kwargs need fn to be a class.")
        named = fn.func if isinstance(fn, functools.partial) else fn
        return cls(
            fn,
            getattr(named, "__name__", type(named).__name__),
            _positional(fn_args, "fn_args"),
            dict(fn_kwargs or {}),
            constructor if is_class else None,
        )

    def placement(
        self, call: str, compute: Any, concurrency: Any, remote_options: Mapping[str, Any]
    ) -> tuple[Compute, Request]:
        """Check the arguments of the method `call` that say what the function runs on."""
        chosen = choose_compute(self.constructor is not None, compute, concurrency)
        return chosen, Request.parse(call, chosen, None, **remote_options)

    def started(self) -> UserFunction:
        """Ready to call: a class is replaced by its instance."""
        if self.constructor is None:
            return self
        args, kwargs = self.constructor
        return replace(self, fn=self.fn(*args, **kwargs), constructor=None)

    def __call__(self, value: Any) -> Any:
        """One result. That of a generator, plain or async, is an iterator."""
        result = self._bound()(value)
        return _soon(_settled(result)).result() if _is_pending(result) else result

    def results(
        self, values: Iterable[Any], at_once: int = ROWS_AT_ONCE, *, catch: bool = False
    ) -> Iterator[Any]:
        """The result for each value, in order. With `catch`, a call that raises gives `Failed`."""
        if self._is_async():
            return _overlapped(self._bound(), values, at_once, catch)
        call = functools.partial(_caught, self._bound()) if catch else self._bound()
        # With map(), a StopIteration from the function would end the rows in silence.
        return (call(value) for value in values)

    def _bound(self) -> Callable[[Any], Any]:
        fn, args, kwargs = self.fn, self.args, self.kwargs
        return (lambda value: fn(value, *args, **kwargs)) if args or kwargs else fn

    def _is_async(self) -> bool:
        fn = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        return any(
            inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each)
            for each in (fn, type(fn).__call__)
        )


def _positional(values: Iterable[Any] | None, name: str) -> tuple[Any, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable | None):
        raise ValueError(f"{name} must be a list of arguments, such as [{values!r}].")
    return () if values is None else tuple(values)


def _caught(call: Callable[[Any], Any], value: Any) -> Any:
    try:
        result = call(value)
        # A generator that fails halfway must leave none of its output behind.
        return iter(list(result)) if isinstance(result, Iterator) else result
    except Exception as error:
        return Failed(error)


def _is_pending(result: Any) -> bool:
    return inspect.isawaitable(result) or isinstance(result, AsyncIterator)


async def _settled(pending: Any, catch: bool = False) -> Any:
    try:
        if isinstance(pending, AsyncIterator):
            return iter([item async for item in pending])
        return await pending
    except Exception as error:
        if not catch:
            raise
        return Failed(error)


def _overlapped(
    call: Callable[[Any], Any], values: Iterable[Any], at_once: int, catch: bool
) -> Iterator[Any]:
    running: deque[Future[Any]] = deque()
    try:
        for value in values:
            running.append(_soon(_settled(call(value), catch)))
            if len(running) == at_once:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        for future in running:
            future.cancel()


def _soon(coroutine: Any) -> Future[Any]:
    with _loop_lock:
        loop = _loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


_loop_lock = threading.Lock()


@functools.cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One loop for each process, so that a connection opened in one call serves the next."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=_serve, args=[loop], name="sunglint-data-async", daemon=True).start()
    return loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # A coroutine that raises one of these also stops its loop, before its caller has been told.
    while True:
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
