"""Every task attempt as an event of Chrome's trace format, for ui.perfetto.dev."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from sunglint.history.reader import History, Row
from sunglint.history.resources import hex_sql

_ATTEMPTS = f"""
    SELECT {hex_sql("t.worker_id")}, {hex_sql("node_id")}, pid, ifnull(name, '(unknown)'),
        {hex_sql("task_id")}, attempt_number, t.state, error_type, t.started_at, submitted_at,
        ifnull(ended_at, (SELECT updated_at FROM session))
    FROM attempts t LEFT JOIN definitions USING (definition_id) LEFT JOIN workers USING (worker_id)
    ORDER BY CASE WHEN t.started_at IS NOT NULL THEN t.worker_id END, t.started_at
"""


def events(history: History) -> Iterator[Row]:
    """A bar for each attempt that started, by worker. One that did not is a mark when submitted."""
    lanes, lanes_worker = _Lanes(), None
    for row in history.execute(_ATTEMPTS):
        worker, node, pid, name, task_id, attempt, state, error_type, start, submitted, end = row
        arguments = {"task_id": task_id, "attempt_number": attempt, "state": state}
        event = {"cat": f"task::{name}", "name": name, "args": arguments}
        if error_type:
            arguments["error_type"] = error_type
            event["cname"] = "terrible"
        if start is None:
            event.update(ph="i", s="t", pid="not started", tid=name, ts=submitted * 1e6)
        else:
            if worker != lanes_worker:
                lanes, lanes_worker = _Lanes(), worker
            lane = lanes.take(start, end)
            track = f"worker:{worker} pid {pid}" + (f" ({lane + 1})" if lane else "")
            event.update(ph="X", pid=f"node:{node}", tid=track, ts=start * 1e6)
            event["dur"] = round(max(0, end - start) * 1e6, 3)
        yield event


def write(history: History, file: BinaryIO) -> int:
    """Write the trace without holding it in memory. Return the number of attempts."""
    count = 0
    file.write(b"[")
    for count, event in enumerate(events(history), 1):
        file.write((b"\n" if count == 1 else b",\n") + msgspec.json.encode(event))
    file.write(b"\n]\n")
    return count


class _Lanes:
    """Viewers hide bars that overlap on one track, as a concurrent actor's calls would."""

    def __init__(self) -> None:
        self._busy: list[tuple[float, int]] = []
        self._free: list[int] = []

    def take(self, start: float, end: float) -> int:
        while self._busy and self._busy[0][0] <= start:
            heapq.heappush(self._free, heapq.heappop(self._busy)[1])
        lane = heapq.heappop(self._free) if self._free else len(self._busy)
        heapq.heappush(self._busy, (end, lane))
        return lane
