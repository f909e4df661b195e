"""Runs Sunglint's calls inside Ray's workers.

Ray infers from a function whether it is async or a generator, so each kind has its own wrapper.
Every wrapper takes an encoded `Header`, and then the user's arguments. `call_known` alone finds
its header by the call's name.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import pickle
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple

import msgspec
from ray.exceptions import AsyncioActorExit

from sunglint.core import session
from sunglint.core.actor_interface import bound_method
from sunglint.core.engine import Args, Kwargs
from sunglint.core.environment import unmet_requirements
from sunglint.core.remote_errors import task_error
from sunglint.core.specs import STREAMING, TaskSpec
from sunglint.engines.ray import errors, internals, known_headers, scope
from sunglint.engines.ray.reports import Ran
from sunglint.engines.ray.scope import Call, Header, Resident, Scope
from sunglint.engines.ray.values import intact
from sunglint.exceptions import RayError, RuntimeEnvSetupError

internals.share_pickling_state()

# Ray acts on these itself: it cancels the call, or ends the worker.
_CANCELLATIONS = (KeyboardInterrupt, asyncio.CancelledError, GeneratorExit)
_EXITS = (SystemExit, AsyncioActorExit)

KEYWORD = "k_"
"""Goes before each keyword argument's name, so that Ray takes none (`self`) for its own."""

_loaded: dict[bytes, Any] = {}
_calls_made: Counter[str] = Counter()


class Shipped(NamedTuple):
    """A function or class. It is unpickled inside a call, so that a failure is that call's."""

    key: bytes
    pickled: bytes

    def load(self) -> Any:
        if self.key not in _loaded:
            _loaded[self.key] = pickle.loads(self.pickled)
        return _loaded[self.key]


