"""Makes columns that came from a file, or from another library, into our own kinds.

Ray's tensors become ours. Pickled objects, Ray's or ours, become plain bytes, since loading a
pickle runs whatever code its writer chose.
"""

from __future__ import annotations

import json
import math
from typing import Any

import numpy as np
import pyarrow as pa

from sunglint.data._blocks import python_objects, tensors

_NAME = b"ARROW:extension:name"
_PARAMETERS = b"ARROW:extension:metadata"
_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAGGED = "ray.data.arrow_variable_shaped_tensor"
_PICKLED = ("ray.data.arrow_pickled_object", python_objects.TYPE.extension_name)


def adopt_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(_adopted_field, schema), schema.metadata)


def adopt(table: pa.Table, keep: pa.DataType | None = None) -> pa.Table:
    """Columns of the type `keep` stay as they are."""
    for index, field in enumerate(table.schema):
        if field.type != keep and (own := _adopted_field(field)) is not field:
            chunks = [_adopted_chunk(chunk, own.type) for chunk in table.column(index).chunks]
            table = table.set_column(index, own, pa.chunked_array(chunks, own.type))
    return table


def adopt_huggingface(table: pa.Table) -> pa.Table:
    """Its Array2D to Array5D are nested lists, in types that only `datasets` can load."""
    for index, field in enumerate(table.schema):
        if getattr(field.type, "extension_name", "").startswith("datasets."):
            chunks = [
                _from_nested(chunk.storage, field.type.shape) for chunk in table[index].chunks
            ]
            table = table.set_column(index, field.name, pa.chunked_array(chunks))
    return adopt(table).replace_schema_metadata()


def _from_nested(lists: pa.Array, shape: tuple[Any, ...]) -> pa.Array:
    values = lists
    for _ in shape:
        values = values.flatten()
    if shape[0] is not None:
        return tensors.from_sized(
            values, lists.is_null(), pa.fixed_shape_tensor(values.type, shape)
        )
    lengths = lists.value_lengths().fill_null(0).to_numpy().astype(np.int64)
    shapes = pa.array([[n, *shape[1:]] for n in lengths.tolist()], pa.list_(pa.int64()))
    return tensors.ragged(values, lengths * math.prod(shape[1:]), shapes, lists.is_null())


def _adopted_field(field: pa.Field) -> pa.Field:
    # Arrow gives a type that nobody has registered as its storage, and names it in the metadata.
    metadata = field.metadata or {}
    name = getattr(field.type, "extension_name", None) or metadata.get(_NAME, b"").decode()
    storage = getattr(field.type, "storage_type", field.type)
    if name in _PICKLED:
        return pa.field(field.name, storage)
    if name == _RAGGED:
        return pa.field(field.name, tensors.RaggedTensorType(storage.field("data").type.value_type))
    if name not in _FIXED:
        return field
    try:
        shape = getattr(field.type, "shape", None) or json.loads(metadata[_PARAMETERS])
    except ValueError:
        raise ValueError(
            f"The shape of the tensor column {field.name!r} is a pickle, as Ray 2.49 to 2.54 wrote "
            "it, and is not safe to load. Write the file again with a newer Ray."
        ) from None
    return pa.field(field.name, pa.fixed_shape_tensor(storage.value_type, shape))


def _adopted_chunk(chunk: pa.Array, kind: pa.DataType) -> pa.Array:
    storage = getattr(chunk, "storage", chunk)
    if tensors.is_fixed(kind):
        return tensors.from_sized(storage.flatten(), storage.is_null(), kind)
    if tensors.is_ragged(kind):
        return pa.ExtensionArray.from_storage(kind, storage.cast(kind.storage_type))
    return storage
