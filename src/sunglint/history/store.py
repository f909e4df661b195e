"""The writer's hold on one session's SQLite file."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sqlite3
import time
from collections import defaultdict
from typing import Any

import msgspec

from sunglint._version import __version__
from sunglint.history import closing, executions, folders, retention
from sunglint.history.attempts import shorten, write_attempts, write_dropped
from sunglint.history.events import (
    ActorState,
    Event,
    JobState,
    LibraryEvent,
    LogChunk,
    TaskAttempt,
    TaskDefinition,
    WorkerState,
)
from sunglint.history.home import make_private_dir
from sunglint.history.limits import Limits
from sunglint.history.schema import FORMAT_VERSION, SNAPSHOT_TABLES, TABLES
from sunglint.history.training_runs import abort_orphans
from sunglint.history.wire import Dropped

_LOCK_WAIT_S = 1.0
_LONGEST_WAL_BYTES = 32 * 2**20
_URL_CREDENTIALS = re.compile(r'(?<=://)[^/\s"]+@')


class Store:
    """Owned by one thread. Every method may raise `sqlite3.Error` or `OSError`."""

    def __init__(self, folder: str, engine: str, started_at: float, limits: Limits) -> None:
        self._folder = folder
        self._path = os.path.join(folder, folders.STORE_FILE)
        self._limits = limits
        self._log_bytes = self._library_events = 0
        self._attempts_at_most = 0
        self._check_disk_at = 0
        self._executions: set[str] = set()
        self._restart_wal_at = _LONGEST_WAL_BYTES
        make_private_dir(folder)
        with contextlib.ExitStack() as resources:
            resources.callback(os.close, folders.claim(folder))
            # SQLite gives its journals the mode of this file.
            os.close(os.open(self._path, os.O_CREAT | os.O_RDWR, 0o600))
            self._db = sqlite3.connect(self._path, timeout=_LOCK_WAIT_S, isolation_level=None)
            resources.callback(self._db.close)
            self._create(engine, started_at)
            self._resources = resources.pop_all()

    def write(self, events: list[Event], drops: list[Dropped]) -> None:
        """Store all of these, or none."""
        attempts = [event for event in events if type(event) is TaskAttempt]
        others: defaultdict[type, list[Any]] = defaultdict(list)
        for event in [event for event in events if type(event) is not TaskAttempt]:
            others[type(event)].append(event)
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            write_attempts(db, attempts)
            for dropped in drops:
                write_dropped(db, dropped)
                for name, count in dropped.others.items():
                    retention.count_drops(db, name, count)
            db.executemany(
                f"INSERT OR REPLACE INTO definitions VALUES ({', '.join('?' * 10)})",
                map(_definition_row, others[TaskDefinition]),
            )
            for kind in SNAPSHOT_TABLES.keys() & others.keys():
                db.executemany(_snapshot_statement(kind), map(_row, others[kind]))
            db.executemany(
                "INSERT OR IGNORE INTO logs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
                map(_log_row, others[LogChunk]),
            )
            library_events = db.executemany(
                "INSERT OR IGNORE INTO library_events VALUES (NULL, ?, ?, ?, ?, ?)",
                map(_row, others[LibraryEvent]),
            ).rowcount
            running = executions.follow(db, self._executions, others[LibraryEvent])
            if others.keys() & {JobState, WorkerState, ActorState}:
                abort_orphans(db)
            running = executions.abort_orphans(db, running)
            db.execute("UPDATE session SET updated_at = ?", (time.time(),))
        self._executions = running
        self._attempts_at_most += len(attempts)
        self._library_events += max(0, library_events)
        self._log_bytes += sum(len(chunk.data) for chunk in others[LogChunk])

    def keep_within_limits(self) -> None:
        """Cut back to a limit what has passed it by a tenth. The slack makes eviction rare."""
        limits = self._limits
        with self._db as db:
            db.execute("BEGIN IMMEDIATE")
            if self._attempts_at_most > 1.1 * limits.max_attempts:
                self._attempts_at_most = retention.stored_attempts(db)
            if self._attempts_at_most > 1.1 * limits.max_attempts:
                retention.evict_attempts(db, self._attempts_at_most - limits.max_attempts)
            if self._log_bytes > 1.1 * limits.max_log_bytes:
                self._log_bytes -= retention.evict_logs(db, self._log_bytes - limits.max_log_bytes)
            if self._library_events > 1.1 * limits.max_library_events:
                excess = self._library_events - limits.max_library_events
                self._library_events -= retention.evict_library_events(db, excess)
            if retention.used_bytes(db) >= self._check_disk_at:
                self._share_disk()
        with contextlib.suppress(FileNotFoundError):
            # A reader that never pauses keeps SQLite from restarting the log by itself.
            if (size := os.path.getsize(f"{self._path}-wal")) > self._restart_wal_at:
                is_held = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
                # Each try waits for readers, so one that stays must not be waited for each time.
                self._restart_wal_at = _LONGEST_WAL_BYTES + (size if is_held else 0)

    def mark_incomplete(self, incomplete: bool) -> None:
        folders.mark_incomplete(self._folder, incomplete)

    def end_session(self, cleanly: bool) -> None:
        closing.end_session(self._db, "ENDED" if cleanly else "KILLED", at=time.time())
        # Without WAL, one file is the whole record, and opens on a read-only disk too.
        with contextlib.suppress(sqlite3.OperationalError):
            self._db.execute("PRAGMA busy_timeout = 0")
            self._db.execute("PRAGMA journal_mode = DELETE")

    def close(self) -> None:
        self._resources.close()

    def _create(self, engine: str, started_at: float) -> None:
        db = self._db
        if db.execute("PRAGMA user_version").fetchone()[0]:
            raise FileExistsError("another session has the same name")
        if not folders.is_on_network(self._folder):
            db.execute("PRAGMA synchronous = OFF")  # An empty file has nothing to lose.
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = NORMAL")
        with db:
            db.executescript(f"BEGIN; {TABLES} PRAGMA user_version = {FORMAT_VERSION};")
            db.execute(
                "INSERT INTO session VALUES (?, ?, ?, ?, ?, 'RUNNING')",
                (engine, __version__, os.uname().nodename, started_at, started_at),
            )

    def _share_disk(self) -> None:
        """Past the total size, ended sessions go first, and then this one's oldest rows."""
        total = self._limits.total_bytes
        remaining = folders.prune(total, self._limits.max_sessions)
        others = sum(folder.size for folder in remaining if folder.path != self._folder)
        share = max(total - others, total // 10)
        if retention.used_bytes(self._db) > share:
            retention.shrink(self._db, share * 9 // 10)
            self._log_bytes, self._library_events = self._db.execute(
                "SELECT ifnull(sum(length(data)), 0), (SELECT count(*) FROM library_events) "
                "FROM logs"
            ).fetchone()
        self._check_disk_at = retention.used_bytes(self._db) + total // 50


@functools.cache
def _snapshot_statement(kind: Any) -> str:
    table, is_final = SNAPSHOT_TABLES[kind]
    key, *fields = kind.__struct_fields__
    changes = ", ".join(f"{field} = excluded.{field}" for field in fields)
    return (
        f"INSERT INTO {table} VALUES (?{', ?' * len(fields)}) ON CONFLICT ({key}) "
        f"DO UPDATE SET {changes} WHERE excluded.at > at OR (excluded.at = at AND NOT ({is_final}))"
    )


def _row(event: Event) -> list[Any]:
    return [_cell(value) for value in msgspec.structs.astuple(event)]


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return shorten(value)
    if not isinstance(value, dict | list):
        return value
    try:
        return msgspec.json.encode(value).decode()
    except TypeError:
        # JSON has no form for a key that is a tuple or None.
        return msgspec.json.encode(_with_text_keys(value)).decode()


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(each) for key, each in value.items()}
    return [_with_text_keys(each) for each in value] if isinstance(value, list) else value


def _definition_row(definition: TaskDefinition) -> list[Any]:
    if variables := definition.runtime_env.get("env_vars"):
        # Values are often secrets. Engines send only names; this holds even if one does not.
        definition.runtime_env["env_vars"] = _names(variables)
    *others, runtime_env = _row(definition)
    # So is what comes before the host in a private package's URL.
    return [*others, _URL_CREDENTIALS.sub("***@", runtime_env)]


def _names(variables: Any) -> list[str]:
    return [each if isinstance(each, str) else each[0] for each in variables]


def _log_row(log: LogChunk) -> tuple[Any, ...]:
    return log.worker_id, log.stream, log.offset, log.at, log.task_id, log.attempt_number, log.data
