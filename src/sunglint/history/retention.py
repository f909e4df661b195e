"""Making room in a store. The oldest rows go first, successes before failures; counts stay."""

from __future__ import annotations

import sqlite3
from collections import Counter

from sunglint.history.attempts import add_ended_counts


def stored_attempts(db: sqlite3.Connection) -> int:
    """The number of rows of attempts that have ended."""
    return int(db.execute("SELECT total(total - dropped) FROM ended_counts").fetchone()[0])


def evict_attempts(db: sqlite3.Connection, count: int) -> None:
    for state in ("FINISHED", "FAILED"):
        if count > 0:
            count -= _evict_in_state(db, state, count)


def evict_logs(db: sqlite3.Connection, size: int) -> int:
    """Drop at least `size` bytes of logs, if there are so many. Return how many went."""
    freed = last = 0
    chunks = db.execute("SELECT position, length(data) FROM logs ORDER BY position")
    while freed < size and (chunk := chunks.fetchone()):
        last, freed = chunk[0], freed + chunk[1]
    chunks.close()
    count_drops(db, "logs", db.execute("DELETE FROM logs WHERE position <= ?", (last,)).rowcount)
    return freed


def evict_library_events(db: sqlite3.Connection, count: int) -> int:
    """Drop events of the most numerous kinds first, so that chatter cannot push out a story."""
    evicted = 0
    kinds = db.execute("SELECT kind FROM library_events GROUP BY 1 ORDER BY count(*) DESC")
    for (kind,) in kinds.fetchall():
        evicted += db.execute(
            "DELETE FROM library_events WHERE position IN "
            "(SELECT position FROM library_events WHERE kind = ? ORDER BY at LIMIT ?)",
            (kind, count - evicted),
        ).rowcount
    count_drops(db, "library_events", evicted)
    return evicted


def used_bytes(db: sqlite3.Connection) -> int:
    pages, free, page_size = (
        db.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * page_size)


def shrink(db: sqlite3.Connection, size: int) -> None:
    """Drop rows until the store uses at most `size` bytes, or has nothing left to drop."""
    while (excess := used_bytes(db) - size) > 0:
        rows = excess // 200 + 1
        if not (
            evict_logs(db, excess)
            or _evict_in_state(db, "FINISHED", 2 * rows)
            or evict_library_events(db, rows)
            or _evict_in_state(db, "FAILED", rows // 20 + 1)
        ):
            return


def count_drops(db: sqlite3.Connection, kind: str, count: int) -> None:
    if count:
        db.execute(
            "INSERT INTO other_drops VALUES (?, ?) "
            "ON CONFLICT (kind) DO UPDATE SET total = total + excluded.total",
            (kind, count),
        )


def _evict_in_state(db: sqlite3.Connection, state: str, count: int) -> int:
    oldest = db.execute(
        "SELECT task_id, attempt_number, definition_id FROM attempts WHERE state = ? "
        "ORDER BY ended_at LIMIT ?",
        (state, count),
    ).fetchall()
    db.executemany(
        "DELETE FROM attempts WHERE task_id = ? AND attempt_number = ?", (row[:2] for row in oldest)
    )
    by_definition = Counter(row[2] for row in oldest)
    add_ended_counts(db, [(key, state, 0, dropped) for key, dropped in by_definition.items()])
    return len(oldest)
