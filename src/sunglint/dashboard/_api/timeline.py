"""Attempts as bars by worker. Of more than fit, it keeps failures and the longest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from sunglint.dashboard._api.parameters import Instant, in_seconds
from sunglint.history.reader import History, Row
from sunglint.history.resources import hex_sql
from sunglint.history.schema import OPEN

_Bars = Annotated[int, Meta(ge=1, le=10_000)]
_BAR = ("task_id", "attempt_number", "name", "state", "worker_id", "start_ms", "end_ms")

# An open attempt ends at the last write. Those, and failures, are found through the index, so that
# a scan has as little as possible to work out for each row.
_END = "ifnull(ended_at, max(started_at, (SELECT updated_at FROM session)))"
_ENDED = "FROM attempts WHERE ended_at >= :since AND started_at < :until"
_UNFINISHED = f"""
    FROM attempts INDEXED BY unfinished WHERE state != 'FINISHED'
    AND state NOT LIKE 'PENDING%' AND started_at < :until AND {_END} >= :since
"""
_EXTENT = f"""
    SELECT sum(total), min(first) * 1000, max(last) * 1000 FROM (
        SELECT count(*) AS total, min(started_at) AS first, max(ended_at) AS last {_ENDED}
        UNION ALL SELECT count(*), min(started_at), max({_END}) {_UNFINISHED} AND {OPEN}
    )
"""
_KEYS = "task_id, attempt_number"
_LONGEST = f"started_at - {_END}"
# Failures get at most half of the bars ahead of longer attempts, or they might be all that shows.
_CANDIDATES = f"""
    SELECT * FROM (
        SELECT {_KEYS}, 0 AS is_favoured {_ENDED} ORDER BY started_at - ended_at LIMIT :limit
    ) UNION ALL SELECT * FROM (
        SELECT {_KEYS}, 0 {_UNFINISHED} AND {OPEN} ORDER BY {_LONGEST} LIMIT :limit
    ) UNION ALL SELECT * FROM (
        SELECT {_KEYS}, 1 {_UNFINISHED} AND error_type IS NOT NULL
        ORDER BY {_LONGEST} LIMIT (:limit + 1) / 2
    )
"""
_BARS = f"""
    SELECT {hex_sql("task_id")}, attempt_number, ifnull(name, '(unknown)'), state,
        {hex_sql("worker_id")}, t.started_at * 1000, t.until * 1000, pid, {hex_sql("node_id")}
    FROM (
        SELECT {_KEYS}, definition_id, state, worker_id, started_at, {_END} AS until
        FROM ({_CANDIDATES}) CROSS JOIN attempts USING ({_KEYS})
        GROUP BY {_KEYS} ORDER BY max(is_favoured) DESC, {_LONGEST} LIMIT :limit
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
    asked = {"since": since or 0, "until": math.inf if until is None else until, "limit": limit}
    rows, extent = history.at_once(
        lambda each: list(each.execute(_BARS, asked)),
        lambda each: list(each.execute(_EXTENT, asked)),
    )
    [(total, start_ms, end_ms)] = extent
    bars, workers = [], {}
    for *values, pid, node_id in rows:
        bars.append(bar := dict(zip(_BAR, values, strict=True)))
        workers[bar["worker_id"]] = {"worker_id": bar["worker_id"], "pid": pid, "node_id": node_id}
    return {
        "start_ms": start_ms,
        "end_ms": end_ms,
        "total": max(total, len(bars)),
        "workers": list(workers.values()),
        "bars": bars,
    }


ROUTES: dict[str, Callable[..., Any]] = {"/timeline": timeline}
