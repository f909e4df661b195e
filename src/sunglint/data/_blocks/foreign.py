"""Makes columns that came from a file, or from another library, into our own kinds.

Ray's tensors become ours. Pickled objects, Ray's or ours, become plain bytes, since loading a
pickle runs whatever code its writer chose.
"""

from __future__ import annotations

import json

import pyarrow as pa

from sunglint.data._blocks import python_objects, tensors

_NAME = b"ARROW:extension:name"
_PARAMETERS = b"ARROW:extension:metadata"
_FIXED = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")
_RAGGED = "ray.data.arrow_variable_shaped_tensor"
_PICKLED = ("ray.data.arrow_pickled_object", python_objects.TYPE.extension_name)


def adopt_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(_adopted_field, schema), schema.metadata)


def adopt(table: pa.Table) -> pa.Table:
    for index, field in enumerate(table.schema):
        if (own := _adopted_field(field)) is not field:
            chunks = [_adopted_chunk(chunk, own.type) for chunk in table.column(index).chunks]
            table = table.set_column(index, own, pa.chunked_array(chunks, own.type))
    return table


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
