"""Routes of a FastAPI or Starlette application that are methods of a deployment's class.

A route is declared before its class exists, so FastAPI takes `self` for a query parameter. Each
replica declares such routes again, on its own copy of the application, with bound methods.
FastAPI is the user's, so nothing here imports it.
"""

from __future__ import annotations
import __future__

import contextlib
import copyreg
import dataclasses
import inspect
import re
import sys
import typing
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

Endpoint = Callable[..., Any]

_DECLARATIONS = (type, FunctionType, ModuleType)

_definers: weakref.WeakKeyDictionary[Endpoint, weakref.ref[type]] = weakref.WeakKeyDictionary()
"""Tells apart the routes of classes that share a name, as when a notebook's cell runs again."""


def claim(app: Any, cls: type) -> list[Endpoint]:
    """The endpoints that were defined in `cls` or its bases.

    They go by name, since several routes may have methods of one name, and the class keeps one.
    """
    bases = {base.__qualname__: base for base in reversed(cls.__mro__)}
    return [
        route.endpoint
        for _, route in _routes(app)
        if (base := bases.get(_class_name(getattr(route, "endpoint", None))))
        and _definers.setdefault(route.endpoint, weakref.ref(base))() in cls.__mro__
    ]


def bind(app: Any, methods: list[Endpoint], instance: object) -> None:
    """Point the routes of `methods` at `instance`, and remove those of other classes."""
    for router, route in list(_routes(app)):
        endpoint: Any = getattr(route, "endpoint", None)
        if not _class_name(endpoint):
            continue
        member = inspect.getattr_static(instance, endpoint.__name__, None)
        if endpoint in methods and not isinstance(member, staticmethod):
            _declare_again(route, MethodType(endpoint, instance), app)
        elif next(iter(inspect.signature(endpoint).parameters), None) == "self":
            router.routes[:] = [each for each in router.routes if each is not route]
        if hasattr(router, "_mark_routes_changed"):  # FastAPI caches an included router's routes.
            router._mark_routes_changed()


def teach_pickle() -> None:
    """Let pickle take the parts of every FastAPI application that it would otherwise fail on."""
    if datastructures := sys.modules.get("starlette.datastructures"):
        # Its `__getattr__` recurses without end on an instance that is being unpickled.
        copyreg.pickle(datastructures.State, lambda state: (type(state), (state._state,)))
    if included := getattr(sys.modules.get("fastapi.routing"), "_IncludedRouter", None):
        copyreg.pickle(included, _without_caches)


def resolve_annotations(app: Any) -> None:
    """Evaluate annotations that are strings, which FastAPI reads again in the replica.

    A function that is pickled whole keeps only the globals that its code uses.
    """
    pending = list(getattr(app, "dependency_overrides", {}).values())
    for _, route in _routes(app):
        declarer = getattr(route, "include_context", route)
        pending += [each.dependency for each in getattr(declarer, "dependencies", ())]
        pending.append(getattr(route, "endpoint", None))
    seen: dict[int, Any] = {}
    while pending:
        if callable(target := pending.pop()) and id(target) not in seen:
            seen[id(target)] = target
            # A name that only a type checker knows is FastAPI's to judge.
            with contextlib.suppress(NameError, TypeError, ValueError, AttributeError):
                pending += _resolve(target)


def annotation_globals(factory: Any) -> dict[str, Any]:
    """What the annotations inside a function may name, where those are strings."""
    code = getattr(factory, "__code__", None)
    if code is None or not code.co_flags & __future__.annotations.compiler_flag:
        return {}
    pending, words = [code], set()
    while pending:
        constant = pending.pop()
        if isinstance(constant, str):
            words.update(re.findall(r"\w+", constant))
        elif isinstance(constant := getattr(constant, "co_consts", constant), tuple):
            pending += constant
    return {
        name: value
        for name, value in factory.__globals__.items()
        if name in words
        and (isinstance(value, _DECLARATIONS) or type(value).__module__ in ("typing", "types"))
    }


def _resolve(target: Any) -> list[Any]:
    """Evaluate one callable's annotations, and return its dependencies."""
    function = target
    if not inspect.isroutine(target):
        function = target.__init__ if inspect.isclass(target) else type(target).__call__
    function = inspect.unwrap(getattr(function, "__func__", function))
    function.__annotations__.update(typing.get_type_hints(function, include_extras=True))
    found = []
    for parameter in inspect.signature(function).parameters.values():
        kind, *marks = typing.get_args(parameter.annotation) or [parameter.annotation]
        marks.append(parameter.default)
        found += [mark.dependency or kind for mark in marks if hasattr(mark, "dependency")]
    return found


def _routes(app: Any) -> Iterator[tuple[Any, Any]]:
    """Each route with its router, through middleware, mounts and included routers."""
    while not isinstance(getattr(app, "routes", None), list):
        if (app := getattr(app, "app", None)) is None:
            return
    router = getattr(app, "router", app)
    for route in router.routes:
        yield router, route
        if not hasattr(route, "endpoint"):
            yield from _routes(getattr(route, "original_router", None) or getattr(route, "app", 0))


def _class_name(endpoint: object) -> str:
    """That of the class whose body defined `endpoint`, or nothing."""
    owner = endpoint.__qualname__.rpartition(".")[0] if inspect.isfunction(endpoint) else ""
    return "" if owner.endswith("<locals>") else owner


def _declare_again(route: Any, endpoint: Endpoint, app: Any) -> None:
    """Run the route's constructor once more, on the arguments that it has kept as attributes."""
    kind: Any = next(
        each for each in type(route).__mro__ if each.__module__.startswith(("fastapi", "starlette"))
    )
    known = {"dependency_overrides_provider": app, **vars(route), "endpoint": endpoint}
    if known.get("stream_item_type"):  # It is found only where no response model is given.
        del known["response_model"]
    names = inspect.signature(kind).parameters
    kind.__init__(route, **{name: known[name] for name in names if name in known})


def _without_caches(included: Any) -> tuple[Any, ...]:
    """Its caches and their lock are the fields that it leaves out of comparisons."""
    names = [field.name for field in dataclasses.fields(included) if field.compare]
    return type(included), (None,) * len(names), {name: getattr(included, name) for name in names}
