"""Reads text files, a row for each line."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs

from sunglint.data._blocks.block import Block
from sunglint.data._sources import streams
from sunglint.data._sources.file_format import FileFormat, Fragment
from sunglint.data._sources.files import File


@dataclass(frozen=True)
class TextFormat(FileFormat):
    encoding: str
    drop_empty_lines: bool
    stream_options: Mapping[str, Any]
    name = "ReadText"

    def fragments(self, file: File) -> list[Fragment]:
        spans = streams.spans_of(file)
        parts = [Fragment(file.path, s.stop - s.start, None, s, s.start) for s in spans]
        return parts or super().fragments(file)

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        if (span := fragment.part) is not None:
            with filesystem.open_input_file(fragment.path) as source:
                head = source.read_at(512, 0)
                if streams.is_plain_utf8(head, fragment.path, self.encoding, self.stream_options):
                    chunks = streams.read_span(source, span, streams.LINE_FEED)
                    yield from self._lines(streams.as_utf8(chunks, "utf8", not span.start))
                    return
            if span.start:
                # The first span stands for all of a file that cannot be divided.
                yield from self._lines([])
                return
        options = streams.text_options(filesystem, fragment.path, self.stream_options)
        chunks = streams.read_chunks(filesystem, fragment.path, options)
        yield from self._lines(streams.as_utf8(chunks, self.encoding))

    def _lines(self, chunks: Iterable[bytes]) -> Iterator[Block]:
        for text in streams.whole_records(chunks, _last_line_end):
            if b"\r" in text:
                text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            lines = pc.split_pattern(pa.array([text], pa.string()), "\n").flatten()
            if not text or text.endswith(b"\n"):
                lines = lines[:-1]
            if self.drop_empty_lines:
                lines = lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines), ""))
            yield pa.table({"text": lines})


def _last_line_end(text: bytes) -> int:
    # A carriage return at the very end may be the first half of a line's ending.
    return max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1
