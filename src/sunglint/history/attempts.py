"""Writing task attempts and their counts. This is the history's cost for each task."""

from __future__ import annotations

import functools
import itertools
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec.structs import astuple

from sunglint.history.durations import into_buckets
from sunglint.history.events import ENDED_STATES, Id, TaskAttempt
from sunglint.history.schema import OPEN
from sunglint.history.wire import Dropped

LONGEST_MESSAGE = 32_000

_FIELDS = TaskAttempt.__struct_fields__
_ROWS_A_STATEMENT = 64  # SQLite before 3.32 takes 999 parameters.
_KEY = "task_id = ? AND attempt_number = ?"
_LATEST = "max({0}submitted_at, " + ", ".join(
    f"ifnull({{0}}{field}, 0)" for field in ("ready_at", "dispatched_at", "started_at")
)
_OPEN_AND_NOT_NEWER = f"{OPEN} AND {_LATEST.format('excluded.')}) >= {_LATEST.format('')})"


def write_attempts(db: sqlite3.Connection, attempts: list[TaskAttempt]) -> None:
    """Merge snapshots into the store. Call this first in a transaction, which it may restart."""
    ended = [each for each in attempts if each.state in ENDED_STATES]
    for each in ended:
        if each.error_message is not None:
            each.error_message = shorten(each.error_message)
    if _upsert(db, ended, OPEN) == len(ended):
        _count(db, ended, 1)
    else:
        # Some had ended before. That is rare, so only now is it worth asking which.
        db.execute("ROLLBACK")
        db.execute("BEGIN IMMEDIATE")
        _write_one_by_one(db, ended)
    if len(ended) < len(attempts):
        done = {each.task_id: each.attempt_number for each in ended}
        still_open = [
            each
            for each in attempts
            if done.get(each.task_id) != each.attempt_number and each.state not in ENDED_STATES
        ]
        _upsert(db, still_open, _OPEN_AND_NOT_NEWER)


def write_dropped(db: sqlite3.Connection, dropped: Dropped) -> None:
    add_ended_counts(db, [(*key, count, count) for *key, count in dropped.ended])
    db.executemany(f"DELETE FROM attempts WHERE {_KEY} AND {OPEN}", dropped.stale)


def add_ended_counts(db: sqlite3.Connection, rows: Iterable[tuple[Any, ...]]) -> None:
    """Each row is a definition, a state, and what to add to its total and its dropped."""
    db.executemany(
        "INSERT INTO ended_counts VALUES (?, ?, ?, ?) ON CONFLICT (definition_id, state) "
        "DO UPDATE SET total = total + excluded.total, dropped = dropped + excluded.dropped",
        rows,
    )


def shorten(message: str) -> str:
    """Keep both ends of a long traceback: the call at the top, and the error at the bottom."""
    if len(message) <= LONGEST_MESSAGE:
        return message
    kept = LONGEST_MESSAGE // 2 - 50
    return f"{message[:kept]}\n[{len(message) - 2 * kept:,} characters left out]\n{message[-kept:]}"


def _write_one_by_one(db: sqlite3.Connection, ended: list[TaskAttempt]) -> None:
    added, replaced = [], []
    for attempt in ended:
        row = db.execute(
            f"SELECT * FROM attempts WHERE {_KEY} AND NOT ({OPEN})",
            (attempt.task_id, attempt.attempt_number),
        ).fetchone()
        if row is not None:
            known = TaskAttempt(*row)
            if (attempt.ended_at or 0, attempt.state) <= (known.ended_at or 0, known.state):
                continue
            replaced.append(known)
        _upsert(db, [attempt], "1")
        added.append(attempt)
    _count(db, added, 1)
    _count(db, replaced, -1)


def _count(db: sqlite3.Connection, ended: list[TaskAttempt], sign: int) -> None:
    seconds: defaultdict[Id, list[float]] = defaultdict(list)
    by_state: Counter[tuple[Id, str]] = Counter()
    for each in ended:
        if each.state == "FINISHED" and (start := each.started_at) and (end := each.ended_at):
            seconds[each.definition_id].append(end - start)
        else:
            by_state[each.definition_id, each.state] += 1
    buckets = []
    for definition_id, durations in seconds.items():
        by_state[definition_id, "FINISHED"] += len(durations)
        buckets += [(definition_id, bucket, sign * n) for bucket, n in into_buckets(durations)]
    add_ended_counts(db, [(*key, sign * count, 0) for key, count in by_state.items()])
    db.executemany(
        "INSERT INTO durations VALUES (?, ?, ?) ON CONFLICT (definition_id, bucket) "
        "DO UPDATE SET total = total + excluded.total",
        buckets,
    )


def _upsert(db: sqlite3.Connection, attempts: list[TaskAttempt], replace_if: str) -> int:
    """Return how many rows were added or replaced."""
    changes_before = db.total_changes
    whole = len(attempts) - len(attempts) % _ROWS_A_STATEMENT
    for start in range(0, whole, _ROWS_A_STATEMENT):
        # Binding a value is the main cost, None above all, and neighbours share most of theirs.
        shared, varying, is_shared = [], [], []
        for column in zip(*map(astuple, attempts[start : start + _ROWS_A_STATEMENT]), strict=True):
            is_shared.append(column[0] == column[-1] and column.count(column[0]) == len(column))
            if is_shared[-1]:
                shared.append(column[0])
            else:
                varying.append(column)
        shared += itertools.chain.from_iterable(zip(*varying, strict=True))
        db.execute(_statement(tuple(is_shared), replace_if), shared)
    db.executemany(_statement((True,) * len(_FIELDS), replace_if), map(astuple, attempts[whole:]))
    return db.total_changes - changes_before


@functools.lru_cache(256)
def _statement(is_shared: tuple[bool, ...], replace_if: str) -> str:
    numbers = itertools.count(1)
    columns = ", ".join("?" if shared else f"column{next(numbers)}" for shared in is_shared)
    row = f"({', '.join('?' * is_shared.count(False))})"
    source = "" if all(is_shared) else f"FROM (VALUES {', '.join([row] * _ROWS_A_STATEMENT)})"
    changes = ", ".join(f"{field} = excluded.{field}" for field in _FIELDS[2:])
    # With OR FAIL, SQLite keeps no journal for the statement; the transaction has its own.
    return (
        f"INSERT OR FAIL INTO attempts SELECT {columns} {source} WHERE 1 "
        f"ON CONFLICT (task_id, attempt_number) DO UPDATE SET {changes} WHERE {replace_if}"
    )
