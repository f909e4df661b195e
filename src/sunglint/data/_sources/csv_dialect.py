"""Works out how a CSV file was saved, from its first bytes. Pure.

Where the evidence is clear the file is read as its author meant it. Where it is not, the error
names the option that settles the matter. Nothing is decided here that the user has decided.
"""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sunglint.data._sources.file_format import UnreadableError

DELIMITERS = (",", ";", "\t", "|")

_SAMPLE_ROWS = 500
_NULLS = frozenset({"", "na", "n/a", "nan", "null", "none", "#n/a"})
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)*|[.,]\d+)([eE][-+]?\d+)?|\d{4}-\d\d-\d\d([T ].*)?")
_DECORATED_NUMBER = re.compile(r"\(?[-+\u2212]?[$€£¥]?\s?-?\d[\d.,'\u2019\s]*\s?[%€$£]?\)?-?")
_DATE_OR_ADDRESS = re.compile(r"\d+\.\d\d?\.\d+(\.\d+)?|\d+(\.\d+){3}")

SKIP_ROWS = "read_options=pyarrow.csv.ReadOptions(skip_rows={})"
DELIMITER = "parse_options=pyarrow.csv.ParseOptions(delimiter={!r})"
NO_HEADER = "read_options=pyarrow.csv.ReadOptions(autogenerate_column_names=True)"


class Row(NamedTuple):
    line: int
    """How many lines come before it."""
    cells: list[str]


def split_rows(text: str, delimiter: str, complete: bool) -> list[Row]:
    """The first rows that hold anything. `complete` says that `text` is the whole file."""
    reader = csv.reader(io.StringIO(text.replace("\0", " "), newline=""), delimiter=delimiter)
    rows, line = [], 0
    try:
        for cells in itertools.islice(reader, _SAMPLE_ROWS):
            if any(cell.strip() for cell in cells):
                rows.append(Row(line, cells))
            line = reader.line_num
    except csv.Error:
        return rows  # A cell above the csv module's limit. Arrow has its own.
    return rows if complete or len(rows) < 2 else rows[:-1]


def declared_delimiter(text: str) -> str | None:
    """Excel's way to name the delimiter: a first line such as `sep=;`."""
    match = re.match(r'"?sep=(.)"?\1*[\r\n]', text, re.IGNORECASE)
    return match[1] if match else None


def detect_delimiter(text: str, complete: bool) -> str:
    """The delimiter under which most rows have the same number of cells, and more than one."""

    def score(delimiter: str) -> tuple[float, int]:
        rows = split_rows(text, delimiter, complete) if delimiter in text else []
        width, count = _usual_width(rows)
        share = count / len(rows) if rows else 0
        if width < 2:
            return 0, 0
        # A title's words may be split by anything, but a table ends with rows that agree.
        return (share if share > 0.5 or len(rows[-1].cells) == width else 0), width

    scores = {delimiter: score(delimiter) for delimiter in DELIMITERS}
    # Commas also occur inside numbers and prose, so they lose a tie to a rarer character.
    best = max(scores, key=lambda each: (scores[each][0], each in ";\t", scores[each][1]))
    return best if scores[best][0] else ","


def _usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """The commonest number of cells and how many rows have it. In a tie, the later rows win."""
    widths = Counter(len(row.cells) for row in reversed(rows))
    return widths.most_common(1)[0] if rows else (0, 0)


def find_header(rows: Sequence[Row], delimiter: str) -> int:
    """The position of the header among the rows, which is after any title."""
    width, _ = _usual_width(rows)
    position = next(
        (i for i, row in enumerate(rows) if len(row.cells) == width and not _is_title(row.cells)), 0
    )
    if width < 2 or position == 0:
        return 0
    if _heads_numbers(rows[position].cells, rows[position + 1 :]):
        return position
    first = rows[0].cells
    if sum(bool(cell.strip()) for cell in first) > 1:
        return 0  # A header after all; Arrow will name the row that does not fit it.
    if len(first) == width == 2:
        return 0
    raise UnreadableError(
        f"starts with {_shown(first[0])}, which may be a title or a header: later rows have "
        f"{width} cells. For a title, pass {SKIP_ROWS.format(rows[position].line)}. "
        + (
            f"For a single column, pass {DELIMITER.format(',')}."
            if delimiter != ","
            else f"For a header, pass {SKIP_ROWS.format(0)}; values with commas need quotes."
        )
    )


def _is_title(cells: Sequence[str]) -> bool:
    """A spreadsheet pads a title with empty cells to the table's width."""
    filled = [bool(cell.strip()) for cell in cells]
    return filled[0] and not any(filled[1:] if len(cells) < 5 else filled[2:])


