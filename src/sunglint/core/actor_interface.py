"""The methods of an actor's class, as a handle sees them and as a worker finds them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from sunglint.core import session
from sunglint.core.options import Options
from sunglint.core.signature import Signature

METHOD_OPTIONS = "__sunglint_method_options__"
"""The attribute in which `@method` leaves its options."""


class MethodInfo(NamedTuple):
    signature: Signature
    is_generator: bool
    options: Options


class ActorInterface(NamedTuple):
    class_name: str
    methods: dict[str, MethodInfo]
    concurrency_groups: tuple[str, ...]
    defaults: Options
    """The actor's own options that its methods inherit."""


def _ready(instance: Any) -> bool:
    return True


def _call(instance: Any, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return fn(instance, *args, **kwargs)


def _terminate(instance: Any) -> None:
    session.engine().exit_actor()


_BUILT_IN: dict[str, Callable[..., Any]] = {
    "__ray_ready__": _ready,
    "__ray_call__": _call,
    "__ray_terminate__": _terminate,
}


def bound_method(instance: Any, name: str) -> Callable[..., Any]:
    if name in _BUILT_IN and not hasattr(instance, name):
        return functools.partial(_BUILT_IN[name], instance)
    return getattr(instance, name)  # type: ignore[no-any-return]


def inspect_class(cls: type) -> tuple[dict[str, MethodInfo], bool]:
    """Return the class's methods, and whether any of them is async."""
    methods, is_async = {}, False
    members = _BUILT_IN | {name: inspect.getattr_static(cls, name, None) for name in dir(cls)}
    for name, member in members.items():
        function: Any = (
            member.__func__ if isinstance(member, staticmethod | classmethod) else member
        )
        if name == "__init__" or not _is_method(function):
            continue
        has_self = not isinstance(member, staticmethod)
        inner = inspect.unwrap(function)
        methods[name] = MethodInfo(
            Signature(f"{cls.__name__}.{name}", function, has_self=has_self),
            any(map(_is_generator, (function, inner))),
            Options(getattr(function, METHOD_OPTIONS, {})),
        )
        is_async |= inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return methods, is_async


def _is_method(member: Any) -> bool:
    # A decorator such as lru_cache leaves a callable that is not a function.
    return inspect.isfunction(member) or (
        callable(member) and inspect.isfunction(getattr(member, "__wrapped__", None))
    )


def _is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
