"""Reads one CSV file with Arrow, and catches the ways in which Arrow would misread it in silence.

Arrow fixes each column's type from a file's first rows. So a file is parsed to its end before
any of it is passed on, and parsed again whenever a later row needs a wider type.
"""

from __future__ import annotations

import codecs
import contextlib
import copy
import io
import itertools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
import pyarrow.fs as pafs

from sunglint.core import uris
from sunglint.data._blocks.block import Block
from sunglint.data._sources import csv_cells as cells
from sunglint.data._sources import csv_dialect as dialect
from sunglint.data._sources import streams
from sunglint.data._sources.file_format import UnreadableError

logger = logging.getLogger("sunglint.data")

_HEAD_BYTES = 64 * 2**10
_ONLY_SPACES = [" " * width for width in range(1, 17)]


@dataclass(frozen=True)
class CsvOptions:
    """What the user has decided."""

    read_options: pacsv.ReadOptions | None = None
    parse_options: pacsv.ParseOptions | None = None
    convert_options: pacsv.ConvertOptions | None = None
    stream_options: Mapping[str, Any] = field(default_factory=dict)
    encoding: str | None = None


class CsvFile:
    def __init__(
        self, given: CsvOptions, filesystem: pafs.FileSystem, path: str, warns: bool
    ) -> None:
        self._given = given
        self._filesystem = filesystem
        self._path = path
        self._warns = warns
        self._warned: set[str] = set()
        self._stream_options = given.stream_options
        self._read = copy.copy(
            given.read_options or pacsv.ReadOptions(block_size=streams.CHUNK_BYTES)
        )
        self._read.use_threads = False
        self._read.encoding = given.encoding or self._read.encoding
        self._parse = copy.copy(given.parse_options or pacsv.ParseOptions())
        self._parse.newlines_in_values = True
        self._parse.invalid_row_handler = self._parse.invalid_row_handler or cells.skip_if_blank
        self._convert = copy.copy(given.convert_options or pacsv.ConvertOptions())
        if given.convert_options is None:
            self._convert.null_values = [*self._convert.null_values, *_ONLY_SPACES]
        self._chosen = set(self._convert.column_types)
        """The columns whose types the user has chosen."""
        self._names: list[str] = []
        self._schema = pa.schema([])
        self._content: bytes | None = None
        self._sample: Sequence[dialect.Row] = ()
        self._quoted: list[bool] | None = None
        """In a file whose quotes tell text from numbers and nulls, the columns that have them."""

    @property
    def decimal_point(self) -> str:
        return str(self._convert.decimal_point)

    def settle(self, schema: pa.Schema, decimal_point: str) -> None:
        """Take what was found in the file's other spans."""
        self._convert.column_types = {each.name: each.type for each in schema}
        self._convert.decimal_point = decimal_point

    def blocks(self, span: streams.Span | None = None) -> Iterator[Block]:
        try:
            if self._detect():
                if span is not None:
                    self._content = self._as_a_file(span)
                yield from self._blocks()
        except UnicodeError as error:
            raise UnreadableError(self._wrong_encoding(str(error))) from None
        except (pa.ArrowInvalid, pa.ArrowKeyError) as error:
            raise UnreadableError(f"cannot be read: {error}{_advice(str(error))}") from None

    def _as_a_file(self, span: streams.Span) -> bytes:
        """The span's lines below the file's header.

        If a cut falls inside quotes, the span before it ends in a quote that is never closed. That
        is an error, after which the file is read as a whole.
        """
        with self._filesystem.open_input_file(self._path) as source:
            head = source.read_at(_HEAD_BYTES, 0)
            lines = head.splitlines(keepends=True)
            unnamed = self._read.column_names or self._read.autogenerate_column_names
            above = lines[: self._read.skip_rows + (not unnamed)]
            plain = streams.is_plain_utf8(head, "", self._read.encoding, self._stream_options)
            if not (plain and b"\n" in head and len(above) < len(lines)):
                raise UnreadableError("cannot be read from its middle.")
            body = streams.read_span(source, span, streams.LINE_FEED)
            content = b"".join([*(above if span.start else ()), *body])
        quote = self._parse.quote_char
        if self._convert.include_columns and quote and quote.encode() in content:
            raise UnreadableError("may have a line break in a column that is not read.")
        return content

    def _open(self) -> pa.NativeFile:
        if self._content is not None:
            return pa.BufferReader(self._content)
        return self._filesystem.open_input_stream(self._path, **self._stream_options)

    def _detect(self) -> bool:
        """Settle the options that the user left open. Return False if the file holds nothing."""
        self._stream_options = streams.text_options(
            self._filesystem, self._path, self._stream_options
        )
        with self._open() as stream:
            head = stream.read(_HEAD_BYTES)
        complete = len(head) < _HEAD_BYTES
        self._read.encoding = streams.detect_encoding(head, self._read.encoding)
        decoder = codecs.getincrementaldecoder(self._read.encoding)()
        text = decoder.decode(head, final=complete).removeprefix("\ufeff")
        if complete and not text.strip():
            return False
        if complete and not re.search(r"[\r\n]", text):
            # Arrow takes a first line with no ending for a cut one.
            self._content, self._read.encoding = f"{text}\n".encode(), "utf8"

        if self._given.parse_options is None and re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', text):
            raise UnreadableError(
                "looks like JSON. Use read_json, or leave it out with file_extensions=. If it is "
                f"CSV, pass {dialect.DELIMITER.format(',')}."
            )
        skipped = self._read.skip_rows
        if declared := dialect.declared_delimiter(text):
            skipped = self._read.skip_rows = max(skipped, 1)
        text = _without_lines(text, skipped)
        if self._given.parse_options is None:
            self._parse.delimiter = declared or dialect.detect_delimiter(text, complete)
        rows = dialect.split_rows(text, self._parse.delimiter, complete)
        if self._given.read_options is None and rows:
            header = dialect.find_header(rows, self._parse.delimiter)
            self._tell_of_doubtful_title(rows[:header], rows[header])
            rows = rows[header:]
            dialect.check_header(rows[0].cells, rows[1:])
        if rows and self._parse.ignore_empty_lines:
            self._read.skip_rows += rows[0].line
        if not (self._read.column_names or self._read.autogenerate_column_names):
            if any(row.cells == rows[0].cells for row in rows[1:]) and len(rows[0].cells) > 1:
                self._refuse_repeated_header(rows)
            if rows and self._given.convert_options is None and self._given.parse_options is None:
                self._heed_quotes(_without_lines(text, rows[0].line), complete)
            rows = rows[1:]
        self._sample = rows
        return True

    def _heed_quotes(self, text: str, complete: bool) -> None:
        self._quoted = dialect.quoted_columns(text, self._parse.delimiter, complete)
        if self._quoted is not None:
            self._convert.null_values = ["", "NA"]
            self._convert.strings_can_be_null = True
            self._convert.quoted_strings_can_be_null = False
            self._parse.ignore_empty_lines = len(self._quoted) > 1

    def _tell_of_doubtful_title(self, titles: Sequence[dialect.Row], header: dialect.Row) -> None:
        """A title of full width, right above the table, may be a header with unnamed columns."""
        if not (self._warns and titles and titles[-1].line + 1 == header.line):
            return
        if len(titles[-1].cells) == len(header.cells):
            logger.warning(
                "%s: %r is skipped as a title, and the header is %r. Settle it with %s.",
                *(
                    uris.scrub(self._path),
                    titles[-1].cells[0],
                    header.cells,
                    dialect.SKIP_ROWS.format("N"),
                ),
            )

    def _refuse_repeated_header(self, rows: Sequence[dialect.Row]) -> None:
        if self._given.read_options is None:
            raise UnreadableError(
                "repeats its header among its rows, as files that were joined end to end do. Read "
                f"the original files; or if that row is data, pass {dialect.SKIP_ROWS.format(0)}."
            )

    def _blocks(self) -> Iterator[Block]:
        while (scan := self._scan()) is None:
            pass
        schema, kept, has_blanks, unused = scan
        names = [name for index, name in enumerate(schema.names) if index not in unused]
        if repeated := [name for index, name in enumerate(names) if name in names[:index]]:
            raise UnreadableError(
                f"has more than one column named {repeated[0]!r}. Name the columns with "
                "read_options=pyarrow.csv.ReadOptions(column_names=[...], skip_rows=1); or if "
                f"there is no header, pass {dialect.NO_HEADER}."
            )
        used = [index for index in range(len(schema)) if index not in unused]
        yield pa.Table.from_batches([], schema).select(used)
        with contextlib.ExitStack() as stack:
            batches = kept if kept is not None else stack.enter_context(self._reader(self._convert))
            if has_blanks:
                # After conversion, "NA" looks the same as nothing at all.
                as_text = pacsv.ConvertOptions(column_types=dict.fromkeys(self._names, pa.string()))
                texts = stack.enter_context(self._reader(as_text))
                pairs = zip(batches, texts, strict=True)
                batches = (batch.filter(pc.invert(cells.blank_rows(text))) for batch, text in pairs)
            for batch in batches:
                yield pa.Table.from_batches([batch]).select(used)

    @contextlib.contextmanager
    def _reader(self, convert: pacsv.ConvertOptions) -> Iterator[pacsv.CSVStreamingReader]:
        with self._open() as stream:
            reader = pacsv.open_csv(stream, self._read, self._parse, convert)
            with contextlib.closing(reader):
                yield reader

    def _scan(self) -> tuple[pa.Schema, list[pa.RecordBatch] | None, bool, set[int]] | None:
        """Parse the whole file. Return None if an option had to change, to be called again."""
        kept: list[pa.RecordBatch] | None = []
        size, has_blanks, last = 0, False, None
        try:
            if self._convert.include_columns and not self._names:
                # Arrow's errors number the file's columns, whichever of them were asked for.
                with self._reader(pacsv.ConvertOptions()) as reader:
                    self._names = reader.schema.names
            with self._reader(self._convert) as reader:
                schema = self._schema = reader.schema
                self._names = self._names or schema.names
                # A delimiter at the end of every line makes a column with no name and no values.
                unused = {i for i, f in enumerate(schema) if not f.name and f.type == pa.null()}
                for batch in reader:
                    if last is None and self._retyped(batch):
                        return None
                    if len(self._names) > 1 and not has_blanks and self._quoted is None:
                        has_blanks = bool(pc.any(cells.blank_rows(batch)).as_py())
                    last, size = batch, size + batch.nbytes
                    kept = (
                        [*kept, batch] if kept is not None and size <= streams.KEPT_BYTES else None
                    )
        except pa.ArrowInvalid as error:
            if self._adapted(str(error)):
                return None
            raise
        if last is not None and last.num_rows:
            self._check_last_quote(last)
        return schema, kept, has_blanks, unused

    def _set_type(self, name: str, data_type: pa.DataType) -> None:
        self._convert.column_types = {**self._convert.column_types, name: data_type}

    def _adapted(self, message: str) -> bool:
        """Change an option so that the row that Arrow refused can be read, if one would do."""
        if "invalid UTF8" in message:
            raise UnreadableError(self._wrong_encoding(message))
        match = re.search(r"column #(\d+):.*?error to (.+?): invalid value '(.*)'", message, re.S)
        if match is None or not self._names or (name := self._names[int(match[1])]) in self._chosen:
            return False
        if self._convert.column_types.get(name) == pa.string():
            return False
        value = match[3]
        if "," in value and re.match(cells.COMMA_DECIMAL, value) and self._may_use_decimal_commas():
            if re.match(cells.COMMA_THOUSANDS, value):
                raise cells.doubtful_comma(name, value)
            self._convert.decimal_point = ","
            return True
        wider = self._wider(match[2], value, self._convert.column_types.get(name))
        if wider == pa.string() and match[2] != "null":
            self._warn(name, f"is read as text, since {value!r} is not like its other values")
        self._set_type(name, wider)
        return True

    def _wider(self, current: str, value: str, tried: pa.DataType | None) -> pa.DataType:
        probe = copy.copy(self._convert)
        probe.column_types, probe.include_columns = {}, []
        line = 'x\n"{}"\n'.format(value.replace('"', '""'))
        needed = (
            pacsv.read_csv(pa.BufferReader(line.encode()), convert_options=probe).schema[0].type
        )
        fits = (
            current == "null"
            or (current == "int64" and needed == pa.float64() and not value.strip("+- ").isdigit())
            or (current in ("date32[day]", "timestamp[s]") and pa.types.is_timestamp(needed))
        )
        known = current != "null" and getattr(needed, "tz", None)
        return needed if fits and needed not in (tried, pa.null()) and not known else pa.string()

    def _retyped(self, batch: pa.RecordBatch) -> bool:
        """Look at the types that Arrow has guessed. Return True if any had to be changed."""
        text = dict(zip(self._names, dialect.columns(self._sample, len(self._names)), strict=True))
        open_columns = [
            (each, column)
            for each, column in zip(batch.schema, batch.columns, strict=True)
            if each.name not in self._convert.column_types
        ]
        quoted = set(itertools.compress(self._names, self._quoted or ()))
        for each, column in open_columns:
            if each.name in quoted and each.type in (pa.int64(), pa.float64(), pa.bool_()):
                self._set_type(each.name, pa.string())
                return True
            if each.type == pa.binary():
                raise UnreadableError(self._wrong_encoding(f"in the column {each.name!r}"))
            if each.type == pa.float64() and self._are_huge_integers(each.name, column):
                self._set_type(each.name, pa.string())  # Too long for int64; a float would round.
                return True
        open_columns = [(each, column) for each, column in open_columns if each.name not in quoted]
        strings = [(f.name, column) for f, column in open_columns if f.type == pa.string()]
        if self._may_use_decimal_commas() and cells.has_decimal_commas(
            strings, self._convert.null_values
        ):
            self._convert.decimal_point = ","
            return True
        for each, column in open_columns:
            values = text.get(each.name, [])
            if each.type == pa.float64() and self._parse.delimiter == ";":
                cells.refuse_doubtful_points(each.name, values)
            elif each.type == pa.int64() and (code := dialect.first_code(values)):
                self._warn(each.name, f"is read as integers, so {code!r} loses its form")
            elif each.type == pa.string():
                values += cells.late_word(values, column, self._convert.null_values)
                reason = dialect.why_not_numbers(values, self._convert.decimal_point)
                if reason and all(re.match(cells.COMMA_DECIMAL, value) for value in values):
                    reason += f". If its commas mark decimals, pass {cells.DECIMAL_POINT}"
                if reason:
                    self._warn(each.name, f"is read as text, since {reason}")
        if len(self._names) > 1 and all(name.startswith(" ") for name in self._names[1:]):
            self._warn(self._names[1], "keeps the space after each delimiter, as do the others")
        return False

    def _are_huge_integers(self, name: str, floats: pa.Array) -> bool:
        if (pc.max(pc.abs(floats)).as_py() or 0) < 2**63:
            return False
        as_text = copy.copy(self._convert)
        as_text.column_types = {**as_text.column_types, name: pa.string()}
        as_text.strings_can_be_null = True
        with self._reader(as_text) as reader:
            text = reader.read_next_batch().column(reader.schema.names.index(name))
        return cells.all_match(text, r"^\s*[-+]?\d+\s*$")

    def _may_use_decimal_commas(self) -> bool:
        taken = self._parse.delimiter == "," or pa.float64() in self._schema.types
        return self._convert.decimal_point == "." and not taken

    def _warn(self, name: str, problem: str) -> None:
        if self._warns and name not in self._warned and name not in self._chosen:
            self._warned.add(name)
            logger.warning(
                "%s: the column %r %s. Give its type in %s to silence this.",
                *(
                    uris.scrub(self._path),
                    name,
                    problem,
                    "pyarrow.csv.ConvertOptions(column_types=...)",
                ),
            )

    def _check_last_quote(self, batch: pa.RecordBatch) -> None:
        """A quote that is never closed makes Arrow take the rest of the file as one value."""
        value, quote = batch.columns[-1][-1].as_py(), self._parse.quote_char
        if not (quote and isinstance(value, str) and re.search(r"[\r\n]", value)):
            return
        decoder, tail = codecs.getincrementaldecoder(self._read.encoding)(), ""
        with self._open() as stream:
            while chunk := stream.read(streams.CHUNK_BYTES):
                tail = (tail + decoder.decode(chunk))[-len(value) * 2 - 1024 :]
        if tail.endswith(quote + value.replace(quote, quote * 2)) or quote != tail.rstrip()[-1:]:
            raise UnreadableError(
                f"has a quote that is never closed, before {value[:40]!r}. If quotes are ordinary "
                "text in this file, pass parse_options=pyarrow.csv.ParseOptions(quote_char=False)."
            )

    def _wrong_encoding(self, detail: str) -> str:
        return (
            f"is not valid {self._read.encoding} text ({detail}). Name its encoding; for Excel's "
            "CSV on Western Windows, pass encoding='cp1252'."
        )


def _without_lines(text: str, count: int) -> str:
    return "".join(io.StringIO(text, newline="").readlines()[count:]) if count else text


def _advice(message: str) -> str:
    if "straddl" in message or "cannot infer number of columns" in message:
        return (
            ". A quote is never closed, or a row is very long; for that, pass a larger "
            "read_options=pyarrow.csv.ReadOptions(block_size=...)."
        )
    if "Expected" in message:
        return (
            ". Every row needs as many cells as the header. Check the delimiter and the quotes "
            "(parse_options=pyarrow.csv.ParseOptions(...), whose invalid_row_handler can skip such "
            f"rows), or skip a title with {dialect.SKIP_ROWS.format('N')}."
        )
    return ""
