"""The queries that the libraries' pages share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from sunglint.history.reader import History

_COLUMNS = "SELECT subject, sequence, at, kind, fields FROM library_events"


class Event(NamedTuple):
    subject: str
    sequence: int
    at: float
    kind: str
    fields: dict[str, Any]
    """A number that was NaN or infinite is stored as None."""

    @property
    def time_ms(self) -> float:
        return in_ms(self.at)


def in_ms(seconds: float) -> float:
    return round(1000 * seconds, 3)


def select(history: History, where: str, *parameters: Any) -> Iterator[Event]:
    for subject, sequence, at, kind, fields in history.execute(
        f"{_COLUMNS} WHERE {where}", parameters
    ):
        yield Event(subject, sequence, at, kind, msgspec.json.decode(fields))


def story(history: History, subject: str, after: int = -1) -> Iterator[Event]:
    return select(history, "subject = ? AND sequence > ? ORDER BY sequence", subject, after)


def last(history: History, subject: str, kind: str | None = None) -> Event | None:
    where = "subject = ? AND kind = ifnull(?, kind) ORDER BY sequence DESC LIMIT 1"
    return next(select(history, where, subject, kind), None)


def beginnings(history: History, kind: str, limit: int, offset: int) -> dict[str, Any]:
    """A page of the stories that begin with `kind`, the latest first."""
    where = "kind = ? AND sequence = 0"
    total = history.value(f"SELECT count(*) FROM library_events WHERE {where}", [kind])
    rows = list(select(history, f"{where} ORDER BY at DESC LIMIT ? OFFSET ?", kind, limit, offset))
    return {
        "rows": rows,
        "total": total,
        "next_offset": offset + limit if offset + limit < total else None,
    }


def session_end(history: History) -> float | None:
    """When the session was last heard of, unless it is live."""
    end: float | None = history.value("SELECT updated_at FROM session WHERE state != 'RUNNING'")
    return end
