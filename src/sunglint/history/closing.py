"""Ending a session's record, so that nothing in it stays RUNNING."""

from __future__ import annotations

import sqlite3

from sunglint.history.attempts import add_ended_counts
from sunglint.history.schema import OPEN

_CLOSE_ALL = (
    "UPDATE attempts SET state = 'FAILED', error_type = :error_type, error_message = :why, "
    f"ended_at = max(:at, ifnull(started_at, submitted_at)) WHERE {OPEN}",
    "UPDATE actors SET at = :at, state = 'DEAD', death_cause = :why WHERE state != 'DEAD'",
    "UPDATE jobs SET at = :at, status = 'FAILED', message = :why WHERE status = 'RUNNING'",
    "UPDATE nodes SET at = :at, state = 'DEAD', message = :why WHERE state != 'DEAD'",
    "UPDATE workers SET at = :at, is_alive = 0, exit_detail = :why WHERE is_alive",
    "UPDATE placement_groups SET at = :at, state = 'REMOVED', pending_reason = NULL "
    "WHERE state != 'REMOVED'",
    "UPDATE session SET updated_at = :at, state = :state",
)


def end_session(db: sqlite3.Connection, *, cleanly: bool, at: float | None = None) -> None:
    """Close whatever the engine left open, as of `at` or else of the last commit."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        state, updated_at = db.execute("SELECT state, updated_at FROM session").fetchone()
        if state != "RUNNING":
            return
        counts = db.execute(
            f"SELECT definition_id, 'FAILED', count(*), 0 FROM attempts WHERE {OPEN} GROUP BY 1"
        )
        add_ended_counts(db, counts.fetchall())
        values = {
            "at": at or updated_at,
            "state": "ENDED" if cleanly else "KILLED",
            "error_type": "JOB_ENDED" if cleanly else "NODE_DIED",
            "why": "The session was shut down." if cleanly else "The session was killed.",
        }
        for statement in _CLOSE_ALL:
            db.execute(statement, values)
