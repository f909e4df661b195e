"""Reads a CSV column as numbers or as times, however it was spelled, and never by guessing."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?|[-+]?\d{1,3}(\.\d{3})+,\d+")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{point}\d*)?")
    for mark, point in (",.", ".,")
}
_SPACED = re.compile(r"(?<=\d)[\s'](?=\d{3}(\D|$))")
_MOMENT = re.compile(
    r"(?:(?P<first>\d{1,4})[-/.](?P<second>\d\d?)[-/.](?P<third>\d{1,4})(?:T|,?\s+))?"
    r"(?P<hours>\d\d?):(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[AP]M)?\s*(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?",
    re.IGNORECASE,
)
# No Unix time in seconds is this large, so it must be in thousandths of the unit before.
_LATEST_SECONDS = 1e11
_UNIT_S = {"ms": 0.001, "seconds": 1, "days": 86_400}
# The years 2009 to 2064, as a spreadsheet counts days.
_SERIAL_DAYS = 40_000, 60_000
_AMBIGUOUS = (
    "and the {} may mark thousands or decimals. Save the file with commas between fields, "
    "decimal points, and no thousands separators."
)
_EPOCH = datetime.date(1970, 1, 1)
_NOT_A_TIME = (
    "which is not seconds or a time such as 2025-01-31 14:00:05.25. "
    "For another form, give --time-format."
)
_NOT_LIKE_THE_REST = "which is not a number with a decimal comma, as others in its column are."


class RowError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")
        self.line = line


class Column(NamedTuple):
    name: str
    cells: list[str]
    lines: list[int]
    delimiter: str

    def error(self, index: int, problem: str) -> RowError:
        return RowError(self.lines[index], f"{self.name} is {self.cells[index][:60]!r}, {problem}")

    def read(self, parse: Callable[[str], float], problem: str) -> list[float]:
        values: list[float] = []
        try:
            for cell in self.cells:
                if not math.isfinite(value := parse(cell)):
                    raise ValueError
                values.append(value)
        except (ValueError, OverflowError):
            raise self.error(len(values), problem) from None
        return values


def numbers(column: Column) -> list[float]:
    """The other cells of the column settle whether 1,234 is a thousand or about one."""
    cells = column.cells
    commas = [index for index, cell in enumerate(cells) if "," in cell]
    grouped = _GROUPED[","].fullmatch
    is_decimal = any(
        _DECIMAL_COMMA.fullmatch(cell := _SPACED.sub("", cells[index])) and not grouped(cell)
        for index in commas
    )
    is_grouping = any("." in cell or cell.count(",") > 1 for cell in cells)
    if commas and not (is_decimal or is_grouping) and grouped(cells[commas[0]]):
        raise column.error(commas[0], _AMBIGUOUS.format("comma"))
    points = [index for index, cell in enumerate(cells) if "." in cell]
    # Where semicolons part the fields, a point usually marks thousands.
    may_group = column.delimiter == ";" and points and not commas
    if may_group and all(_GROUPED["."].fullmatch(cells[index]) for index in points):
        raise column.error(points[0], _AMBIGUOUS.format("point"))
    mark, point = ".," if is_decimal else ",."

    def parse(cell: str) -> float:
        cell = _SPACED.sub("", cell)
        if mark in cell and not _GROUPED[mark].fullmatch(cell):
            raise ValueError
        return float(cell.replace(mark, "").replace(point, "."))

    return column.read(parse, "which is not a number." if not is_decimal else _NOT_LIKE_THE_REST)


def is_time(cell: str) -> bool:
    return bool(_MOMENT.fullmatch(cell) or re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", cell))


def seconds(column: Column, time_format: str | None) -> list[float]:
    """Times from any origin, given as dates, as times of day or as numbers."""
    if time_format in _UNIT_S:
        times = [value * _UNIT_S[time_format] for value in numbers(column)]
        for index in (index for index, each in enumerate(times) if math.isinf(each)):
            raise column.error(index, "which is too large for a time.")
        return times
    if time_format is not None:
        try:
            return column.read(
                lambda cell: _since_epoch(datetime.datetime.strptime(cell, time_format)),
                f"which does not fit the format {time_format!r}.",
            )
        except re.error:
            raise ValueError(f"the time format {time_format!r} repeats a field.") from None
    if first := _MOMENT.fullmatch(column.cells[0]):
        return _moments(column, first)
    if not is_time(_SPACED.sub("", column.cells[0])):
        raise column.error(0, _NOT_A_TIME)
    values = numbers(column)
    if _SERIAL_DAYS[0] < min(values) < max(values) < min(min(values) + 7, _SERIAL_DAYS[1]):
        raise column.error(
            0, "which may be a spreadsheet's date. Give --time-format days, or else seconds."
        )
    per_second = 1000.0 if re.search(r"(?i)[\W_]ms\W?$", column.name) else 1.0
    while min(values) / per_second > _LATEST_SECONDS:
        per_second *= 1000
    return [value / per_second for value in values]


def _moments(column: Column, first: re.Match[str]) -> list[float]:
    orders = [(0, 1, 2)] if len(first["first"] or "year") == 4 else [(2, 1, 0), (2, 0, 1)]
    problem = f"which is not a time in the form of line {column.lines[0]}."
    readings, failures = [], []
    for order in orders:
        try:
            readings.append(column.read(partial(_moment, order=order, like=first), problem))
        except RowError as error:
            failures.append(error)
    if not readings:
        # The order that fits more of the file names the row that is really at fault.
        raise max(failures, key=lambda error: error.line)
    for index, (one, other) in enumerate(zip(readings[0], readings[-1], strict=True)):
        if abs((one - readings[0][0]) - (other - readings[-1][0])) > 1:
            raise column.error(
                index,
                "and its day may come before or after its month. "
                "Give --time-format, such as '%d/%m/%Y %H:%M:%S'.",
            )
    return readings[0]


def _moment(cell: str, order: tuple[int, ...], like: re.Match[str]) -> float:
    match = _MOMENT.fullmatch(cell)
    if not match or any(bool(match[part]) != bool(like[part]) for part in ("first", "zone")):
        raise ValueError
    hours, days, offset_minutes = int(match["hours"]), 0, 0
    if hours > (12 if match["half"] else 23):
        raise ValueError
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"].upper() == "PM")
    if match["first"]:
        parts = match.group("first", "second", "third")
        year, month, day = (int(parts[place]) for place in order)
        days = (datetime.date(year + 2000 * (year < 100), month, day) - _EPOCH).days
    if (zone := (match["zone"] or "Z").replace(":", ""))[0] in "+-":
        offset_minutes = int(zone[:3]) * 60 + int(zone[0] + (zone[3:] or "0"))
    minutes = (days * 24 + hours) * 60 + int(match["minutes"]) - offset_minutes
    return minutes * 60 + float((match["seconds"] or "0").replace(",", "."))


def _since_epoch(moment: datetime.datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or datetime.timezone.utc).timestamp()
