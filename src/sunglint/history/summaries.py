"""Exact counts, in the shapes of Ray's summaries. Their cost does not grow with ended tasks."""

from __future__ import annotations

from collections import Counter, defaultdict

from sunglint.history.durations import percentile
from sunglint.history.reader import History, Row
from sunglint.history.schema import OPEN

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_TOTAL_OF_TYPE = {
    "NORMAL_TASK": "total_tasks",
    "ACTOR_TASK": "total_actor_tasks",
    "ACTOR_CREATION_TASK": "total_actor_scheduled",
}
# A definition can arrive after its attempts.
_NAME, _TYPE = "ifnull(name, '(unknown)')", "ifnull(type, 'NORMAL_TASK')"
_COUNTS = f"""
    SELECT {_NAME}, {_TYPE}, state, sum(total), sum(dropped) FROM (
        SELECT definition_id, state, total, dropped FROM ended_counts WHERE total > 0
        UNION ALL
        SELECT definition_id, state, count(*), 0 FROM attempts INDEXED BY unfinished
        WHERE {OPEN} GROUP BY state, definition_id
    ) LEFT JOIN definitions USING (definition_id) GROUP BY 1, 2, 3
"""


def summarize_tasks(history: History) -> Row:
    summary: dict[str, Row] = {}
    totals = dict.fromkeys(_TOTAL_OF_TYPE.values(), 0)
    buckets: defaultdict[str, dict[int, int]] = defaultdict(dict)
    dropped_rows = 0
    with history.snapshot():
        for name, kind, state, total, dropped in history.execute(_COUNTS):
            entry = {"func_or_class_name": name, "type": kind, "state_counts": {}}
            counts = summary.setdefault(name, entry)["state_counts"]
            counts[state] = counts.get(state, 0) + total
            totals[_TOTAL_OF_TYPE[kind]] += total
            dropped_rows += dropped
        for name, bucket, total in history.execute(
            f"SELECT {_NAME}, bucket, sum(total) FROM durations "
            "LEFT JOIN definitions USING (definition_id) WHERE total > 0 GROUP BY 1, 2"
        ):
            buckets[name][bucket] = total
    durations = {
        name: {
            label: float(f"{1000 * percentile(counts, share):.4g}")
            for label, share in _PERCENTILES.items()
        }
        for name, counts in buckets.items()
    }
    return {
        "summary": summary,
        **totals,
        "summary_by": "func_name",
        "duration_ms": durations,
        "dropped_rows": dropped_rows,
    }


def summarize_actors(history: History) -> Row:
    summary: dict[str, Row] = {}
    total_actors = 0
    for name, state, total in history.execute(
        "SELECT class_name, state, count(*) FROM actors GROUP BY 1, 2"
    ):
        entry = summary.setdefault(name, {"class_name": name, "state_counts": {}})
        entry["state_counts"][state] = total
        total_actors += total
    return {"summary": summary, "total_actors": total_actors, "summary_by": "class"}


def summarize_objects(history: History) -> Row:
    """After `History.load_objects`. Call sites are not recorded, so there is one group."""
    [(count, size)] = history.execute("SELECT count(*), total(object_size) FROM temp.objects")
    totals = {"total_objects": count, "total_size_mb": size / 2**20}
    return {
        "summary": {"disabled": totals} if count else {},
        **totals,
        "callsite_enabled": False,
        "summary_by": "callsite",
    }


def attempt_counters(history: History) -> list[Row]:
    """How many attempts were received, stored and dropped, by task type and state."""
    received: Counter[tuple[str, str]] = Counter()
    dropped: Counter[tuple[str, str]] = Counter()
    for _, kind, state, total, lost in history.execute(_COUNTS):
        received[kind, state] += total
        dropped[kind, state] += lost
    return [
        {
            "type": kind,
            "state": state,
            "received": total,
            "stored": total - dropped[kind, state],
            "dropped": dropped[kind, state],
        }
        for (kind, state), total in sorted(received.items())
    ]


def attempts_by_state(history: History) -> dict[str, int]:
    attempts: Counter[str] = Counter()
    for row in attempt_counters(history):
        attempts[row["state"]] += row["received"]
    return dict(attempts)


def pending_work(history: History) -> list[Row]:
    """What waits for a place to run, grouped by name and reason."""
    rows = history.execute(f"""
        SELECT CASE type WHEN 'ACTOR_CREATION_TASK' THEN 'actor' ELSE 'task' END, {_NAME},
            sum(total), reason
        FROM (
            SELECT definition_id, count(*) AS total FROM attempts
            WHERE {OPEN} AND state = 'PENDING_NODE_ASSIGNMENT' GROUP BY 1
        ) LEFT JOIN definitions USING (definition_id)
        LEFT JOIN pending_reasons USING (definition_id) GROUP BY 1, 2, 4
        UNION ALL
        SELECT 'placement group', name, count(*), pending_reason FROM placement_groups
        WHERE state IN ('PENDING', 'RESCHEDULING') GROUP BY 2, 4
    """)
    return [dict(zip(("kind", "name", "count", "reason"), row, strict=True)) for row in rows]
