"""The requests to replay, from a CSV file or from the load that a session recorded."""

from __future__ import annotations

import codecs
import csv
import io
import itertools
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from sunglint.core.spelling import suggestion
from sunglint.serve._autoscaling.journal import Interval
from sunglint.serve._replay.cells import Column, RowError, is_time, numbers, seconds
from sunglint.serve._replay.formula import CONSTANT, Terms, parse_formula
from sunglint.serve._replay.simulation import Request

Rows = Iterator[tuple[int, list[str]]]
"""Each row's line number and cells."""

MOST_BYTES = 256 * 2**20
MOST_REQUESTS = 2_000_000
LONGEST_S = 7 * 86_400
LONGEST_SERVICE_S = 86_400

# The first wins a tie, so that a comma in a lone column is part of its number.
_DELIMITERS = "\t;|,"
_LINES_BEFORE_HEADER = 20
# Not a bare "#", which begins a spreadsheet's errors.
_COMMENTS = ("# ", "```")
_TIME_NAME = re.compile(r"(timestamp|datetime|time|ts|t|arrival(time)?|arrive[sd]at)(s|ms|utc)?")
_SERVICE_NAME = re.compile(r"(service(time)?|duration)(s|sec|seconds|(?P<milli>ms))?")


def read_csv(
    path: Path,
    service: str | None = None,
    time_column: str | None = None,
    time_format: str | None = None,
) -> list[Request]:
    """A request for each row, in order of arrival, the first at time 0."""
    try:
        names, delimiter, rows = _table(_text(path), time_column)
        when = _find(time_column, names) if time_column else _time_place(names) or 0
        terms = _service_terms(service, names)
        places = {name: _find(name, names) for name in terms if name != CONSTANT}
        columns = _columns(names, delimiter, rows, {when, *places.values()})
        arrivals = seconds(columns[when], time_format)
        services = [terms.get(CONSTANT, 0.0)] * len(arrivals)
        for name, place in places.items():
            pairs = zip(services, numbers(columns[place]), strict=True)
            services = [total + terms[name] * value for total, value in pairs]
        _check_sizes(columns[when], arrivals, services)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    first = min(arrivals)
    return sorted(map(Request, (each - first for each in arrivals), services))


def from_intervals(intervals: Sequence[Interval]) -> list[Request]:
    """Each second's arrivals at random moments in it, all with the mean service time."""
    count = sum(each.arrivals for each in intervals)
    if not count:
        raise ValueError("The session recorded no request to this deployment.")
    if count > MOST_REQUESTS or intervals[-1].start - intervals[0].start > LONGEST_S:
        raise ValueError(
            f"A replay takes at most {MOST_REQUESTS:,} requests and 7 days, and the session has "
            f"more ({count:,} requests). Choose a part with --since and --until."
        )
    busy_s = sum(each.running * each.length_s for each in intervals)
    service_s = busy_s / max(1, sum(each.finished for each in intervals))
    generator = random.Random(0)
    arrivals = sorted(
        each.start + generator.random() * each.length_s
        for each in intervals
        for _ in range(each.arrivals)
    )
    return [Request(each - arrivals[0], service_s) for each in arrivals]


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = b"" if path.stat().st_size > MOST_BYTES else file.read(MOST_BYTES + 1)
    if max(len(data), path.stat().st_size) > MOST_BYTES:
        raise ValueError(f"a trace may be at most {MOST_BYTES >> 20} MiB. Replay a part of it.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # A byte that is not UTF-8 matters only in a cell that is read, which then names its line.
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def _table(text: str, time_column: str | None) -> tuple[list[str], str, Rows]:
    """The names of the columns, the delimiter and the rows. Titles are passed over."""
    lines = io.StringIO(text, newline=None)
    seen: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _LINES_BEFORE_HEADER), 1):
        if line.startswith(("#", "sep=")):
            continue
        delimiter = max(_DELIMITERS, key=line.count)
        for _, names in _rows(iter([line]), delimiter, number):
            keys = list(map(_key, names))
            if _key(time_column) in keys if time_column else _time_place(names) is not None:
                return names, delimiter, _rows(lines, delimiter, number + 1)
            if not seen and is_time(names[0]):
                made_up = [f"column{place + 1}" for place in range(len(names))]
                return made_up, delimiter, _rows(itertools.chain([line], lines), delimiter, number)
            seen = max(seen, names, key=len)
    if not seen:
        raise ValueError("it holds no requests.")
    wanted = repr(time_column) if time_column else "timestamp, time or arrival"
    raise ValueError(
        f"no column is named {wanted}. Say with --time-column which of these holds the arrivals: "
        f"{', '.join(seen)[:200]}."
    )


def _rows(lines: Iterator[str], delimiter: str, first_line: int) -> Rows:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not cells[0].startswith(_COMMENTS):
                yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        raise RowError(line, f"this is not CSV: {error}.") from None


def _columns(names: list[str], delimiter: str, rows: Rows, places: set[int]) -> dict[int, Column]:
    lines: list[int] = []
    columns = {place: Column(names[place], [], lines, delimiter) for place in places}
    fewest = max(places) + 1
    for line, cells in rows:
        if cells == names:  # Files that were joined end to end repeat their header.
            continue
        if len(cells) < fewest or any(cells[len(names) :]):
            raise RowError(line, f"it has {len(cells)} fields, and the header has {len(names)}.")
        if len(lines) == MOST_REQUESTS:
            raise RowError(line, f"a trace may hold at most {MOST_REQUESTS:,} requests.")
        lines.append(line)
        for place, column in columns.items():
            column.cells.append(cells[place])
    if not lines:
        raise ValueError("it holds no requests.")
    return columns


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _time_place(names: list[str]) -> int | None:
    return next((at for at, name in enumerate(names) if _TIME_NAME.fullmatch(_key(name))), None)


def _find(name: str, names: list[str]) -> int:
    places = [place for place, each in enumerate(names) if _key(each) == _key(name)]
    if not places:
        raise ValueError(f"there is no column {name!r}. {suggestion(name, names)}")
    if len(places) > 1:
        raise ValueError(f"{len(places)} columns are named {name!r}. Rename all but one.")
    return places[0]


def _service_terms(service: str | None, names: list[str]) -> Terms:
    if service is not None:
        return {service: 1.0} if service and service in names else parse_formula(service)
    for name in names:
        if match := _SERVICE_NAME.fullmatch(_key(name)):
            return {name: 0.001 if match["milli"] else 1.0}
    raise ValueError(
        "no column is named service_s or duration. Give each request's seconds with --service: "
        f"a number, a column, or a formula such as '0.2 + {names[-1][:60]} / 100'."
    )


def _check_sizes(times: Column, arrivals: list[float], services: list[float]) -> None:
    for line, service_s in zip(times.lines, services, strict=True):
        if not 0 <= service_s <= LONGEST_SERVICE_S:
            raise RowError(
                line, f"the service time is {service_s:g} s, not from 0 to {LONGEST_SERVICE_S} s."
            )
    if max(arrivals) - min(arrivals) > LONGEST_S:
        middle = sorted(arrivals)[len(arrivals) // 2]
        stray = max(range(len(arrivals)), key=lambda index: abs(arrivals[index] - middle))
        raise times.error(
            stray, "which makes the trace longer than the 7 days that a replay takes."
        )
