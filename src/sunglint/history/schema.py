"""The store's format: one SQLite file for each session.

An id column has no declared type, and holds an integer or a string just as it was sent. A table
of snapshots has its event's fields as columns, with lists and dicts as JSON.
"""

from __future__ import annotations

from sunglint.history import events

FORMAT_VERSION = 1
"""Kept in SQLite's `user_version`."""

OPEN = "state != 'FINISHED' AND state != 'FAILED'"
"""True of an attempt that has not ended. Its first half lets SQLite use `unfinished`."""

SNAPSHOT_TABLES: dict[type, tuple[str, str]] = {
    # The table, and when a row is final: it then wins over another snapshot of the same instant.
    events.PendingReason: ("pending_reasons", "0"),
    events.ActorState: ("actors", "state = 'DEAD'"),
    events.JobState: ("jobs", "status != 'RUNNING'"),
    events.NodeState: ("nodes", "state = 'DEAD'"),
    events.WorkerState: ("workers", "NOT is_alive"),
    events.GroupState: ("placement_groups", "state = 'REMOVED'"),
}

TABLES = """
CREATE TABLE session (
    engine TEXT, version TEXT, hostname TEXT, started_at REAL, updated_at REAL,
    state TEXT  -- RUNNING, ENDED, KILLED or INCOMPLETE
);
CREATE TABLE definitions (
    definition_id PRIMARY KEY, type TEXT, name TEXT, func_or_class_name TEXT, job_id,
    required_resources TEXT, label_selector TEXT, fallback_strategy TEXT, placement_group_id,
    runtime_env TEXT
) WITHOUT ROWID;
CREATE TABLE attempts (
    task_id, attempt_number INTEGER, definition_id, state TEXT, parent_task_id, actor_id, worker_id,
    submitted_at REAL, ready_at REAL, dispatched_at REAL, started_at REAL, ended_at REAL,
    error_type TEXT, error_message TEXT,
    PRIMARY KEY (task_id, attempt_number)
) WITHOUT ROWID;
-- The only index: a success, which is the usual row, costs nothing in it.
CREATE INDEX unfinished ON attempts (state, definition_id) WHERE state != 'FINISHED';
-- Every attempt that has ended, whether or not its row is kept.
CREATE TABLE ended_counts (
    definition_id, state TEXT, total INTEGER, dropped INTEGER,
    PRIMARY KEY (definition_id, state)
) WITHOUT ROWID;
CREATE TABLE durations (
    definition_id, bucket INTEGER, total INTEGER, PRIMARY KEY (definition_id, bucket)
) WITHOUT ROWID;
CREATE TABLE other_drops (kind TEXT PRIMARY KEY, total INTEGER) WITHOUT ROWID;
CREATE TABLE pending_reasons (definition_id PRIMARY KEY, at REAL, reason TEXT) WITHOUT ROWID;
CREATE TABLE actors (
    actor_id PRIMARY KEY, at REAL, state TEXT, class_name TEXT, job_id, definition_id, name TEXT,
    namespace TEXT, is_detached INTEGER, num_restarts INTEGER, worker_id, death_cause TEXT
) WITHOUT ROWID;
CREATE TABLE jobs (
    job_id PRIMARY KEY, at REAL, status TEXT, started_at REAL, entrypoint TEXT,
    driver_pid INTEGER, namespace TEXT, message TEXT
) WITHOUT ROWID;
CREATE TABLE nodes (
    node_id PRIMARY KEY, at REAL, state TEXT, started_at REAL, node_ip TEXT, is_head_node INTEGER,
    resources_total TEXT, labels TEXT, message TEXT
) WITHOUT ROWID;
CREATE TABLE workers (
    worker_id PRIMARY KEY, at REAL, is_alive INTEGER, started_at REAL, node_id, job_id,
    pid INTEGER, exit_detail TEXT
) WITHOUT ROWID;
CREATE TABLE placement_groups (
    placement_group_id PRIMARY KEY, at REAL, state TEXT, name TEXT, job_id, strategy TEXT,
    is_detached INTEGER, bundles TEXT, label_selectors TEXT, node_ids TEXT, pending_reason TEXT
) WITHOUT ROWID;
CREATE TABLE logs (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    worker_id, stream TEXT, "offset" INTEGER, at REAL, task_id, attempt_number INTEGER, data BLOB,
    UNIQUE (worker_id, stream, "offset")
);
CREATE INDEX logs_by_task ON logs (task_id) WHERE task_id IS NOT NULL;
CREATE TABLE library_events (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    kind TEXT, subject TEXT, sequence INTEGER, at REAL, fields TEXT,
    UNIQUE (subject, sequence)
);
CREATE INDEX library_events_by_kind ON library_events (kind, at);
"""
