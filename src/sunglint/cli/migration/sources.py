"""Python in a script or a notebook, and how to edit it so that every other byte stays."""

from __future__ import annotations

import ast
import codecs
import contextlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CODING = re.compile(
    rb"(?:[ \t\f]*(?:#[^\r\n]*)?(?:\r\n|\r|\n))??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)"
)
_LINE_END = re.compile(r"\r\n|\r|\n")
_JSON_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
_CELL_SOURCE = re.compile(rf'"source"\s*:\s*({_JSON_STRING}|\[(?:\s*{_JSON_STRING}\s*,?)*\s*\])')
_JSON_CHARACTER = re.compile(r"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u....|\\.|.", re.DOTALL)
# These cell magics are followed by Python.
_PYTHON_MAGICS = ("%%time", "%%capture", "%%prun", "%%writefile")


class UnreadableError(Exception):
    """The file cannot be understood. The message says why, and where."""


class Edit(NamedTuple):
    """Replaces a span of the file's text."""

    start: int
    end: int
    text: str


class Passage:
    """A script, or one cell of a notebook."""

    def __init__(self, code: str, offsets: Sequence[int], cell: int | None = None) -> None:
        """`offsets` holds the place in the file of each character of `code`."""
        self.code = code
        self.cell = cell
        self._offsets = offsets
        self._line_starts = [0, *(end.end() for end in _LINE_END.finditer(code))]
        self.tree = self._parse()

    def where(self, line: int) -> str:
        return str(line) if self.cell is None else f"cell {self.cell}:{line}"

    def start_of(self, node: ast.stmt | ast.alias) -> int:
        start = self._line_starts[node.lineno - 1]
        # A column counts bytes of UTF-8.
        before = self.code[start : start + node.col_offset].encode()[: node.col_offset]
        return start + len(before.decode())

    def edit(self, start: int, end: int, text: str) -> Edit:
        """Replace `code[start:end]`, which is not empty, and ends in a letter."""
        return Edit(self._offsets[start], self._offsets[end - 1] + 1, text)

    def _parse(self) -> ast.Module:
        lines = _LINE_END.split(self.code)
        while True:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    return ast.parse("\n".join(lines))
            except SyntaxError as error:
                if self.cell is None or not _blank_magic(lines, (error.lineno or 1) - 1):
                    where = self.where(error.lineno or 1)
                    raise UnreadableError(f"{where}: not Python: {error.msg}") from None
            except (ValueError, RecursionError, MemoryError) as error:
                raise UnreadableError(f"1: not Python: {error}") from None


class Source:
    """A file's text, decoded so that encoding it again gives the same bytes."""

    def __init__(self, raw: bytes, is_notebook: bool) -> None:
        self._bom = next((bom for bom in _BOMS if raw.startswith(bom)), b"")
        self._is_notebook = is_notebook
        body = raw[len(self._bom) :]
        declared = _CODING.match(body)
        # Latin-1 keeps any bytes, and the imports that matter are ASCII in every such encoding.
        guesses = (declared[1].decode() if declared else "utf-8", "utf-8", "latin-1")
        for encoding in (_BOMS[self._bom],) if self._bom else guesses:
            with contextlib.suppress(UnicodeError, LookupError):
                self.text, self._encoding = body.decode(encoding), encoding
                if self.text.encode(encoding) == body:
                    return
        raise UnreadableError(f"1: it is marked as {encoding}, and is not")

    def passages(self) -> list[Passage]:
        if self._is_notebook:
            return list(_cells(self.text))
        return [Passage(self.text, range(len(self.text)))]

    def edited(self, edits: list[Edit]) -> str:
        text = self.text
        for start, end, replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        return text

    def encode(self, text: str) -> bytes:
        return self._bom + text.encode(self._encoding)

    def encode_for_diff(self, text: str) -> bytes:
        """As in the file, for `patch`; but neither that nor a terminal reads UTF-16."""
        return (
            text.encode() if self._encoding.startswith(("utf-16", "utf-32")) else self.encode(text)
        )


def _cells(text: str) -> Iterator[Passage]:
    try:
        cells = [(cell["cell_type"], cell["source"]) for cell in json.loads(text)["cells"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnreadableError(f"1: not a Jupyter notebook: {error!r}") from None
    # Writing the JSON out again would change its layout, so each cell is found in the text.
    candidates = _CELL_SOURCE.finditer(text)
    for number, (kind, source) in enumerate(cells, start=1):
        found = next((each for each in candidates if json.loads(each[1]) == source), None)
        if found is None:
            raise UnreadableError(f"cell {number}:1: its source is not text")
        code = "".join(source)
        is_python = not code.startswith("%%") or code.startswith(_PYTHON_MAGICS)
        if kind == "code" and is_python:
            offsets = [
                character.start()
                for string in re.compile(_JSON_STRING).finditer(text, *found.span(1))
                for character in _JSON_CHARACTER.finditer(
                    text, string.start() + 1, string.end() - 1
                )
            ]
            yield Passage(code, offsets, number)


def _blank_magic(lines: list[str], index: int) -> bool:
    """Replace a line that only IPython understands. Return False if it is not one."""
    line = lines[index] if index < len(lines) else ""
    if not re.match(r"\s*([%!?]|[\w.]+\s*=\s*[%!]|[\w.]+\?+\s*$|(pip|ls|cd|cat) )", line):
        return False
    indent = line[: len(line) - len(line.lstrip())]
    lines[index] = f"{indent}pass"
    while line.endswith("\\") and index + 1 < len(lines):
        index += 1
        line, lines[index] = lines[index], ""
    return True
