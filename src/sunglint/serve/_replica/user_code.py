"""A replica's instance of the user's class, or its function: building, calling and ending it."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
import pickle
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from types import AsyncGeneratorType, GeneratorType
from typing import Any, NamedTuple

from sunglint.core.remote_errors import frames_after, task_error
from sunglint.core.spelling import suggestion
from sunglint.exceptions import RayTaskError
from sunglint.metrics.definition import Definition
from sunglint.metrics.definitions import serve as definitions
from sunglint.serve import _hosting, context
from sunglint.serve._definition.specs import DeploymentSpec
from sunglint.serve._ids import DeploymentID, ReplicaID, ReplicaRank
from sunglint.serve._replica import scope
from sunglint.serve._replica.destructor import destroy
from sunglint.serve._replica.model_cache import models
from sunglint.serve._replica.threads import in_thread, iterate_in_thread
from sunglint.serve._telemetry.measure import measure
from sunglint.serve._telemetry.replica import ReplicaTelemetry

_OWN_CODE = (os.path.dirname(os.path.dirname(__file__)), inspect.getfile(ThreadPoolExecutor))
_READ_AHEAD = 8


class Method(NamedTuple):
    function: Callable[..., Any]
    is_async: bool
    takes_arguments: bool
    is_generator: bool


def user_error(name: str, error: BaseException) -> RayTaskError:
    """Wrap what user code raised, with a traceback that starts in that code."""
    return task_error(name, error.with_traceback(frames_after(error, _OWN_CODE)))


def is_stream(value: Any) -> bool:
    return isinstance(value, (GeneratorType, AsyncGeneratorType))


class UserCode:
    """Its coroutines all run on the replica's loop."""

    def __init__(
        self,
        spec: DeploymentSpec,
        replica_id: ReplicaID | None = None,
        rank: ReplicaRank | None = None,
        world_size: int = 1,
    ) -> None:
        """Without `replica_id`, it leaves the process's logs and replica context alone."""
        self._owns_process = replica_id is not None
        replica_id = replica_id or ReplicaID("", DeploymentID(spec.name))
        self.name = spec.name
        self.instance: Any = None
        self.telemetry = ReplicaTelemetry(replica_id, spec.max_ongoing_requests)
        self._spec = spec
        self._context = context.ReplicaContext(
            replica_id,
            None,
            rank or ReplicaRank(0, 0, 0),
            world_size,
            spec.code_version,
            spec.max_ongoing_requests,
        )
        self._methods: dict[str, Method] = {}
        self._endings = contextlib.AsyncExitStack()
        self._updating = asyncio.Lock()

    async def build(self) -> None:
        began, replica = time.perf_counter(), self._context.replica_id
        if self._owns_process:
            _hosting.begin()
            context._current = self._context
            self.telemetry.configure(self._spec.logging_config)
        self._endings.callback(self.telemetry.flush)
        measure(definitions.REPLICA_STARTS, 1, **replica._tags())
        self._context.servable_object = await self._construct()
        if self._owns_process:
            models.loop = asyncio.get_running_loop()
        self._endings.push_async_callback(models.unload_all)
        if self.has("_serve_lifespan"):
            await self._endings.enter_async_context(self.instance._serve_lifespan())
        await self._reconfigure(self._spec)
        self._measure_since(began, definitions.INITIALIZATION_LATENCY)

    async def update(
        self, spec: DeploymentSpec, rank: ReplicaRank | None = None, world_size: int | None = None
    ) -> None:
        """Take on what can change without a restart. Raises what `reconfigure` raises."""
        async with self._updating:
            old, replica = self._spec, self._context
            has_moved = rank not in (None, replica.rank)
            replica.rank = rank or replica.rank
            replica.world_size = replica.world_size if world_size is None else world_size
            replica._max_ongoing_requests = self.telemetry.slots = spec.max_ongoing_requests
            if spec.logging_config != old.logging_config:
                self.telemetry.configure(spec.logging_config)
            # First, so that going back after a failure counts as a change too.
            self._spec = spec
            if spec.user_config != old.user_config or (has_moved and self._wants_rank()):
                await self._reconfigure(spec)

    def watch_models(self, watcher: Callable[[list[str]], None]) -> None:
        models.watch(watcher)

    def has(self, name: str) -> bool:
        return self.instance is not None and callable(getattr(self.instance, name, None))

    def method(self, name: str) -> Method:
        if method := self._methods.get(name):
            return method
        if not self.has(name):
            members = [] if self.instance is None else dir(type(self.instance))
            public = [each for each in members if each[0] != "_" or each == "__call__"]
            hint = suggestion(name, [*public, *self._methods]) if public or self._methods else ""
            raise AttributeError(f"Deployment {self.name!r} has no method {name!r}. {hint}".strip())
        method = _describe(getattr(self.instance, name))
        # An attribute such as `self.model` may be replaced, by `reconfigure` for one.
        if inspect.isfunction(getattr(type(self.instance), name, None)):
            self._methods[name] = method
        return method

    def begin_call(self) -> float:
        """Call this in a call's own task, and give the value to `telemetry.ended`."""
        scope.owner.set(asyncio.current_task())
        return self.telemetry.began()

    async def call(self, method: Method, args: Any, kwargs: dict[str, Any]) -> Any:
        """A generator comes back unstarted, for `iterate`."""
        if method.is_async:
            return await method.function(*args, **kwargs)
        if method.is_generator:
            return method.function(*args, **kwargs)
        result = await in_thread(functools.partial(method.function, *args, **kwargs))
        # A plain decorator around an async method gives a coroutine.
        return await result if inspect.iscoroutine(result) else result

    def iterate(
        self, stream: Any, encode: Callable[[Any], Any] | None = None
    ) -> AsyncGenerator[Any, None]:
        """The items of a generator of either kind. Closing the result closes the generator.

        With `encode`, a sync generator runs a little ahead, which is much faster. Without, it
        must not: it may change an item that it has yielded.
        """
        if isinstance(stream, AsyncGeneratorType):
            return _encoded(stream, encode) if encode else stream
        if encode:
            return iterate_in_thread(stream, encode, _READ_AHEAD)
        return iterate_in_thread(stream, lambda item: item, 1)

    async def check_health(self) -> None:
        await self.call(self.method("check_health"), (), {})

    async def record_autoscaling_stats(self) -> Any:
        try:
            return await self.call(self.method("record_autoscaling_stats"), (), {})
        except Exception as error:
            tags = self._context.replica_id._tags() | {"exception_name": type(error).__name__}
            measure(definitions.AUTOSCALING_STATS_FAILURES, 1, **tags)
            raise

    async def end(self) -> None:
        """Undo `build`, as far as it got. Every step runs, and runs once, whichever raises."""
        await self._endings.aclose()

    async def _construct(self) -> Any:
        target, args, kwargs = pickle.loads(self._spec.code)
        if not inspect.isclass(target):
            self._methods["__call__"] = _describe(target)
            return target
        if inspect.iscoroutinefunction(target.__init__):
            instance: Any = target.__new__(target)
            await target.__init__(instance, *args, **kwargs)
        else:
            instance = target(*args, **kwargs)
        self.instance = instance
        # On the constructor's thread, which is the only one that some resources accept.
        self._endings.push_async_callback(destroy, instance, on_thread=False)
        return instance

    def _wants_rank(self) -> bool:
        if not self.has("reconfigure"):
            return False
        return "rank" in inspect.signature(self.instance.reconfigure).parameters

    async def _reconfigure(self, spec: DeploymentSpec) -> None:
        kwargs = {"rank": self._context.rank} if self._wants_rank() else {}
        if spec.user_config is None and not kwargs:
            return
        began = time.perf_counter()
        config = None if spec.user_config is None else pickle.loads(spec.user_config)
        await self.call(self.method("reconfigure"), (config,), kwargs)
        self._measure_since(began, definitions.RECONFIGURE_LATENCY)

    def _measure_since(self, began: float, definition: Definition) -> None:
        tags = self._context.replica_id.deployment_id._tags()
        measure(definition, (time.perf_counter() - began) * 1000, **tags)


async def _encoded(
    stream: AsyncGenerator[Any, None], encode: Callable[[Any], Any]
) -> AsyncGenerator[Any, None]:
    async with contextlib.aclosing(stream):
        async for item in stream:
            yield encode(item)


def _describe(function: Callable[..., Any]) -> Method:
    try:
        takes_arguments = bool(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        takes_arguments = True
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return Method(function, inspect.iscoroutinefunction(function), takes_arguments, is_generator)
