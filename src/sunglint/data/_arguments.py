"""Checks on the arguments that the public calls have in common."""

from __future__ import annotations

import numbers
from typing import Any


def whole_number(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name} must be an int, not {value!r}.")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def optional_number(value: Any, name: str, least: int = 1) -> int | None:
    return None if value is None else whole_number(value, name, least)


def no_such_attribute(owner: object, name: str) -> AttributeError:
    return AttributeError(
        f"Sunglint does not provide {type(owner).__name__}.{name}. docs/data.md lists what it does."
    )


def refuse(call: str, **arguments: Any) -> None:
    """Raise for the first of Ray's `arguments` that was given, since none is supported."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"Sunglint does not support {call}({name}=...). See docs/data.md.")
