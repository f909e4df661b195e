"""The bytes of a file: decompressed, as UTF-8, in runs of whole records, or one span of them."""

from __future__ import annotations

import codecs
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import uris
from sunglint.data._sources.file_format import UnreadableError
from sunglint.data._sources.files import CODECS, File

CHUNK_BYTES = 4 * 2**20
SPAN_BYTES = 16 * 2**20
"""A text file at least twice this large is read in spans, if it can be."""
KEPT_BYTES = 32 * 2**20
"""A file whose columns are larger than this is parsed a second time, rather than held."""
LINE_FEED = re.compile(rb"\n")

_SEARCH_BYTES = 64 * 2**10
_COMPRESSED = {b"\x1f\x8b\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4"}
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Use read_parquet",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
}


class Span(NamedTuple):
    """The records of a file that begin after one offset, up to the first to begin after another."""

    start: int
    stop: int


def spans_of(file: File) -> list[Span]:
    """None for a small or compressed file. They depend on nothing but the file, as row ids must."""
    count = file.size // SPAN_BYTES
    if count < 2 or codec_named(file.path):
        return []
    offsets = (file.size * part // count for part in range(count + 1))
    return [Span(*pair) for pair in itertools.pairwise(offsets)]


def read_span(source: pa.NativeFile, span: Span, between: re.Pattern[bytes]) -> Iterator[bytes]:
    """The span's bytes. A record begins where a match of `between` ends."""
    start = span.start and _next_record(source, span.start, between)
    stop = _next_record(source, span.stop, between)
    for offset in range(start, stop, CHUNK_BYTES):
        yield source.read_at(min(CHUNK_BYTES, stop - offset), offset)


def _next_record(source: pa.NativeFile, offset: int, between: re.Pattern[bytes]) -> int:
    size, window = int(source.size()), _SEARCH_BYTES
    while offset < size:
        if match := between.search(source.read_at(min(window, size - offset), offset)):
            return offset + match.end()
        if offset + window >= size:
            break
        window *= 4
    return size


def codec_named(path: str) -> str | None:
    return CODECS.get(uris.without_secrets(path).rpartition(".")[2].lower())


def open_by_name(
    filesystem: pafs.FileSystem, path: str, options: Mapping[str, Any]
) -> pa.NativeFile:
    """A stream of a file that may hold any bytes, so only its name says if it is compressed."""
    return filesystem.open_input_stream(path, **{"compression": codec_named(path), **options})


def read_all(stream: pa.NativeFile) -> bytes:
    """In large pieces, as each read of an object store is a request."""
    return b"".join(_chunks(stream))


def _chunks(stream: pa.NativeFile) -> Iterator[bytes]:
    size = _SEARCH_BYTES  # Each read allocates all that it asks for, and most files are small.
    while chunk := stream.read(size):
        yield chunk
        size = CHUNK_BYTES if len(chunk) == size else size


def codec_of(head: bytes, path: str) -> str | None:
    """Of a text file. Its first bytes outrank its name, as browsers unpack what they download."""
    found = next((codec for magic, codec in _COMPRESSED.items() if head.startswith(magic)), None)
    named = codec_named(path)
    return found or (None if named == "gzip" else named)


def text_options(
    filesystem: pafs.FileSystem, path: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of `open_input_stream` for a text file."""
    if given.get("compression", "detect") != "detect":
        return dict(given)
    with filesystem.open_input_stream(path, compression=None) as raw:
        return {**given, "compression": codec_of(raw.read(4), path)}


def read_chunks(
    filesystem: pafs.FileSystem, path: str, options: Mapping[str, Any]
) -> Iterator[bytes]:
    with filesystem.open_input_stream(path, **options) as stream:
        yield from _chunks(stream)


def check_encoding(encoding: str) -> str:
    try:
        return codecs.lookup(encoding).name
    except (LookupError, TypeError):
        raise ValueError(f"{encoding!r} is not the name of an encoding.") from None


def detect_encoding(head: bytes, given: str = "utf8") -> str:
    """`given`, unless that is the default and the file is plainly something else."""
    if codecs.lookup(given).name != "utf-8":
        return given
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise UnreadableError(f"is {description}.")
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    start = head[:512]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 > 4 * min(even, odd):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf8"


def is_plain_utf8(head: bytes, path: str, encoding: str, options: Mapping[str, Any]) -> bool:
    """Whether a file that starts with `head` can be read from its middle."""
    codec = options.get("compression", "detect")
    if codec_of(head, path) if codec == "detect" else codec:
        return False
    return codecs.lookup(detect_encoding(head, encoding)).name == "utf-8"


def as_utf8(chunks: Iterable[bytes], encoding: str, is_start: bool = True) -> Iterator[bytes]:
    """The text as valid UTF-8, with no byte-order mark."""
    chunks = iter(chunks)
    head = next(chunks, b"")
    encoding = detect_encoding(head, encoding) if is_start else encoding
    decoder = codecs.getincrementaldecoder(encoding)()
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    try:
        for chunk in itertools.chain([head], chunks):
            if not (is_utf8 and chunk.isascii() and not decoder.getstate()[0]):
                chunk = decoder.decode(chunk).encode()
            yield chunk.removeprefix(codecs.BOM_UTF8) if is_start else chunk
            is_start = False
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        near = ""
        if isinstance(error, UnicodeDecodeError):
            near = f" near {error.object[max(0, error.start - 20) : error.end + 10]!r}"
        raise UnreadableError(
            f"is not valid {encoding} text{near}. Name its encoding; for a file saved on Western "
            "Windows, pass encoding='cp1252'."
        ) from None


def whole_records(chunks: Iterable[bytes], last_end: Callable[[bytes], int]) -> Iterator[bytes]:
    """Cut a stream where `last_end` says that the last whole record in some bytes ends, or 0."""
    held, wanted = b"", CHUNK_BYTES
    for chunk in chunks:
        held += chunk
        if len(held) < wanted:
            continue
        if end := last_end(held):
            yield held[:end]
        held, wanted = held[end:], CHUNK_BYTES if end else 2 * len(held)
    yield held
