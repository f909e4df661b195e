"""Ending a session's record, so that nothing in it stays RUNNING."""

from __future__ import annotations

import sqlite3

from sunglint.history.attempts import add_ended_counts
from sunglint.history.executions import abort_all_orphans
from sunglint.history.schema import OPEN
from sunglint.history.training_runs import abort_orphans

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
_ENDINGS = {
    "ENDED": ("JOB_ENDED", "The session was shut down."),
    "KILLED": ("NODE_DIED", "The session was killed."),
    "INCOMPLETE": ("HISTORY_ENDED", "The history could not be written past this point."),
}


def end_session(db: sqlite3.Connection, ending: str, *, at: float | None = None) -> None:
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
        error_type, why = _ENDINGS[ending]
        values = {"at": at or updated_at, "state": ending, "error_type": error_type, "why": why}
        for statement in _CLOSE_ALL:
            db.execute(statement, values)
        abort_orphans(db)
        abort_all_orphans(db)
