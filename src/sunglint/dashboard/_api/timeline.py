"""Attempts as bars by worker. Of more than fit, it keeps the failures and the longest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from sunglint.dashboard._api.parameters import Instant, in_seconds
from sunglint.history.reader import History, Row
from sunglint.history.resources import hex_sql

_Bars = Annotated[int, Meta(ge=1, le=10_000)]
_BAR = ("task_id", "attempt_number", "name", "state", "worker_id", "start_ms", "end_ms")

# ?1 is the time of the last write, where an open attempt ends. ?2 and ?3 are the range.
_END = "ifnull(ended_at, max(started_at, ?1))"
_IN_RANGE = f"FROM attempts WHERE started_at < ?3 AND {_END} >= ?2"
_EXTENT = f"SELECT count(*), min(started_at) * 1000, max({_END}) * 1000 {_IN_RANGE}"
_BARS = f"""
    SELECT {hex_sql("task_id")}, attempt_number, ifnull(name, '(unknown)'), state,
        {hex_sql("worker_id")}, t.started_at * 1000, t.ended_at * 1000, pid, {hex_sql("node_id")}
    FROM (
        SELECT task_id, attempt_number, definition_id, state, worker_id, started_at,
            {_END} AS ended_at
        {_IN_RANGE} ORDER BY {_END} - started_at + 1e9 * (error_type IS NOT NULL) DESC LIMIT ?4
    ) t LEFT JOIN definitions USING (definition_id) LEFT JOIN workers USING (worker_id)
    ORDER BY t.started_at
"""


def timeline(
    history: History,
    *,
    since_ms: Instant | None = None,
    until_ms: Instant | None = None,
    limit: _Bars = 2000,
) -> Row:
    since, until = in_seconds(since_ms, until_ms)
    with history.snapshot():
        now = history.value("SELECT updated_at FROM session")
        bounds = (now, since or 0, math.inf if until is None else until)
        [(total, start_ms, end_ms)] = history.execute(_EXTENT, bounds)
        rows = list(history.execute(_BARS, (*bounds, limit)))
    bars, workers = [], {}
    for *values, pid, node_id in rows:
        bars.append(bar := dict(zip(_BAR, values, strict=True)))
        workers[bar["worker_id"]] = {"worker_id": bar["worker_id"], "pid": pid, "node_id": node_id}
    return {
        "start_ms": start_ms,
        "end_ms": end_ms,
        "total": total,
        "workers": list(workers.values()),
        "bars": bars,
    }


ROUTES: dict[str, Callable[..., Any]] = {"/timeline": timeline}
