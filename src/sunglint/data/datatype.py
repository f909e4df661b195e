"""The type of an expression's values, for `cast` and `udf`."""

from __future__ import annotations

import builtins
import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from sunglint.core.spelling import suggestion

__all__ = ["DataType"]

_TEMPORAL: dict[str, Callable[[str | None, str | None], pa.DataType]] = {
    "timestamp": lambda unit, tz: pa.timestamp(unit or "us", tz),
    "date32": lambda unit, tz: pa.date32(),
    "date64": lambda unit, tz: pa.date64(),
    "time32": lambda unit, tz: pa.time32(unit or "s"),
    "time64": lambda unit, tz: pa.time64(unit or "us"),
    "duration": lambda unit, tz: pa.duration(unit or "us"),
}
_FROM_PYTHON: dict[type, pa.DataType] = {
    bool: pa.bool_(),
    int: pa.int64(),
    float: pa.float64(),
    str: pa.string(),
    bytes: pa.binary(),
    datetime.datetime: pa.timestamp("us"),
    datetime.date: pa.date32(),
}


def _named(arrow_type: pa.DataType) -> staticmethod[[], DataType]:
    def make() -> DataType:
        return DataType(arrow_type)

    make.__doc__ = f"Arrow's type {arrow_type}."
    return staticmethod(make)


@dataclass(frozen=True, repr=False)
class DataType:
    """An Arrow type, a NumPy dtype or a Python class, as in `DataType.int64()`."""

    _physical_dtype: Any

    def __post_init__(self) -> None:
        if not isinstance(self._physical_dtype, pa.DataType | np.dtype | type):
            raise TypeError(
                "A DataType is made from an Arrow type, a NumPy dtype or a Python class, "
                f"not {self._physical_dtype!r}."
            )

    def __repr__(self) -> str:
        return f"DataType({getattr(self._physical_dtype, '__name__', self._physical_dtype)})"

    int8 = _named(pa.int8())
    int16 = _named(pa.int16())
    int32 = _named(pa.int32())
    int64 = _named(pa.int64())
    uint8 = _named(pa.uint8())
    uint16 = _named(pa.uint16())
    uint32 = _named(pa.uint32())
    uint64 = _named(pa.uint64())
    float32 = _named(pa.float32())
    float64 = _named(pa.float64())
    string = _named(pa.string())
    binary = _named(pa.binary())
    bool = _named(pa.bool_())

    @classmethod
    def from_arrow(cls, arrow_type: pa.DataType) -> DataType:
        """Wrap any Arrow type, for those that have no method here."""
        return cls(arrow_type)

    @classmethod
    def from_numpy(cls, numpy_dtype: Any) -> DataType:
        """Wrap whatever `numpy.dtype` accepts, such as "float16"."""
        return cls(np.dtype(numpy_dtype))

    @classmethod
    def list(cls, value_type: DataType) -> DataType:
        """Lists of any length, with 32-bit offsets."""
        return cls(pa.list_(value_type.to_arrow_dtype()))

    @classmethod
    def large_list(cls, value_type: DataType) -> DataType:
        """Lists of any length, with 64-bit offsets."""
        return cls(pa.large_list(value_type.to_arrow_dtype()))

    @classmethod
    def fixed_size_list(cls, value_type: DataType, list_size: int) -> DataType:
        """Lists that all have `list_size` items."""
        return cls(pa.list_(value_type.to_arrow_dtype(), list_size))

    @classmethod
    def struct(cls, fields: Sequence[tuple[str, DataType]]) -> DataType:
        """Records with these (name, type) fields, in this order."""
        return cls(pa.struct([(name, each.to_arrow_dtype()) for name, each in fields]))

    @classmethod
    def map(cls, key_type: DataType, value_type: DataType) -> DataType:
        """Arrow's map: each value is a list of (key, value) pairs."""
        return cls(pa.map_(key_type.to_arrow_dtype(), value_type.to_arrow_dtype()))

    @classmethod
    def tensor(cls, shape: Sequence[int], dtype: DataType) -> DataType:
        """Arrays that all have this shape, as Arrow's `fixed_shape_tensor`."""
        return cls(pa.fixed_shape_tensor(dtype.to_arrow_dtype(), shape))

    @classmethod
    def temporal(
        cls, temporal_type: str, unit: str | None = None, tz: str | None = None
    ) -> DataType:
        """A timestamp, date32, date64, time32, time64 or duration."""
        if (make := _TEMPORAL.get(temporal_type.lower())) is None:
            hint = suggestion(temporal_type, _TEMPORAL)
            raise ValueError(f"There is no temporal type {temporal_type!r}. {hint}")
        return cls(make(unit, tz))

    def is_arrow_type(self) -> builtins.bool:
        """Whether it was made from an Arrow type, as those from the named methods are."""
        return isinstance(self._physical_dtype, pa.DataType)

    def is_numpy_type(self) -> builtins.bool:
        """Whether it was made from a NumPy dtype."""
        return isinstance(self._physical_dtype, np.dtype)

    def is_python_type(self) -> builtins.bool:
        """Whether it was made from a class, as in `DataType(int)`."""
        return isinstance(self._physical_dtype, type)

    def to_arrow_dtype(self) -> pa.DataType:
        """The Arrow type, or a TypeError for a class such as `object` that has none."""
        physical = self._physical_dtype
        if self.is_arrow_type():
            return physical
        if self.is_python_type() and physical in _FROM_PYTHON:
            return _FROM_PYTHON[physical]
        try:
            return pa.from_numpy_dtype(physical)
        except pa.ArrowNotImplementedError:
            raise TypeError(
                f"{self!r} has no Arrow type. Name one, such as DataType.int64()."
            ) from None
