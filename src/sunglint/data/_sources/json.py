"""Reads JSON arrays, JSON Lines and pretty-printed objects, all with Arrow and all alike.

Left to itself, Arrow would round long integers, and turn text that looks like a date into a
timestamp without its zone. The first is refused here, and the second undone.
"""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.json as pajson

from sunglint.data._blocks.block import Block, widen
from sunglint.data._sources import json_records, streams
from sunglint.data._sources.file_format import Fragment, Inspection, UnreadableError
from sunglint.data._sources.files import File
from sunglint.data._sources.streams import Span
from sunglint.data._sources.untyped import UntypedFormat

logger = logging.getLogger("sunglint.data")

_SCHEMA = "parse_options=pyarrow.json.ParseOptions(explicit_schema=pyarrow.schema({}))"
_CHANGED = re.compile(r"Column\(/(.*)\) changed from (\w+) to (\w+)")
_LEAVE_OUT = (
    "To leave it out, name the other columns in parse_options=pyarrow.json.ParseOptions("
    "explicit_schema=..., unexpected_field_behavior='ignore'); to keep it, use read_text and "
    "parse each line in map()."
)


class _Known(NamedTuple):
    """What the inspection of a file tells the tasks that read it."""

    span: Span | None
    schema: pa.Schema


@dataclass(frozen=True)
class JsonFormat(UntypedFormat):
    parse_options: pajson.ParseOptions | None
    encoding: str
    stream_options: Mapping[str, Any]
    name = "ReadJSON"
    advice = _LEAVE_OUT

    def inspect(self, filesystem: pafs.FileSystem, file: File, span: Span | None) -> Inspection:
        rows, schema = 0, pa.schema([])
        for block in self._parsed(filesystem, file.path, span, None):
            rows, schema = rows + block.num_rows, _widened(schema, block.schema)
        nbytes = span.stop - span.start if span else file.size
        return Inspection(schema, [Fragment(file.path, nbytes, rows, _Known(span, schema))])

    def join(self, parts: Sequence[Inspection]) -> Inspection | None:
        schema = functools.reduce(_widened, (part.schema for part in parts))
        fragments = [each for part in parts for each in part.fragments]
        return Inspection(schema, [f._replace(part=_Known(f.part.span, schema)) for f in fragments])

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        if fragment.part is not None:
            span, schema = fragment.part
            blocks = self._parsed(filesystem, fragment.path, span, schema)
        else:
            blocks = self._of_one_schema(filesystem, fragment.path)
        for block in blocks:
            if block.num_rows == 1 and fragment.rows in (None, 1):
                _tell_of_wrapped_rows(block, fragment.path)
            yield block

    def _of_one_schema(self, filesystem: pafs.FileSystem, path: str) -> Iterator[Block]:
        kept, size, schema = [], 0, pa.schema([])
        for block in self._parsed(filesystem, path, None, None):
            size, schema = size + block.nbytes, _widened(schema, block.schema)
            kept = [*kept, block] if size <= streams.KEPT_BYTES else []
        if kept and all(block.schema.equals(schema) for block in kept):
            return iter(kept)
        return self._parsed(filesystem, path, None, schema)

    def _parsed(
        self, filesystem: pafs.FileSystem, path: str, span: Span | None, schema: pa.Schema | None
    ) -> Iterator[Block]:
        line = 1
        for run in json_records.runs_of_objects(self._text(filesystem, path, span)):
            if run and not run.isspace():
                yield self._parse(run, schema, line)
            line += run.count(b"\n")

    def _text(self, filesystem: pafs.FileSystem, path: str, span: Span | None) -> Iterator[bytes]:
        if span is None:
            options = streams.text_options(filesystem, path, self.stream_options)
            yield from streams.as_utf8(
                streams.read_chunks(filesystem, path, options), self.encoding
            )
            return
        with filesystem.open_input_file(path) as source:
            head = source.read_at(512, 0)
            plain = streams.is_plain_utf8(head, path, self.encoding, self.stream_options)
            if not (plain and re.match(rb"(\xef\xbb\xbf)?\s*\{", head)):
                raise UnreadableError("cannot be read from its middle.")
            chunks = streams.read_span(source, span, json_records.BETWEEN_OBJECTS)
            yield from streams.as_utf8(chunks, "utf8", not span.start)

    def _parse(self, run: bytes, schema: pa.Schema | None, line: int) -> Block:
        given = self.parse_options or pajson.ParseOptions()
        chosen = given.explicit_schema.names if given.explicit_schema else []

        def parse(explicit: pa.Schema | None) -> Block:
            options = pajson.ParseOptions(explicit, False, given.unexpected_field_behavior)
            as_one_block = pajson.ReadOptions(use_threads=False, block_size=len(run) + 1)
            return pajson.read_json(pa.BufferReader(run), as_one_block, options)

        try:
            if not re.match(rb"\s*\{", run):
                next(json_records.objects_in(run, line))
            block = parse(given.explicit_schema if schema is None else schema)
            fields = [f if f.name in chosen else _without_timestamps(f) for f in block.schema]
            if fields != list(block.schema):
                block = parse(pa.schema(fields))
            block.validate()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            for _ in json_records.objects_in(run, line):
                pass  # A fault of syntax is raised here, with its line.
            if changed := _CHANGED.search(str(error)):
                column, first, second = changed.groups()
                raise UnreadableError(
                    f"has types that cannot be combined in the column {column!r}: {first} and "
                    f"{second}. {_LEAVE_OUT}"
                ) from None
            raise
        guessed = (name for name in block.column_names if name not in chosen)
        if doubtful := [name for name in guessed if _has_coarse_floats(block[name])]:
            _refuse_rounded_integers(run, doubtful)
        return block


def _widened(known: pa.Schema, found: pa.Schema) -> pa.Schema:
    try:
        return widen(known, found, "its rows")
    except ValueError as error:
        raise UnreadableError(f"cannot be read. {error} {_LEAVE_OUT}") from None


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


def _refuse_rounded_integers(run: bytes, names: Sequence[str]) -> None:
    if not re.search(rb"[:,\[]\s*-?\d{16,}\s*[,\]}]", run):
        return
    for row in json_records.objects_in(run):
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


def _tell_of_wrapped_rows(block: Block, path: str) -> None:
    """An API's `{"data": [...]}` is one valid row, and is seldom meant as one."""
    lists = [f for f in block.schema if pa.types.is_list(f.type)]
    tables = [f.name for f in lists if pa.types.is_struct(f.type.value_type)]
    if len(tables) == 1 and tables[0] in ("data", "records", "rows", "results", "items", "value"):
        logger.warning(
            "%s is read as one row. For the rows inside it, add .flat_map(lambda row: row[%r]).",
            *(path, tables[0]),
        )
