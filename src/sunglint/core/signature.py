"""Checks a remote call's arguments where the call is made."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_ANYTHING = inspect.signature(lambda *args, **kwargs: None)


class Signature:
    """A function's parameters without their defaults and annotations, which may not pickle."""

    def __init__(self, name: str, function: Callable[..., Any], *, has_self: bool = False) -> None:
        try:
            # A decorator may take other arguments than the function that it wraps.
            signature = inspect.signature(function, follow_wrapped=False)
        except (TypeError, ValueError):
            signature = _ANYTHING
        parameters = list(signature.parameters.values())
        if has_self and parameters and parameters[0].kind in _POSITIONAL:
            del parameters[0]
        self._name = name
        self._parameters = [(p.name, int(p.kind), p.default is not p.empty) for p in parameters]
        self._keyword_shapes: set[tuple[Any, ...]] = set()

        positional = [p for p in parameters if p.kind in _POSITIONAL]
        fewest, most = sum(p.default is p.empty for p in positional), len(positional)
        if any(p.kind is p.VAR_POSITIONAL for p in parameters):
            most = sys.maxsize - 1
        if any(p.kind is p.KEYWORD_ONLY and p.default is p.empty for p in parameters):
            most = -1
        self.counts = range(fewest, most + 1)
        """The numbers of positional arguments that make a valid call by themselves."""

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        shape = (len(args), *kwargs)
        if shape in self._keyword_shapes:
            return
        empty = inspect.Parameter.empty
        parameters = [
            inspect.Parameter(name, kind, default=None if optional else empty)  # type: ignore[arg-type]
            for name, kind, optional in self._parameters
        ]
        # A real call gives Python's own verdict and wording; `Signature.bind` differs by version.
        stand_in = eval(f"lambda {str(inspect.Signature(parameters))[1:-1]}: None")
        stand_in.__qualname__ = f"{self._name}.remote"
        stand_in(*args, **kwargs)
        if len(self._keyword_shapes) < 32:
            self._keyword_shapes.add(shape)