def _heads_numbers(header: Sequence[str], body: Sequence[Row]) -> bool:
    """Whether a row of words stands above a column of numbers or dates, as only a header does."""
    if any(_is_number(cell) for cell in header):
        return False
    return any(
        name.strip().lower() not in _NULLS and values and all(map(_is_number, values))
        for name, values in zip(header, columns(body, len(header)), strict=True)
    )


def columns(rows: Sequence[Row], width: int) -> list[list[str]]:
    """Each column's values that are not null."""
    whole = [row.cells for row in rows if len(row.cells) == width]
    cells = [[row[index].strip() for row in whole] for index in range(width)]
    return [[cell for cell in column if cell.lower() not in _NULLS] for column in cells]


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def check_header(header: Sequence[str], body: Sequence[Row]) -> None:
    """Raise if the first row looks like data."""
    numbers = [cell.strip() for cell in header if _is_number(cell)]
    if not numbers or not body:
        return
    below = columns(body, len(header))
    if any(
        not _is_number(name) and name.strip().lower() not in _NULLS and all(map(_is_number, values))
        for name, values in zip(header, below, strict=True)
        if values
    ):
        return  # A word above numbers.
    # Columns are often named by position, year or date, in ascending order.
    if all(re.fullmatch(r"\d+", number) for number in numbers):
        order = [int(number) for number in numbers]
        years = all(1800 < year < 2200 for year in order) and order == sorted(set(order))
        positions = order == list(range(sum(bool(cell) for cell in header)))
        if positions or (years and len(order) > 1):
            return
    elif len(numbers) > 1 and all(re.fullmatch(r"\d{4}-\d\d-\d\d", n) for n in numbers):
        dated = (values for name, values in zip(header, below, strict=True) if _is_number(name))
        if not any("-" in value[1:] for values in dated for value in values):
            return
    if all(
        not all(map(_is_number, values))
        for name, values in zip(header, below, strict=True)
        if _is_number(name)
    ):
        return  # Numbers above words.
    raise UnreadableError(
        f"seems to have no header: its first row is {_shown(','.join(header))}. Pass {NO_HEADER}, "
        f"or name the columns with column_names=. If that row is the header, pass "
        f"{SKIP_ROWS.format(0)}."
    )


def quoted_columns(text: str, delimiter: str, complete: bool) -> list[bool] | None:
    """Which columns are text, in a file that quotes its header and its text, and nothing else.

    Arrow and R write so. None for any other file, such as one that quotes every cell.
    """
    if not text.startswith('"'):
        return None
    lines = re.split(r"\r?\n", re.sub(r'(?:"[^"]*")+', "\1", text), maxsplit=_SAMPLE_ROWS)
    ends_whole = complete and len(lines) <= _SAMPLE_ROWS and lines[-1]
    header, *rows = (line.split(delimiter) for line in lines[: None if ends_whole else -1] or lines)
    kinds = [set(cells) for cells in zip(*(r for r in rows if len(r) == len(header)), strict=True)]
    if set(header) != {"\1"} or all(cells == {"\1"} for cells in kinds):
        return None
    if any("\1" in cells and cells - {"\1", "", "NA"} for cells in kinds):
        return None
    # Empty cells alone may be the blank rows that a spreadsheet leaves below a quoted table.
    bare = any(cells - {"\1", ""} for cells in kinds)
    mixed = any(len(set(row)) > 1 for row in rows if len(row) == len(header))
    if len(header) > 1 and not (bare or mixed):
        return None
    return ["\1" in cells for cells in kinds]


def first_code(values: Sequence[str]) -> str | None:
    """An integer that is written as an identifier is: a postcode's 01234, or 0x1f."""
    return next((value for value in values if re.match(r"0(\d\d|[xX])", value)), None)


def why_not_numbers(values: Sequence[str], decimal_point: str) -> str | None:
    """For a text column that its author probably meant as numbers, the reason that it is not."""
    plain = rf"[-+]?[0-9]*{re.escape(decimal_point)}?[0-9]+([eE][-+]?[0-9]+)?"
    odd = [value for value in values if not re.fullmatch(plain, value)]
    if not odd or any(map(_DATE_OR_ADDRESS.fullmatch, odd)):
        return None
    a_few = len(odd) <= max(1, len(values) // 20) and len(values) > 2
    if a_few or all(map(_DECORATED_NUMBER.fullmatch, odd)):
        return f"{_shown(odd[0])} is not a plain number"
    return None


def _shown(text: str) -> str:
    return repr(text if len(text) <= 60 else f"{text[:57]}...")
