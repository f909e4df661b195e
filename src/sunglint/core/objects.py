"""`put`, `get`, `wait` and `cancel`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

from sunglint.core import session
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.exceptions import RayError

T = TypeVar("T")
W = TypeVar("W", bound=Waitable)

_LONG_LIST = 64


def put(value: T) -> ObjectRef[T]:
    """Store a value once, for many calls to share. Large arrays come back read-only."""
    if isinstance(value, ObjectRef):
        raise TypeError("put() was given a ref. To store the ref itself, put it in a list.")
    return session.engine().put(value)


@overload
def get(object_refs: ObjectRef[T], *, timeout: float | None = None) -> T: ...
@overload
def get(object_refs: Sequence[ObjectRef[T]], *, timeout: float | None = None) -> list[T]: ...
def get(object_refs: Any, *, timeout: float | None = None) -> Any:
    """Wait for the value of a ref, or the values of a list of refs.

    Raises a task's error as soon as one has failed, and GetTimeoutError after `timeout` seconds.
    """
    if timeout is not None:
        timeout = _seconds(timeout)
        if timeout is not None and timeout < 0:
            timeout = None
    try:
        if isinstance(object_refs, ObjectRef):
            return (session.current or session.engine()).get((object_refs,), timeout)[0]
        if isinstance(object_refs, list):
            _check_items("get", object_refs, ObjectRef)
            return session.engine().get(object_refs, timeout)
    except RayError as error:
        # The engine's own frames would only push the user's off the screen.
        BaseException.with_traceback(error, None)
        raise
    if isinstance(object_refs, ObjectRefGenerator):
        return object_refs
    kind = type(object_refs).__name__
    raise ValueError(f"get() takes an ObjectRef or a list of them, not {kind}.")


class _CheckedRefs(list[Any]):
    """A list that `wait` returned. Until something is added, it needs no second check.

    Checking is what would make `while refs: _, refs = wait(refs)` slow on a long list.
    """

    checked = True

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _unchecking(name: str) -> Callable[..., Any]:
    def add(self: _CheckedRefs, *args: Any) -> Any:
        self.checked = False
        return getattr(list, name)(self, *args)

    return add


for _name in ("append", "extend", "insert", "__setitem__", "__iadd__", "__imul__"):
    setattr(_CheckedRefs, _name, _unchecking(_name))


def wait(
    ray_waitables: list[W],
    *,
    num_returns: int = 1,
    timeout: float | None = None,
    fetch_local: bool = True,
) -> tuple[list[W], list[W]]:
    """Split refs into `num_returns` that are ready, and the rest, both in the given order.

    After `timeout` seconds, fewer may be ready. A generator is ready when its next ref is.
    """
    refs: list[Any] = ray_waitables
    if not isinstance(refs, list):
        raise TypeError(f"wait() takes a list of refs, not {type(refs).__name__}.")
    if timeout is not None:
        timeout = _seconds(timeout)
        if timeout is not None and timeout < 0:
            raise ValueError(f"timeout must be 0 or more, not {timeout}.")
    if not refs:
        return [], []
    if not (type(refs) is _CheckedRefs and refs.checked):
        _check_items("wait", refs, (ObjectRef, ObjectRefGenerator))
        if len(set(refs)) != len(refs):
            raise ValueError("wait() takes a list of unique refs, and this one has repeats.")
    if not isinstance(num_returns, numbers.Integral) or not 0 < int(num_returns) <= len(refs):
        raise ValueError(f"num_returns must be from 1 to {len(refs)}, not {num_returns!r}.")

    positions = session.engine().wait(refs, int(num_returns), timeout)
    rest = _CheckedRefs(refs) if len(refs) > _LONG_LIST else list(refs)
    if len(positions) <= _LONG_LIST:
        for position in reversed(positions):
            del rest[position]
    else:
        taken = set(positions)
        rest = [ref for position, ref in enumerate(refs) if position not in taken]
    return [refs[position] for position in positions], rest


def cancel(ray_waitable: Waitable, *, force: bool = False, recursive: bool = True) -> None:
    """Cancel the task behind a ref, and with `recursive` the tasks that it started.

    A running task gets KeyboardInterrupt, or with `force` its process is killed. An async method
    is cancelled through asyncio; any other method only sees `is_canceled()` turn true.
    """
    if not isinstance(ray_waitable, ObjectRef | ObjectRefGenerator):
        raise TypeError(f"cancel() takes a ref, not {ray_waitable!r}. For an actor, use kill().")
    session.engine().cancel(ray_waitable, bool(force), bool(recursive))


def _seconds(timeout: Any) -> float | None:
    if not isinstance(timeout, numbers.Real) or math.isnan(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}.")
    return None if timeout == math.inf else float(timeout)


def _check_items(caller: str, refs: list[Any], allowed: type | tuple[type, ...]) -> None:
    if not all(issubclass(kind, allowed) for kind in set(map(type, refs))):
        position, item = next((i, x) for i, x in enumerate(refs) if not isinstance(x, allowed))
        raise TypeError(
            f"{caller}() takes ObjectRefs, but item {position} is of type {type(item).__name__}."
        )
