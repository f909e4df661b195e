"""Ending the record of a training run whose process was killed, and so could not end it itself."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterable
from typing import Any

from sunglint.history.query import id_forms

KILLED: dict[str, Any] = {
    "state": "ABORTED",
    "reason": "The process that ran fit() was killed.",
    "fault": {"kind": "abort", "detail": "killed", "ranks": []},
}
"""The fields of such a run's last state."""

ENDS = ("FINISHED", "ERRORED", "ABORTED")
ATTEMPT_ENDS = (*ENDS, "RESTARTING", "RESCHEDULING", "RESIZING")
"""The states that end a run, and those that end one attempt's training."""

_END_OF_CALLER = {
    "job_id": "SELECT at FROM jobs WHERE status != 'RUNNING' AND job_id IN (?, ?)",
    "worker_id": "SELECT at FROM workers WHERE NOT is_alive AND worker_id IN (?, ?)",
    "actor_id": "SELECT at FROM actors WHERE state = 'DEAD' AND actor_id IN (?, ?)",
}


def abort_orphans(db: sqlite3.Connection) -> None:
    """End each open run whose `train.run` event names a job, worker or actor that has ended."""
    runs = db.execute("SELECT subject, fields FROM library_events WHERE kind = 'train.run'")
    for run_id, fields in runs.fetchall():
        if (at := end_of_caller(db.execute, json.loads(fields))) is None:
            continue
        last = db.execute(
            "SELECT at, fields FROM library_events WHERE subject = ? AND +kind = 'train.state' "
            "ORDER BY sequence DESC",
            (run_id,),
        ).fetchone()
        if last is not None and (state := json.loads(last[1])).get("state") not in ENDS:
            db.execute(
                "INSERT INTO library_events SELECT NULL, 'train.state', subject, "
                "max(sequence) + 1, ?, ? FROM library_events WHERE subject = ?",
                (max(at, last[0]), json.dumps(state | KILLED), run_id),
            )


def end_of_caller(
    execute: Callable[[str, Any], Iterable[Any]], fields: dict[str, Any]
) -> float | None:
    """When the job, worker or actor that an event names ended, if one has."""
    for name in _END_OF_CALLER.keys() & fields.keys():
        for (at,) in execute(_END_OF_CALLER[name], id_forms(fields[name])):
            return float(at)
    return None
