"""The checks of arguments that core and the libraries share. Each returns the value, or raises."""

from __future__ import annotations

import numbers
from typing import Any

from sunglint.core.specs import UNLIMITED


def check_type(value: Any, expected: type, name: str) -> Any:
    if not isinstance(value, expected):
        raise TypeError(f"{name} must be a {expected.__name__}, not {value!r}.")
    return value


def check_int(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}.")
    return int(value)


def check_count(value: Any, name: str, least: int = 1) -> int:
    if (count := check_int(value, name)) < least:
        rule = "0 or more, or -1 for no limit" if least == UNLIMITED else f"at least {least}"
        raise ValueError(f"{name} must be {rule}, not {value}.")
    return count
