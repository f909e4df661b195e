"""Adds up the `serve.traffic` records of a deployment's replicas and routers, over time. Pure."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from sunglint.history import durations
from sunglint.history.reader import Row

_MOST_POINTS = 400
_ADDED = ("requests", "errors", "turned_away", "running_s", "queued_s")
_SHARES = {"p50": 0.5, "p90": 0.9, "p99": 0.99}


def end_of(record: Row) -> float:
    return float(record["start"] + record["steps"] * record["step_s"])


def over_time(records: Iterable[Row], unit_s: int, start: float, end: float) -> Row:
    """Columns with a row for each `step_s`. Peaks are of `unit_s`, the records' longest step."""
    begins, ends = math.floor(start / unit_s), math.ceil(end / unit_s)
    ends = max(ends, begins + 1)
    width = math.ceil((ends - begins) / (_MOST_POINTS - 1))
    first = begins - begins % width  # So that a live chart's rows stay where they are.
    rows = range(math.ceil((ends - first) / width))
    edges = [unit_s * min(max(begins, first + row * width), ends) for row in range(len(rows) + 1)]
    sums = {name: [0.0 for _ in rows] for name in _ADDED}
    seconds: list[dict[int, int]] = [defaultdict(int) for _ in rows]
    requests: dict[int, float] = defaultdict(float)
    queued: dict[tuple[int, float], int] = defaultdict(int)

    def row_of(unit: int) -> int:
        return min(max(0, (unit - first) // width), rows[-1])

    for record in records:
        began, steps = math.floor(record["start"] / unit_s), record["steps"] * record["step_s"]
        units = range(began, began + max(1, round(steps / unit_s)))
        for unit in units:
            row = row_of(unit)
            for name in sums.keys() & record.keys():
                sums[name][row] += record[name] / len(units)
            requests[unit] += (record.get("requests", 0) + record.get("turned_away", 0)) / len(
                units
            )
        queued[began, record["start"]] += record.get("most_queued", 0)
        counts = seconds[row_of(units[-1])]
        for bucket, count in record.get("durations", ()):
            counts[bucket] += count

    step_s, peak_rate, most_queued = unit_s * width, [0.0 for _ in rows], [0 for _ in rows]
    for unit, count in requests.items():
        peak_rate[row_of(unit)] = max(peak_rate[row_of(unit)], count / unit_s)
    for (unit, _), count in queued.items():
        most_queued[row_of(unit)] = max(most_queued[row_of(unit)], count)
    per_s = {
        name: [round(sums[name][row] / (edges[row + 1] - edges[row]), 4) for row in rows]
        for name in _ADDED
    }
    latencies = [_percentiles_ms([counts]) for counts in seconds]
    return {
        "step_s": step_s,
        "time_ms": [1000 * edge for edge in edges[:-1]],
        "end_time_ms": 1000 * edges[-1],
        "requests_per_s": [
            round(served + refused, 4)
            for served, refused in zip(per_s["requests"], per_s["turned_away"], strict=True)
        ],
        "peak_requests_per_s": peak_rate,
        "errors_per_s": per_s["errors"],
        "turned_away_per_s": per_s["turned_away"],
        "running": per_s["running_s"],
        "queued": per_s["queued_s"],
        "most_queued": most_queued,
        **{f"{name}_ms": [each[name] for each in latencies] for name in _SHARES},
        "latency_ms": _percentiles_ms(seconds),
    }


def _percentiles_ms(parts: Iterable[dict[int, int]]) -> dict[str, float | None]:
    counts: Counter[int] = Counter()
    for part in parts:
        counts.update(part)
    return {
        name: round(1000 * durations.percentile(counts, share), 4) if counts else None
        for name, share in _SHARES.items()
    }
