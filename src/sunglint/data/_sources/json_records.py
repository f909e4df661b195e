"""Cuts JSON into runs of whole objects, whether they are in an array or follow each other. Pure."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sunglint.data._sources import streams
from sunglint.data._sources.file_format import UnreadableError

BETWEEN_OBJECTS = re.compile(rb"\}[ \t\r]*\n\s*(?=\{)")
"""Matches only at the top level: a string holds no line break, and a nested object has a comma."""

_SPACE = re.compile(r"[ \t\r\n]*")
_IS_MARK = bytes(byte in b'[]{}",' for byte in range(256))
_DEPTH_CHANGE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def runs_of_objects(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Each run is objects with white space between them, on the lines that they were on."""
    chunks = iter(chunks)
    head = b""
    for chunk in chunks:
        if (head := head + chunk).strip():
            break
    chunks = itertools.chain([head], chunks)
    if head.lstrip().startswith(b"["):
        yield from _items(chunks)
        return
    for run in streams.whole_records(chunks, _last_object_end):
        # Files that were joined end to end keep their byte-order marks.
        yield run if run.isascii() else run.replace(b"\n" + codecs.BOM_UTF8, b"\n")


def _last_object_end(text: bytes) -> int:
    window = 2**16
    while True:
        start = max(0, len(text) - window)
        ends = [match.end() for match in BETWEEN_OBJECTS.finditer(text, start)]
        if ends or not start:
            return ends[-1] if ends else 0
        window *= 4


def _items(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The items of an array, with spaces in place of the array's own brackets and commas."""
    held, wanted, depth = b"", streams.CHUNK_BYTES, 0
    for chunk in itertools.chain(chunks, [None]):
        held += chunk or b""
        if chunk is not None and len(held) < wanted:
            continue
        places, depths = _outer_marks(held, depth)
        if not len(places):
            wanted = 2 * len(held)
            continue
        end, depth = int(places[-1]) + 1, int(depths[-1])
        run = np.frombuffer(held, np.uint8, end).copy()
        run[places] = ord(" ")
        yield run.tobytes()
        held, wanted = held[end:], streams.CHUNK_BYTES
    if held.strip() or depth:
        yield held  # If the fault is in here, the parser can say more about it.
    if depth:
        raise UnreadableError("ends before its array is closed. It may have been cut short.")


def _outer_marks(text: bytes, depth: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where the outermost array's brackets and commas are, and the depth after each."""
    if b"\\" in text:
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), np.bool_))
    marks = np.frombuffer(text, np.uint8)[places]
    in_string = np.logical_xor.accumulate(marks == ord('"'))
    places, marks = places[~in_string], marks[~in_string]
    depths = depth + np.cumsum(_DEPTH_CHANGE[marks], dtype=np.int32)
    outer = (depths == 1) & ((marks == ord("[")) | (marks == ord(",")))
    outer |= (depths == 0) & (marks == ord("]"))
    return places[outer], depths[outer]


def objects_in(run: bytes, first_line: int = 1) -> Iterator[dict[str, Any]]:
    """Parse a run slowly, to find what Arrow does not tell, such as the line of a fault."""
    text, decoder, position = run.decode(), json.JSONDecoder(), 0
    while (space := _SPACE.match(text, position)) and (start := space.end()) < len(text):
        try:
            value, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            rest = text[error.pos :].strip()
            cut = not rest or (error.msg.startswith("Unterminated") and "\n" not in rest)
            raise UnreadableError(
                f"is not valid JSON at line {first_line + error.lineno - 1}: "
                f"{error.msg.removesuffix(' at')}, at {rest[:30]!r}."
                + (" It may have been cut short." if cut else "")
            ) from None
        if not isinstance(value, dict):
            line = first_line + text.count("\n", 0, start)
            raise UnreadableError(
                f"has {text[start:position][:30]} at line {line}, where a row should be an object "
                'such as {"name": value}. For other JSON, use read_text or read_binary_files, and '
                "parse it in map()."
            )
        yield value
