"""Writes JSON Lines, a column at a time, with every number exact.

JSON has no NaN or infinity, so they become null. pandas rounds floats, so it is used only when
given options.
"""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sunglint.data._arguments import refuse
from sunglint.data._blocks.block import Block, concat
from sunglint.data._sinks.tables import Append, Options, TableSink
from sunglint.data.block import BlockAccessor

_TEXT = pa.large_string()
_BATCH_BYTES = 2**20
_PLAIN = {"orient": "records", "lines": True}


class JSONDatasink(TableSink):
    def check(self, options: Options) -> None:
        if not _is_plain(options):
            import pandas

            known = set(inspect.signature(pandas.DataFrame.to_json).parameters)
            known -= {"self", "path_or_buf", "compression", "storage_options", "mode"}
            refuse("write_json", **{name: True for name in options if name not in known})
            _with_pandas(pa.table({}), options)

    @contextlib.contextmanager
    def encoder(self, file: pa.NativeFile, first: Block, options: Options) -> Iterator[Append]:
        if _is_plain(options):
            yield lambda block: _write_lines(block, file)
            return
        blocks: list[Block] = []
        yield blocks.append
        if blocks:
            file.write(_with_pandas(concat(blocks), options).encode())


def _is_plain(options: Options) -> bool:
    return {**_PLAIN, **options} == _PLAIN


def _with_pandas(block: Block, options: Options) -> str:
    orient = options.get("orient", "records")
    settings = {"orient": orient, "lines": orient == "records", "double_precision": 15, **options}
    return str(block.to_pandas(integer_object_nulls=True).to_json(**settings))


def _write_lines(block: Block, file: pa.NativeFile) -> None:
    rows = max(1, block.num_rows * _BATCH_BYTES // max(block.nbytes, 1))
    for batch in block.to_batches(rows):
        if batch.num_rows:
            lines = _objects(batch.schema.names, batch.columns, end="}\n")
            offsets = np.frombuffer(lines.buffers()[1], np.int64)
            file.write(lines.buffers()[2][: offsets[len(lines)]])


def _objects(names: list[str], columns: list[pa.Array], end: str = "}") -> pa.Array:
    parts: list[str | pa.Array] = []
    for name, column in zip(names, columns, strict=True):
        key = json.dumps(name, ensure_ascii=False)
        parts += [f"{',' if parts else '{'}{key}:", _encoded(column, name)]
    return _joined(*parts, end)


def _encoded(array: pa.Array, name: str) -> pa.Array:
    """The JSON text of each value."""
    return _encoded_or_null(array, name).fill_null("null")


def _encoded_or_null(array: pa.Array, name: str) -> pa.Array:
    kind, types = array.type, pa.types
    if types.is_null(kind) or types.is_boolean(kind) or types.is_integer(kind):
        return array.cast(_TEXT)
    if types.is_decimal(kind):
        return array.cast(_TEXT)
    if types.is_floating(kind):
        return _floats(array.cast(pa.float64()))
    if types.is_dictionary(kind):
        return _encoded(array.dictionary, name).take(array.indices)
    if kind in (pa.string(), _TEXT, pa.string_view()):
        return _strings(array.cast(_TEXT))
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_time(kind):
        text = pc.replace_substring(array.cast(_TEXT), " ", "T", max_replacements=1)
        return _joined('"', text, '"')
    if types.is_struct(kind):
        names = [field.name for field in kind]
        objects = _objects(names, array.flatten()) if names else pa.scalar("{}", _TEXT)
        return pc.if_else(array.is_valid(), objects, None)
    if types.is_map(kind):
        return _encoded(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), name)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _lists(array, name)
    if isinstance(kind, pa.BaseExtensionType):
        return _through_python(array, name)
    raise ValueError(
        f"The column {name!r} is {kind}, which JSON cannot hold. "
        "Convert or drop it, or use write_parquet."
    )


def _floats(array: pa.Array) -> pa.Array:
    text = array.cast(_TEXT)
    if pc.any(whole := pc.equal(array, pc.floor(array))).as_py():
        # Without a point, a reader would take it for an integer.
        bare = pc.and_(whole, pc.utf8_is_digit(pc.utf8_ltrim(text, "-")))
        text = pc.if_else(bare, _joined(text, ".0"), text)
    if pc.all(pc.is_finite(array)).as_py() is False:
        text = pc.if_else(pc.is_finite(array), text, None)
    return text


def _strings(text: pa.Array) -> pa.Array:
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    offsets = np.frombuffer(text.buffers()[1], np.int64)[text.offset :]
    present = np.bincount(data[offsets[0] : offsets[len(text)]], minlength=256)
    for code in (ord("\\"), ord('"'), *range(32)):
        if present[code]:
            text = pc.replace_substring(text, chr(code), json.dumps(chr(code))[1:-1])
    return _joined('"', text, '"')


def _lists(array: pa.Array, name: str) -> pa.Array:
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    items = _encoded(array.flatten(), name)
    lists = pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
    return _joined("[", pc.binary_join(lists, pa.scalar(",", _TEXT)), "]")


def _through_python(array: pa.Array, name: str) -> pa.Array:
    """Tensors and Python objects."""

    def plain(value: object) -> object:
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        raise ValueError(
            f"The column {name!r} holds a {type(value).__name__}, which JSON cannot. "
            "Convert or drop it, or use write_parquet."
        )

    def encode(value: object) -> str:
        text = encoder.encode(value)
        if "NaN" in text or "Infinity" in text:
            return encoder.encode(json.loads(text, parse_constant=lambda _: None))
        return text

    values = BlockAccessor.for_block(pa.table({name: array})).to_numpy(name)
    encoder = json.JSONEncoder(default=plain, ensure_ascii=False, separators=(",", ":"))
    return pa.array(map(encode, values), _TEXT)


def _joined(*parts: str | pa.Array) -> pa.Array:
    """Null wherever one of the parts is."""
    typed = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*typed)
