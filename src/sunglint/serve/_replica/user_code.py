"""A replica's instance of the user's class, or its function: building, calling and ending it."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import os
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from sunglint.core.remote_errors import task_error
from sunglint.core.spelling import suggestion
from sunglint.exceptions import RayTaskError
from sunglint.serve._definition.specs import DeploymentSpec

_OWN_CODE = (os.path.dirname(os.path.dirname(__file__)), inspect.getfile(ThreadPoolExecutor))


class Method(NamedTuple):
    function: Callable[..., Any]
    is_async: bool
    takes_arguments: bool


def user_error(name: str, error: BaseException) -> RayTaskError:
    """Wrap what user code raised, with a traceback that starts in that code."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(_OWN_CODE):
        frames = frames.tb_next
    return task_error(name, error.with_traceback(frames))


class UserCode:
    def __init__(self, spec: DeploymentSpec) -> None:
        self.name = spec.name
        self._code = spec.code
        self._instance: Any = None
        self._methods: dict[str, Method] = {}
        # One thread more, for a health check while every slot is taken.
        self._threads = ThreadPoolExecutor(spec.max_ongoing_requests + 1, spec.name)

    async def build(self) -> None:
        target, args, kwargs, user_config = pickle.loads(self._code)
        if not inspect.isclass(target):
            self._methods["__call__"] = _describe(target)
        elif inspect.iscoroutinefunction(target.__init__):
            self._instance = target.__new__(target)
            await self._instance.__init__(*args, **kwargs)
        else:
            self._instance = target(*args, **kwargs)
        if user_config is not None:
            await self.call(self.method("reconfigure"), (user_config,), {})

    def has(self, name: str) -> bool:
        return self._instance is not None and callable(getattr(self._instance, name, None))

    def method(self, name: str) -> Method:
        if method := self._methods.get(name):
            return method
        if not self.has(name):
            members = [] if self._instance is None else dir(type(self._instance))
            public = [each for each in members if each[0] != "_" or each == "__call__"]
            hint = suggestion(name, [*public, *self._methods]) if public or self._methods else ""
            raise AttributeError(f"Deployment {self.name!r} has no method {name!r}. {hint}".strip())
        method = self._methods[name] = _describe(getattr(self._instance, name))
        return method

    async def call(self, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
        if method.is_async:
            result = await method.function(*args, **kwargs)
        else:
            result = await self._in_thread(functools.partial(method.function, *args, **kwargs))
            if inspect.iscoroutine(result):  # A plain decorator around an async method.
                result = await result
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError(
                f"A method of {self.name!r} is a generator, which Sunglint does not support. "
                "Return a list, or over HTTP a StreamingResponse."
            )
        return result

    async def end(self) -> None:
        if self.has("__del__"):
            ending = self._instance.__del__()
            if inspect.isawaitable(ending):
                await ending

    async def _in_thread(self, work: Callable[[], Any]) -> Any:
        context = contextvars.copy_context()
        future = asyncio.wrap_future(self._threads.submit(context.run, _no_stop_iteration, work))
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # A thread cannot be stopped, so the call keeps its slot until the thread is done.
            await asyncio.wait([future])
            future.exception()
            raise


def _no_stop_iteration(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except StopIteration as error:
        # An asyncio future cannot hold this error, and would never finish.
        raise RuntimeError("The method raised StopIteration.") from error


def _describe(function: Callable[..., Any]) -> Method:
    try:
        takes_arguments = bool(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        takes_arguments = True
    return Method(function, inspect.iscoroutinefunction(function), takes_arguments)
