"""Turns the constants in an expression, from Python, NumPy or pandas, into Arrow's values."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

_AS_THEY_ARE = frozenset([int, float, str, bytes, bool])


def to_scalar(value: Any) -> pa.Scalar:
    if isinstance(value, pa.Scalar):
        return value
    try:
        if not isinstance(value, list):
            return _array([value])[0]
        return pa.ListArray.from_arrays([0, len(value)], _array(value))[0]
    except (pa.ArrowException, OverflowError) as error:
        raise TypeError(
            f"{reprlib.repr(value)} cannot be a constant in an expression: {error}"
        ) from None


def _array(values: Sequence[Any]) -> pa.Array:
    items = [each if type(each) in _AS_THEY_ARE else _known_to_arrow(each) for each in values]
    try:
        array = pa.array(items)
    except OverflowError:
        return pa.array(items, pa.uint64())
    # Arrow takes pandas's times for Python's, and would drop their nanoseconds.
    if pa.types.is_timestamp(array.type) and any(getattr(each, "nanosecond", 0) for each in items):
        return pa.array(items, pa.timestamp("ns", array.type.tz))
    if pa.types.is_duration(array.type) and any(getattr(each, "nanoseconds", 0) for each in items):
        return pa.array(items, pa.duration("ns"))
    return array


def _known_to_arrow(value: Any) -> Any:
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if isinstance(value, np.datetime64 | np.timedelta64):
        # Arrow has no unit above a second. A span of months or years has no length, and is refused.
        is_coarse = np.datetime_data(value.dtype)[0] not in ("s", "ms", "us", "ns")
        return value.item() if is_coarse and not isinstance(value.item(), int) else value
    pandas = sys.modules.get("pandas")
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else value
