"""A pool that gives each value to whichever of its actors is idle."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from sunglint.core import objects
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.exceptions import ActorDiedError, RayActorError, RayTaskError

__all__ = ["ActorPool"]

V = TypeVar("V")


class _Call(NamedTuple):
    actor: ActorHandle[Any]
    returned: Any
    """A ref, a generator, or the list of refs of a method with several return values."""


class ActorPool:
    """Runs `fn(actor, value)` for each value, one call at a time on each actor.

    An actor counts as busy until its result has been taken. One that has died leaves the pool.
    """

    def __init__(self, actors: Iterable[ActorHandle[Any]]) -> None:
        self._idle = list(actors)
        self._backlog: deque[tuple[Callable[..., Any], Any]] = deque()
        self._calls: OrderedDict[Waitable, _Call] = OrderedDict()

    def map(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Start on the values, and iterate over their results in order.

        Results of earlier calls that were never taken are dropped.
        """
        self._start_over(fn, values)
        return self._drain(self.get_next)

    def map_unordered(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> Iterator[Any]:
        """Like `map`, but each result comes as soon as it is ready."""
        self._start_over(fn, values)
        return self._drain(self.get_next_unordered)

    def submit(self, fn: Callable[[Any, V], Any], value: V) -> None:
        """Call `fn(actor, value)` when an actor is idle. It must return the remote call's ref."""
        self._backlog.append((fn, value))
        self._dispatch()

    def has_next(self) -> bool:
        """Whether any submitted value's result has yet to be taken."""
        return bool(self._calls or self._backlog)

    def get_next(self, timeout: float | None = None, ignore_if_timedout: bool = False) -> Any:
        """Take the result of the oldest call.

        Raises TimeoutError after `timeout` seconds, and with `ignore_if_timedout` also drops the
        call. Raises StopIteration if there is no call.
        """
        self._require_a_call()
        return self._take([next(iter(self._calls))], timeout, ignore_if_timedout)

    def get_next_unordered(
        self, timeout: float | None = None, ignore_if_timedout: bool = False
    ) -> Any:
        """Like `get_next`, but take the result of any call that has finished."""
        self._require_a_call()
        return self._take(list(self._calls), timeout, ignore_if_timedout)

    def has_free(self) -> bool:
        """Whether a submitted value would start at once."""
        return bool(self._idle) and not self._backlog

    def pop_idle(self) -> ActorHandle[Any] | None:
        """Take an idle actor out of the pool, if there is one."""
        return self._idle.pop() if self.has_free() else None

    def push(self, actor: ActorHandle[Any]) -> None:
        """Add an actor to the pool."""
        if actor in self._idle or any(actor == call.actor for call in self._calls.values()):
            raise ValueError(f"{actor!r} is in this pool already.")
        self._idle.append(actor)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._idle and self._backlog:
            fn, value = self._backlog.popleft()
            # The actor stays idle until `fn` has succeeded.
            returned = fn(self._idle[-1], value)
            ref = returned[0] if isinstance(returned, list) and returned else returned
            if not isinstance(ref, ObjectRef | ObjectRefGenerator):
                raise TypeError(
                    f"An ActorPool's fn must return a ref, not {returned!r}. "
                    "Write it as `lambda actor, value: actor.method.remote(value)`."
                )
            self._calls[ref] = _Call(self._idle.pop(), returned)

    def _start_over(self, fn: Callable[[Any, V], Any], values: Iterable[V]) -> None:
        self._dispatch()
        while self._calls:
            self._idle.append(self._calls.popitem(last=False)[1].actor)
            self._dispatch()
        self._backlog.clear()
        for value in values:
            self.submit(fn, value)

    def _drain(self, take: Callable[[], Any]) -> Iterator[Any]:
        while self.has_next():
            yield take()

    def _require_a_call(self) -> None:
        self._dispatch()
        if self._calls:
            return
        if self._backlog:
            raise RayActorError(
                error_msg=f"This pool has no live actor for its {len(self._backlog)} waiting "
                "values. Add one with push()."
            )
        raise StopIteration("This pool has no result left to take.")

    def _take(self, refs: list[Waitable], timeout: float | None, drop_if_late: bool) -> Any:
        ready, _ = objects.wait(refs, timeout=timeout)
        if not ready and not drop_if_late:
            raise TimeoutError(f"No result was ready within {timeout} s.")
        actor, returned = self._calls.pop((ready or refs)[0])
        self._idle.append(actor)
        try:
            if not ready:
                raise TimeoutError(f"No result was ready within {timeout} s. One call was dropped.")
            return objects.get(returned)
        except ActorDiedError as error:
            # Inside a RayTaskError, it is the death of some other actor that the method called.
            if not isinstance(error, RayTaskError):
                self._idle.pop()
            raise
        finally:
            self._dispatch()
