"""Keeps values as they are on their way through Ray.

Ray sends lists, dicts and what they hold through msgpack, and pickles the rest. There a bytearray
turns into bytes, two references to one list turn into two lists, and a cycle is an error.
"""

from __future__ import annotations

import operator
from typing import Any

_CHANGED_BY_MSGPACK = frozenset({list, dict, bytearray})


class _Pickled:
    """Unpickles as the value itself."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.value,), 0)


def intact(value: Any) -> Any:
    """What to give Ray, so that `value` arrives."""
    return _Pickled(value) if type(value) in _CHANGED_BY_MSGPACK else value
