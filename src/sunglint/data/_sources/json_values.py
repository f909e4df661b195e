"""Parses a run of JSON objects with Arrow, and makes good the values that Arrow gets wrong. Pure.

Left to itself, Arrow rounds long integers, turns text that looks like a date into a timestamp
without its zone, and in some versions refuses the NaN and Infinity that Python writes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pajson

from sunglint.data._blocks.block import Block
from sunglint.data._sources.file_format import UnreadableError
from sunglint.data._sources.json_records import objects_in

_STRING = re.compile(rb'("[^"\\]*(?:\\.[^"\\]*)*")')
_NOT_FINITE = re.compile(rb"NaN|Infinity")
_LONG_INTEGER = re.compile(rb"(?<![\d.eE+-])-?\d{19,}(?![\d.eE])")
_MAY_HOLD_NUMBERS = (
    pa.types.is_integer,
    pa.types.is_floating,
    pa.types.is_decimal,
    pa.types.is_nested,
)
_SCHEMA = "parse_options=pyarrow.json.ParseOptions(explicit_schema=pyarrow.schema({}))"
_CHANGED = re.compile(r"Column\(/(.*)\) changed from (\w+) to (\w+)")
LEAVE_OUT = (
    "To leave it out, name the other columns in parse_options=pyarrow.json.ParseOptions("
    "explicit_schema=..., unexpected_field_behavior='ignore'); to keep it, use read_text and "
    "parse each line in map()."
)


def parse(run: bytes, given: pajson.ParseOptions, schema: pa.Schema | None, line: int) -> Block:
    """`schema` is the whole file's, if that is known, and `line` is where the run begins."""
    chosen = given.explicit_schema.names if given.explicit_schema else []
    if not re.match(rb"\s*\{", run):
        next(objects_in(run, line))  # It raises. Some versions of Arrow would crash.
    try:
        block = _by_arrow(run, given, schema, chosen)
    except pa.ArrowInvalid:
        rows = list(objects_in(run, line))  # A fault of syntax is raised here, with its line.
        block = _with_numbers(_by_arrow(_plain_numbers(run), given, schema, chosen), rows, chosen)
    guessed = (name for name in block.column_names if name not in chosen)
    doubtful = [name for name in guessed if _has_coarse_floats(block[name])]
    if doubtful and re.search(rb"[:,\[]\s*-?\d{16,}\s*[,\]}]", run):
        _refuse_rounded_integers(objects_in(run), doubtful)
    return block


def _by_arrow(
    run: bytes, given: pajson.ParseOptions, schema: pa.Schema | None, chosen: Sequence[str]
) -> Block:
    def read(explicit: pa.Schema | None) -> Block:
        options = pajson.ParseOptions(explicit, False, given.unexpected_field_behavior)
        as_one_block = pajson.ReadOptions(use_threads=False, block_size=len(run) + 1)
        return pajson.read_json(pa.BufferReader(run), as_one_block, options)

    try:
        block = read(given.explicit_schema if schema is None else schema)
    except pa.ArrowInvalid as error:
        if not (changed := _CHANGED.search(str(error))) or not changed[1]:
            raise
        column, first, second = changed.groups()
        raise UnreadableError(
            f"has types that cannot be combined in the column {column!r}: {first} and {second}. "
            f"{LEAVE_OUT}"
        ) from None
    fields = [each if each.name in chosen else _without_timestamps(each) for each in block.schema]
    block = block if fields == list(block.schema) else read(pa.schema(fields))
    block.validate()
    return block


def _plain_numbers(run: bytes) -> bytes:
    """The run with a zero of the same kind for each number that Arrow refuses."""
    parts = _STRING.split(run)
    between = _NOT_FINITE.sub(b"0.0", b"\0".join(parts[::2]))
    parts[::2] = _LONG_INTEGER.sub(b"0", between).split(b"\0")
    return b"".join(parts)


def _with_numbers(block: Block, rows: Sequence[dict[str, Any]], chosen: Sequence[str]) -> Block:
    """Put the numbers that Python has parsed in place of the block's."""
    for index, field in enumerate(block.schema):
        if not any(check(field.type) for check in _MAY_HOLD_NUMBERS):
            continue
        values = [row.get(field.name) for row in rows]
        try:
            column = pa.array(values, field.type)
        except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
            if field.name not in chosen:
                _refuse_rounded_integers(rows, [field.name])
            try:
                column = pa.array([_fitted(value, field.type) for value in values], field.type)
            except (ArithmeticError, TypeError, ValueError) as error:
                raise UnreadableError(
                    f"has a value in the column {field.name!r} that is no {field.type}: {error}"
                ) from None
        block = block.set_column(index, field, column)
    return block


def _fitted(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, dict):
        return {each.name: _fitted(value.get(each.name), each.type) for each in kind}
    if isinstance(value, list):
        return [_fitted(each, kind.value_type) for each in value]
    if value is not None and pa.types.is_floating(kind):
        return float(value)
    return value if value is None or not pa.types.is_decimal(kind) else Decimal(str(value))


def _without_timestamps(field: pa.Field) -> pa.Field:
    if pa.types.is_struct(field.type):
        return field.with_type(pa.struct([_without_timestamps(each) for each in field.type]))
    if pa.types.is_list(field.type):
        return field.with_type(pa.list_(_without_timestamps(field.type.value_field)))
    return field.with_type(pa.string()) if pa.types.is_timestamp(field.type) else field


def _has_coarse_floats(column: pa.ChunkedArray) -> bool:
    """Whether any float is so large that its neighbours are more than 1 away."""
    if pa.types.is_struct(column.type):
        return any(map(_has_coarse_floats, column.flatten()))
    if pa.types.is_list(column.type):
        return _has_coarse_floats(pc.list_flatten(column))
    return column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= 2**53


def _refuse_rounded_integers(rows: Iterable[dict[str, Any]], names: Sequence[str]) -> None:
    for row in rows:
        for name in names:
            if (number := next(_rounded(row.get(name)), None)) is not None:
                example = _SCHEMA.format(f"{{{name!r}: pyarrow.decimal128(38, 0)}}")
                raise UnreadableError(
                    f"has {number} in the column {name!r}, which would be rounded to a float. "
                    f"Choose its type, as in {example}; uint64 and float64 are others."
                )


def _rounded(value: Any) -> Iterator[int]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _rounded(each)
    elif isinstance(value, int) and (abs(value) >= 2**63 or float(value) != value):
        yield value