def task_function(shipped: Shipped, streaming: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _call(shipped, None, args, kwargs)

    def stream(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from _stream(shipped, None, args, kwargs)

    return stream if streaming else call


class _Host:
    shipped: Shipped

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        actor_id = self.actor_id = internals.current_actor_id()
        header = _decode(args[0])
        assert header.actor is not None
        internals.allow_get_in_async_actor()
        restarts = internals.current_restarts(actor_id)
        scope.resident = Resident(actor_id, header.actor, header.spec, restarts)
        attempt = _Attempt(args[0], (actor_id, restarts))
        attempt.call.scope.reporter.introduce()
        try:
            with attempt:
                self.instance = _invoke(self.shipped, None, header.spec, args, kwargs)
        except errors.Failure as failure:
            internals.remember(errors.constructor_error_key(actor_id), failure.args[1])
            attempt.call.scope.reporter.flush()
            raise

    def __ray_shutdown__(self) -> None:
        """Ray calls this at an orderly end, just before it takes itself apart."""
        try:
            hook = getattr(getattr(self, "instance", None), "__ray_shutdown__", None)
            if hook is not None and inspect.iscoroutine(result := hook()):
                internals.actor_loop().run_until_complete(result)  # Ray has stopped it.
        finally:
            # Outside a task, Ray gives the same id to every worker's first call from its main
            # thread, and two such calls at once would crash the relay.
            reporting = threading.Thread(target=_report_for_the_last_time)
            reporting.start()
            reporting.join()


class Host(_Host):
    """Holds an instance of the user's class, whose methods it calls by name."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self.shipped, self, args, kwargs)

    def call_known(self, *args: Any, **kwargs: Any) -> Any:
        header = known_headers.look_up(self.actor_id, internals.current_task_name())
        return _call(self.shipped, self, (header, *args), kwargs)

    def stream(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from _stream(self.shipped, self, args, kwargs)


class AsyncHost(_Host):
    async def call(self, *args: Any, **kwargs: Any) -> Any:
        with _Attempt(args[0]) as spec:
            result = _invoke(self.shipped, self, spec, args, kwargs)
            return _returns(await result if inspect.iscoroutine(result) else result, spec)

    async def call_known(self, *args: Any, **kwargs: Any) -> Any:
        header = known_headers.look_up(self.actor_id, internals.current_task_name())
        return await AsyncHost.call(self, header, *args, **kwargs)

    async def stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with _Attempt(args[0]) as spec:
            items = _invoke(self.shipped, self, spec, args, kwargs)
            if inspect.isasyncgen(items):
                async with contextlib.aclosing(items):
                    async for item in items:
                        yield intact(item)
            else:
                for item in items:
                    yield intact(item)


def _call(shipped: Shipped, host: _Host | None, args: Args, kwargs: Kwargs) -> Any:
    with _Attempt(args[0]) as spec:
        return _returns(_invoke(shipped, host, spec, args, kwargs), spec)


def _stream(shipped: Shipped, host: _Host | None, args: Args, kwargs: Kwargs) -> Iterator[Any]:
    with _Attempt(args[0]) as spec:
        for item in _invoke(shipped, host, spec, args, kwargs):
            yield intact(item)
            del item  # It may be large, and the next is about to be made.


def _invoke(
    shipped: Shipped, host: _Host | None, spec: TaskSpec, args: Args, kwargs: Kwargs
) -> Any:
    named = kwargs and {name.removeprefix(KEYWORD): value for name, value in kwargs.items()}
    return _target(shipped, host, spec)(*args[1:], **named)


def _target(shipped: Shipped, host: _Host | None, spec: TaskSpec) -> Any:
    if host is not None:
        return bound_method(host.instance, spec.method or "")
    if spec.environment.pip and (unmet := _unmet(spec.environment.pip)):
        raise _Unprepared(
            f"{spec.name} needs packages that this node lacks: {', '.join(unmet)}. Sunglint "
            "installs nothing: add them to the nodes, or to the runtime_env of `ray job submit`."
        )
    return shipped.load()


def _returns(result: Any, spec: TaskSpec) -> Any:
    if spec.num_returns in (1, STREAMING):
        return intact(result)
    if spec.num_returns == 0:
        return None
    try:
        values = iter(result)
    except TypeError:
        found = f"one {type(result).__name__}"
    else:
        result = tuple(map(intact, values))
        if len(result) == spec.num_returns:
            return result
        found = f"{len(result)} values"
    raise ValueError(f"{spec.name} has num_returns={spec.num_returns}, but returned {found}.")


class _Unprepared(Exception):
    pass


class _Attempt:
    """Gives one attempt its identity, reports it, and wraps what it raises."""

    __slots__ = ("call",)

    def __init__(self, encoded: bytes, identity: tuple[str, int] | None = None) -> None:
        header, own_scope = _setting(encoded)
        task_id, attempt = identity or internals.current_attempt()
        self.call = Call(header, own_scope, task_id, attempt, time.time())

    def __enter__(self) -> TaskSpec:
        call = self.call
        scope.ambient = call.scope
        scope.running.set(call)
        if scope.resident is None:
            scope.latest = call
        self._report()
        return call.header.spec

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> None:
        scope.running.set(None)
        scope.latest = None
        spec, wrapped, retried = self.call.header.spec, None, False
        if error is None:
            self._report(time.time())
        elif isinstance(error, _CANCELLATIONS):
            self._report(time.time(), "TASK_CANCELLED", f"{spec.name} was cancelled.")
        elif isinstance(error, _EXITS):
            who = "WORKER_DIED" if scope.resident is None else "ACTOR_DIED"
            if not internals.is_sigterm(error):  # Only the survey can tell if its node is going.
                self._report(time.time(), who, f"{spec.name} ended its process.")
        else:
            wrapped = _wrap(error, spec)
            text = getattr(wrapped, "traceback_str", str(wrapped))
            has_retries = not 0 <= spec.max_retries <= self.call.attempt
            retried = has_retries and isinstance(error, _retried_classes(spec.retry_exceptions))
            self._report(time.time(), errors.error_type(wrapped), text, retried)
        if (spec.max_calls and _is_last_call(spec)) or isinstance(error, _EXITS):
            _flush_metrics()
            self.call.scope.reporter.flush()
        if wrapped is not None:
            raise (errors.RetryableFailure if retried else errors.Failure).of(wrapped) from None

    def _report(
        self,
        ended_at: float | None = None,
        error_type: str | None = None,
        text: str | None = None,
        retried: bool = False,
    ) -> None:
        call = self.call
        reporter = call.scope.reporter
        if reporter.active and call.header.spec.record:
            reporter.ran.append(
                Ran(
                    call.task_id,
                    call.attempt,
                    call.header.definition_id,
                    reporter.worker_id,
                    scope.resident.actor_id if scope.resident else None,
                    call.started_at,
                    ended_at,
                    error_type,
                    text,
                    retried,
                )
            )
            reporter.wake()


def _allow_interrupts() -> None:
    """Ray cancels a task as if by SIGINT, which is ignored if Ray began as a background job."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if on_main_thread and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _report_for_the_last_time() -> None:
    _flush_metrics()
    scope.stop_reporters()


def _flush_metrics() -> None:
    if metrics := sys.modules.get("sunglint.metrics.reporter"):
        metrics.flush_all()


def _wrap(error: BaseException, spec: TaskSpec) -> RayError:
    if isinstance(error, _Unprepared):
        return RuntimeEnvSetupError(str(error))
    return task_error(spec.name, error)


def _is_last_call(spec: TaskSpec) -> bool:
    _calls_made[spec.function_name] += 1
    return _calls_made[spec.function_name] >= spec.max_calls


@functools.lru_cache(maxsize=256)
def _retried_classes(pickled: bytes | None) -> tuple[type[BaseException], ...]:
    return () if pickled is None else tuple(pickle.loads(pickled))


_unmet = functools.cache(unmet_requirements)
_decode = msgspec.msgpack.Decoder(Header).decode


@functools.lru_cache(maxsize=4096)
def _setting(encoded: bytes) -> tuple[Header, Scope]:
    session.engine()  # The first call binds this worker to Ray.
    _allow_interrupts()
    header = _decode(encoded)
    placed = header.spec if scope.resident is None else scope.resident.constructor
    group = placed.placement.group_id if placed.placement.capture_children else None
    return header, Scope(scope.worker_reporter(header.job_id), placed.environment, group)
