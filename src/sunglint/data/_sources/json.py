"""Reads JSON arrays, JSON Lines and pretty-printed objects alike, with one schema for a file."""

from __future__ import annotations

import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.json as pajson

from sunglint.core import uris
from sunglint.data._blocks.block import Block, widen
from sunglint.data._sources import json_records, streams
from sunglint.data._sources.file_format import Fragment, Inspection, UnreadableError
from sunglint.data._sources.files import File
from sunglint.data._sources.json_values import LEAVE_OUT, parse
from sunglint.data._sources.streams import Span
from sunglint.data._sources.untyped import UntypedFormat

logger = logging.getLogger("sunglint.data")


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
    advice = LEAVE_OUT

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
        kept: list[Block] = []
        size, schema = 0, pa.schema([])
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
                yield parse(run, self.parse_options or pajson.ParseOptions(), schema, line)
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


def _widened(known: pa.Schema, found: pa.Schema) -> pa.Schema:
    try:
        return widen(known, found, "its rows")
    except ValueError as error:
        raise UnreadableError(f"cannot be read. {error} {LEAVE_OUT}") from None


def _tell_of_wrapped_rows(block: Block, path: str) -> None:
    """An API's `{"data": [...]}`, or pandas' columns, are a valid row, but not meant as one."""
    if block.schema and all(
        pa.types.is_struct(t) and t.get_field_index("0") >= 0 for t in block.schema.types
    ):
        logger.warning(
            "%s is read as one row. If pandas wrote it, pass orient='records' to to_json.",
            uris.scrub(path),
        )
    lists = [f for f in block.schema if pa.types.is_list(f.type)]
    tables = [f.name for f in lists if pa.types.is_struct(f.type.value_type)]
    if len(tables) == 1 and tables[0] in ("data", "records", "rows", "results", "items", "value"):
        logger.warning(
            "%s is read as one row. For the rows inside it, add .flat_map(lambda row: row[%r]).",
            *(uris.scrub(path), tables[0]),
        )
