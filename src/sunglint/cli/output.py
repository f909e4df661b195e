"""Rows for people and for programs. Whatever a row holds stays text in every format."""

from __future__ import annotations

import csv
import datetime
import enum
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

# Control characters, and those that reverse the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_HARMLESS = re.compile(r"(\x1b\[[0-9;]*m|\r)")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t")
_TIME_COLUMN = re.compile(r"time_ms|(start|end|creation)_time(_ms)?")
_WIDEST_CELL = 100


class Format(str, enum.Enum):
    table = "table"
    json = "json"
    yaml = "yaml"
    csv = "csv"


def printable(text: str) -> str:
    """`text` with terminal escapes spelled out. Tabs and line ends stay."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(text: str) -> None:
    """A remark for the reader, kept out of what a program would parse."""
    print(printable(text), file=sys.stderr)


def show_log(pieces: Iterable[bytes]) -> None:
    """Byte for byte, except on a terminal. There only colours and progress bars pass as escapes."""
    is_terminal = sys.stdout.isatty()
    for data in pieces:
        if is_terminal:
            parts = _HARMLESS.split(data.decode(errors="backslashreplace"))
            parts[::2] = map(printable, parts[::2])
            data = "".join(parts).encode()
        sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def show_rows(rows: Sequence[Row], columns: Sequence[str], output: Format) -> None:
    if output is Format.table:
        show_table(rows, columns)
    elif output is Format.csv:
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_csv_cell(row.get(column)) for column in columns] for row in rows)
    else:
        show_value(rows, output)


def show_value(value: Any, output: Format) -> None:
    """JSON if that is asked for, and otherwise YAML, which people can read too."""
    if output is Format.json:
        print(json.dumps(value, indent=2))
        return
    import yaml

    class Dumper(yaml.SafeDumper):
        """Shows a traceback as a block of lines."""

    def represent(dumper: Dumper, text: str) -> yaml.Node:
        style = "|" if "\n" in text else None
        # Quotes escape what a terminal would obey. Some parsers read an id as a number without.
        if _UNSAFE.search(text) or re.fullmatch(r"[-+.\d]\S*", text):
            style = '"'
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)

    Dumper.add_representer(str, represent)
    yaml.dump(value, sys.stdout, Dumper, sort_keys=False, allow_unicode=True, width=_WIDEST_CELL)


def show_table(rows: Sequence[Row], columns: Sequence[str]) -> None:
    """One line a row, so that grep works. A column that is empty throughout is left out."""
    from rich.cells import cell_len

    lines: list[list[str]] = [[] for _ in range(len(rows) + 1)]
    for column in columns:
        values = [row.get(column) for row in rows]
        # A column may bear the name of a user's resource.
        is_time = _TIME_COLUMN.fullmatch(column) and str not in map(type, values)
        cells = [_clock(value) if is_time else _table_cell(column, value) for value in values]
        if any(cells):
            cells.insert(0, _one_line((column.removesuffix("_ms") if is_time else column).upper()))
            width = max(map(cell_len, cells))
            to_right = not is_time and all(
                type(each) in (int, float, type(None)) for each in values
            )
            for line, cell in zip(lines, cells, strict=True):
                padding = " " * (width - cell_len(cell))
                line.append(padding + cell if to_right else cell + padding)
    if rows:
        print("\n".join("  ".join(line).rstrip() for line in lines))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _table_cell(column: str, value: Any) -> str:
    if value is None or value in ({}, []):
        return ""
    if isinstance(value, float):
        return f"{value:,.3f}".rstrip("0").removesuffix(".")
    if isinstance(value, dict):
        value = " ".join(f"{key}={_text(each)}" for key, each in value.items())
    text = _one_line(_text(value))
    is_cut = len(text) > _WIDEST_CELL and not column.endswith(("reason", "fields"))
    return f"{text[: _WIDEST_CELL - 3]}..." if is_cut else text


def _clock(milliseconds: float | None) -> str:
    if not milliseconds:  # Ray's columns hold 0 for an end that has not come.
        return ""
    return datetime.datetime.fromtimestamp(milliseconds / 1000).isoformat(" ", "milliseconds")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _csv_cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = printable(_text(value))
    # A spreadsheet would run it as a formula.
    return f"'{text}" if text.lstrip(" \n").startswith(_FORMULA_STARTS) else text


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
