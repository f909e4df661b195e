"""Reads CSV files: small ones whole, and large ones in spans, once the spans agree on a schema."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import uris
from sunglint.data._blocks.block import Block, widen
from sunglint.data._sources.csv_cells import total_label
from sunglint.data._sources.csv_file import CsvFile, CsvOptions
from sunglint.data._sources.file_format import Fragment, Inspection
from sunglint.data._sources.files import File
from sunglint.data._sources.streams import Span
from sunglint.data._sources.untyped import UntypedFormat

logger = logging.getLogger("sunglint.data")


class _Settled(NamedTuple):
    """What the inspection of a large file tells the task that reads a span of it."""

    span: Span
    schema: pa.Schema
    decimal_point: str


@dataclass(frozen=True)
class CsvFormat(UntypedFormat):
    options: CsvOptions
    name = "ReadCSV"
    advice = "Choose one with convert_options=pyarrow.csv.ConvertOptions(column_types=...)."

    def spans(self, file: File) -> Sequence[Span]:
        read, parse = self.options.read_options, self.options.parse_options
        # Each of these could hide a cut that falls inside a row.
        if parse is not None and (parse.escape_char or parse.invalid_row_handler):
            return ()
        return () if read is not None and read.skip_rows_after_names else super().spans(file)

    def inspect(self, filesystem: pafs.FileSystem, file: File, span: Span | None) -> Inspection:
        # A whole file's warnings come when it is read. By then, a span's types are no longer open.
        csv = CsvFile(self.options, filesystem, file.path, span is not None and not span.start)
        rows, schema = 0, pa.schema([])
        blocks = csv.blocks(span)
        if span is not None and span.stop == file.size:
            blocks = _telling_of_totals(blocks, file.path)
        for block in blocks:
            rows, schema = rows + block.num_rows, block.schema
        if span is None:
            return Inspection(schema, [Fragment(file.path, file.size, rows)])
        settled = _Settled(span, schema, csv.decimal_point)
        return Inspection(schema, [Fragment(file.path, span.stop - span.start, rows, settled)])

    def join(self, parts: Sequence[Inspection]) -> Inspection | None:
        fragments = [each for part in parts for each in part.fragments]
        points = {f.part.decimal_point for f in fragments if pa.float64() in f.part.schema.types}
        if len(points) > 1 or any(part.schema.names != parts[0].schema.names for part in parts):
            return None
        try:
            schema = functools.reduce(widen, (part.schema for part in parts))
        except ValueError:
            return None  # Read as a whole, such a column becomes text.
        point = points.pop() if points else fragments[0].part.decimal_point
        settled = [f._replace(part=_Settled(f.part.span, schema, point)) for f in fragments]
        return Inspection(schema, settled)

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        csv = CsvFile(self.options, filesystem, fragment.path, warns=fragment.part is None)
        if fragment.part is None:
            return _telling_of_totals(csv.blocks(), fragment.path)
        span, schema, decimal_point = fragment.part
        csv.settle(schema, decimal_point)
        return csv.blocks(span)


def _telling_of_totals(blocks: Iterator[Block], path: str) -> Iterator[Block]:
    """A last row of totals has the types of the others, and would double every sum."""
    last = None
    for block in blocks:
        last = block[-1:] if block.num_rows else last
        yield block
    if last is not None and (label := total_label(last)):
        logger.warning(
            "%s ends in a row that looks like the total of the others, and is read as data. "
            "To leave it out, add .filter(lambda row: row[%r] != %r).",
            *(uris.scrub(path), *label),
        )
