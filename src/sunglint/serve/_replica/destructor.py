"""Calls an object's `__del__` at a chosen time, and keeps Python from calling it again."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from sunglint.serve._replica.threads import in_thread

_destroyed: set[int] = set()
"""The ids of objects that are destroyed and not yet collected."""
_guards: weakref.WeakSet[Callable[[Any], Any]] = weakref.WeakSet()


async def destroy(value: object, *, on_thread: bool) -> None:
    destructor = getattr(type(value), "__del__", None)
    if destructor is None or id(value) in _destroyed:
        return
    try:
        ending = await in_thread(lambda: destructor(value)) if on_thread else destructor(value)
        if inspect.isawaitable(ending):
            await ending
    finally:
        _disarm(value, destructor)


def _disarm(value: object, destructor: Callable[[Any], Any]) -> None:
    """Python looks `__del__` up on the class, so that is where the guard must go."""

    @functools.wraps(destructor)
    def guarded(self: object) -> Any:
        return None if _was_destroyed(self) else destructor(self)

    # A built-in class refuses, and its destructor bears repeating.
    with contextlib.suppress(TypeError, AttributeError):
        if destructor not in _guards:
            _guards.add(guarded)
            type(value).__del__ = guarded  # type: ignore[attr-defined]
        _destroyed.add(id(value))


def _was_destroyed(value: object) -> bool:
    found = id(value) in _destroyed
    _destroyed.discard(id(value))
    return found
