"""Draws a replay: the load, and each rule's sizes and waits."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from sunglint.serve._replay.simulation import Outcome, Request

_BARS = " ▁▂▃▄▅▆▇█"
_POINTS = 1200


def sketch(requests: Sequence[Request], outcomes: Mapping[str, Outcome], width: int) -> list[str]:
    """A line of bars for the load, and one for each rule's size. The sizes share their scale."""
    span_s = _span_s(requests)
    sizes = {name: _highest_sizes(each, span_s, width) for name, each in outcomes.items()}
    load, tallest = _highest_load(requests, span_s, width), max(map(max, sizes.values()))
    rows = [("Load", load, max(load), "requests")]
    rows += [(name, each, tallest, "replicas") for name, each in sizes.items()]
    margin = max(map(len, outcomes))
    return [
        f"{name:{margin}}  {''.join(_BARS[math.ceil(8 * each / (top or 1))] for each in values)}"
        f"  up to {max(values)} {unit}"
        for name, values, top, unit in rows
    ]


def draw(
    requests: Sequence[Request], outcomes: Mapping[str, Outcome], title: str, path: Path
) -> None:
    from matplotlib.figure import Figure

    span_s = _span_s(requests)
    unit, unit_s = ("minutes", 60) if span_s > 600 else ("seconds", 1)
    figure = Figure(figsize=(12, 2 + 1.7 * len(outcomes)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    top, *panels = figure.subplots(1 + len(outcomes), sharex=True)
    edges = [span_s * place / _POINTS / unit_s for place in range(_POINTS + 1)]
    top.stairs(_highest_load(requests, span_s, _POINTS), edges, fill=True, color="0.45")
    top.set_title("Requests that would be running if none had to wait", loc="left", fontsize=10)
    top.set(ylabel="requests", xlim=(0, span_s / unit_s))
    tallest = max(size for each in outcomes.values() for _, size in each.sizes)
    longest = max(max(each.waits, default=0) for each in outcomes.values())
    for panel, (name, outcome) in zip(panels, outcomes.items(), strict=True):
        sizes = _highest_sizes(outcome, span_s, _POINTS)
        panel.stairs(sizes, edges, fill=True, color="tab:blue", alpha=0.45)
        panel.set_ylabel("replicas", color="tab:blue")
        panel.set_ylim(0, 1.05 * max(1, tallest))
        panel.yaxis.get_major_locator().set_params(integer=True)
        waits = [0.0] * _POINTS
        for at, wait in zip(outcome.served_at, outcome.waits, strict=True):
            place = _place(at, span_s, _POINTS)
            waits[place] = max(waits[place], wait)
        beside = panel.twinx()
        beside.stairs(waits, edges, fill=True, color="tab:red")
        beside.set_ylabel("longest wait (s)", color="tab:red")
        beside.set_ylim(0, 1.05 * (longest or 1))
        [p99] = outcome.wait_percentiles(99)
        figures = f"{outcome.replica_seconds:,.0f} replica-seconds, p99 wait {p99:.2f} s"
        panel.set_title(f"{name}: {figures}", loc="left", fontsize=10)
    panels[-1].set_xlabel(unit)
    figure.savefig(path, dpi=110)


def _span_s(requests: Sequence[Request]) -> float:
    return max(map(sum, requests)) or 1.0


def _place(time: float, span_s: float, count: int) -> int:
    return min(count - 1, int(time / span_s * count))


def _highest_load(requests: Sequence[Request], span_s: float, count: int) -> list[int]:
    starts = [(each.arrives_at, 1) for each in requests]
    times, changes = zip(*sorted(starts + [(sum(each), -1) for each in requests]), strict=True)
    return _highest([0.0, *times], [0, *accumulate(changes)], span_s, count)


def _highest_sizes(outcome: Outcome, span_s: float, count: int) -> list[int]:
    times, sizes = zip(*outcome.sizes, strict=True)
    return _highest(times, sizes, span_s, count)


def _highest(times: Sequence[float], values: Sequence[int], span_s: float, count: int) -> list[int]:
    """The peak of a step function in each of `count` equal stretches."""
    edges = [bisect_right(times, span_s * place / count) for place in range(count + 1)]
    return [max(values[edges[place] - 1 : edges[place + 1]]) for place in range(count)]
