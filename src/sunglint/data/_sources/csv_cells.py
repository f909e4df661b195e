"""Judges a CSV file's cells: blank rows, and what its commas and points mean in numbers. Pure."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from sunglint.data._sources.file_format import UnreadableError

_COLUMN_TYPES = "convert_options=pyarrow.csv.ConvertOptions(column_types={{{!r}: {!r}}})"
DECIMAL_POINT = "convert_options=pyarrow.csv.ConvertOptions(decimal_point=',')"

COMMA_DECIMAL = r"^\s*([-+]?\d+(,\d+)?([eE][-+]?\d+)?)?\s*$"
COMMA_THOUSANDS = r"^\s*([-+]?([1-9]\d{0,2}(,\d{3})*|0))?\s*$"
_ANY_NUMBER = r"^\s*[-+]?\d*[.,]?\d+([eE][-+]?\d+)?\s*$"
_TOTAL = re.compile(r"(grand |sub-? ?)?totals?:?|gesamt|summe", re.IGNORECASE)
_POINT_THOUSANDS = r"[-+]?[1-9]\d{0,2}(\.\d{3})?|0"


def has_decimal_commas(strings: list[tuple[str, pa.Array]], null_values: Sequence[str]) -> bool:
    nulls = pa.array(null_values, pa.string())
    doubtful = None
    for name, column in strings:
        column = column.filter(pc.invert(pc.is_in(column, nulls)))
        if all_match(column, COMMA_DECIMAL):
            if not all_match(column, COMMA_THOUSANDS):
                return True
            doubtful = name, column.filter(pc.match_substring(column, ","))[0].as_py()
    if doubtful:
        raise doubtful_comma(*doubtful)
    return False


def doubtful_comma(name: str, value: str) -> UnreadableError:
    return UnreadableError(
        f"has {value!r} in the column {name!r}, where the comma may mark decimals or thousands. "
        f"For decimals, pass {DECIMAL_POINT}. To keep the text, pass "
        f"{_COLUMN_TYPES.format(name, 'string')}."
    )


def refuse_doubtful_points(name: str, values: Sequence[str]) -> None:
    """Where semicolons divide the cells, 1.200 usually means twelve hundred."""
    example = next((value for value in values if "." in value), None)
    if example and all(re.fullmatch(_POINT_THOUSANDS, value) for value in values):
        raise UnreadableError(
            f"has {example!r} in the column {name!r}, where the point may mark decimals or "
            f"thousands. For decimals, pass {_COLUMN_TYPES.format(name, 'float64')}; to keep the "
            "text, write 'string' there."
        )


def late_word(sample: Sequence[str], column: pa.Array, null_values: Sequence[str]) -> list[str]:
    """In a text column that begins with numbers alone, the first value that is not one."""
    if not (sample and all(re.match(_ANY_NUMBER, value) for value in sample)):
        return []
    is_null = pc.is_in(column, pa.array(null_values, pa.string()))
    words = column.filter(pc.invert(pc.or_(is_null, pc.match_substring_regex(column, _ANY_NUMBER))))
    return list(words[:1].to_pylist())


def all_match(column: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())


def blank_rows(batch: pa.RecordBatch) -> pa.Array:
    if any(not c.null_count and c.type != pa.string() for c in batch.columns):
        return pa.repeat(False, batch.num_rows)
    blanks = (
        pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)
        if column.type == pa.string()
        else column.is_null()
        for column in batch.columns
    )
    return functools.reduce(pc.and_, blanks)


def total_label(last: pa.Table) -> tuple[str, str] | None:
    """The column and the word by which a spreadsheet marks this row as the sum of the others."""
    cells = ((name, cell[0].as_py()) for name, cell in zip(last.column_names, last, strict=True))
    filled = ((name, value) for name, value in cells if value not in (None, ""))
    name, value = next(filled, ("", ""))
    is_label = isinstance(value, str) and _TOTAL.fullmatch(value.strip())
    return (name, value) if is_label and any(filled) else None


def skip_if_blank(row: pacsv.InvalidRow) -> str:
    return "error" if row.text.strip(" \t,;|\x1a") else "skip"
