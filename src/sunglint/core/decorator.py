"""The `@remote` decorator."""
# mypy: disable-error-code=overload-overlap

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, overload

from sunglint.core.actor_class import ActorClass
from sunglint.core.options import Kind, Options
from sunglint.core.remote_function import RemoteFunction

if TYPE_CHECKING:
    from sunglint.core import typed_calls as typed
    from sunglint.core.refs import ObjectRef, ObjectRefGenerator
    from sunglint.core.typed_calls import P, R


@overload
def remote(target: typed.Constructor[P, R], /) -> typed.Class[P, R]: ...
@overload
def remote(target: Callable[P, Iterator[R]], /) -> typed.Function[P, ObjectRefGenerator[R]]: ...
@overload
def remote(target: Callable[P, R], /) -> typed.Function[P, ObjectRef[R]]: ...
@overload
def remote(*, num_returns: int | str, **options: Any) -> typed.DecoratorWithReturns: ...
@overload
def remote(**options: Any) -> typed.Decorator: ...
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
