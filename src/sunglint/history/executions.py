"""Ending the record of a dataset's execution whose process was killed before it could."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Set

from sunglint.history.events import LibraryEvent
from sunglint.history.training_runs import end_of_caller

_KIND = "data.state"
_ABORTED = {"state": "ABORTED", "error": "The process that ran the dataset ended first."}
_LAST = 2**31
"""The sequence of that ending. On Ray a process's last events can come after word of its death."""


def follow(db: sqlite3.Connection, running: Set[str], events: Iterable[LibraryEvent]) -> set[str]:
    """The executions that are running once these events, which have been stored, are counted."""
    still = set(running)
    for event in events:
        if event.kind == _KIND and event.fields.get("state") == "RUNNING":
            still.add(event.subject)
        elif event.kind == _KIND:
            still.discard(event.subject)
            db.execute(
                "DELETE FROM library_events WHERE subject = ? AND sequence = ?",
                (event.subject, _LAST),
            )
    return still


def abort_orphans(db: sqlite3.Connection, running: Iterable[str]) -> set[str]:
    """End those whose job or worker has ended, and return the rest."""
    return {subject for subject in running if _goes_on(db, subject)}


def abort_all_orphans(db: sqlite3.Connection) -> None:
    unended = "SELECT subject FROM library_events WHERE kind = ? GROUP BY 1 HAVING count(*) = 1"
    abort_orphans(db, [subject for (subject,) in db.execute(unended, (_KIND,))])


def _goes_on(db: sqlite3.Connection, subject: str) -> bool:
    last = db.execute(
        "SELECT at, fields FROM library_events WHERE subject = ? ORDER BY sequence DESC", (subject,)
    ).fetchone()
    if last is None or (fields := json.loads(last[1])).get("state") != "RUNNING":
        return False
    if (at := end_of_caller(db.execute, fields)) is None:
        return True
    db.execute(
        "INSERT INTO library_events VALUES (NULL, ?, ?, ?, ?, ?)",
        (_KIND, subject, _LAST, max(at, last[0]), json.dumps(fields | _ABORTED)),
    )
    return False
