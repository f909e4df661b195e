"""Columns of values that Arrow has no type for. Each is held as its pickle."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from sunglint.core import pickling


class PythonObjectType(pa.ExtensionType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "sunglint.python_object")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: pa.DataType, _: bytes) -> PythonObjectType:
        return cls()

    def __hash__(self) -> int:
        return hash(self.extension_name)

    def __str__(self) -> str:
        return "python_object"


TYPE = PythonObjectType()
pa.register_extension_type(TYPE)


def is_object(data_type: pa.DataType) -> bool:
    return isinstance(data_type, PythonObjectType)


def from_values(values: Iterable[Any]) -> pa.Array:
    pickles = [None if value is None else pickling.dumps(value) for value in values]
    return pa.ExtensionArray.from_storage(TYPE, pa.array(pickles, TYPE.storage_type))


def to_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    return [None if each is None else pickle.loads(each) for each in column.to_pylist()]
