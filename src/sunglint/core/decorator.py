"""The `@remote` decorator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeVar, overload

from sunglint.core.actor_class import ActorClass
from sunglint.core.options import Kind, Options
from sunglint.core.remote_function import RemoteFunction

T = TypeVar("T")


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[..., T], /) -> RemoteFunction[T]: ...


@overload
def remote(target: type[T], /) -> ActorClass[T]: ...  # type: ignore[overload-overlap]
@overload
def remote(target: Callable[..., T], /) -> RemoteFunction[T]: ...
@overload
def remote(**options: Any) -> _Decorator: ...
def remote(target: Any = None, /, **options: Any) -> Any:
    """Make a function run as a task, or a class as an actor.

    Write `@remote`, or `@remote(num_cpus=2, ...)` to set options.
    """

    def decorate(target: Any) -> Any:
        if isinstance(target, type):
            return ActorClass(target, Options().updated(Kind.ACTOR, options))
        if not callable(target) or isinstance(target, RemoteFunction | ActorClass):
            raise TypeError(f"@remote takes a plain function or class, not {target!r}.")
        return RemoteFunction(target, Options().updated(Kind.TASK, options))

    return decorate if target is None else decorate(target)
