"""Training runs, from their `train.*` events. `train/_storage/story.py` lists the fields."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from sunglint.dashboard._libraries import events
from sunglint.dashboard._libraries.curves import Curve, Point
from sunglint.dashboard._libraries.events import Event
from sunglint.history.reader import History, Row
from sunglint.history.training_runs import ATTEMPT_ENDS, ENDS

_POINTS, _RANK_POINTS = 1000, 200
_MOST_METRICS = 500
_CHARTED_METRICS, _CHARTED_RANKS = 12, 8
_MOST_ROWS = 500
"""Of each of a run's lists, which keep their latest."""
_REMEMBERED_RUNS = 8


def list_runs(history: History, limit: int, offset: int) -> Row:
    page = events.beginnings(history, "train.run", limit, offset)
    latest = "SELECT max(position) FROM library_events WHERE kind = 'train.state' GROUP BY subject"
    states = {each.subject: each for each in events.select(history, f"position IN ({latest})")}
    page["rows"] = [
        _summary(
            began, states.get(began.subject), events.last(history, began.subject, "train.progress")
        )
        for began in page["rows"]
    ]
    return page


def describe_run(history: History, run_id: str, metric: str | None) -> Row | None:
    """It has the curves of the first few metrics, or that of `metric`."""
    beginning = "subject = ? AND sequence = 0 AND +kind = 'train.run'"
    if not any(events.select(history, beginning, run_id)):
        return None
    run = _remembered(history.folder, run_id)
    with run.lock:
        for event in events.story(history, run_id, after=run.read_to):
            run.add(event)
        return run.describe(metric)


@functools.lru_cache(_REMEMBERED_RUNS)
def _remembered(folder: str, run_id: str) -> Run:
    """A live page asks again and again, and a long run's reports take seconds to read."""
    return Run()


class Run:
    """A run's summary, kept up to date one event at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.read_to = -1
        self._latest: dict[str, Event] = {}
        self._last_ms = 0.0
        self._attempts: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._states: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._checkpoints: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._validations: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._annotations: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._totals = {"reports": 0, "checkpoints": 0}
        self._metrics: dict[str, Curve] = {}
        self._gaps: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_ROWS))
        self._step_curves: dict[int, Curve] = defaultdict(lambda: Curve(_RANK_POINTS))
        self._ranks: dict[int, Row] = {}

    def add(self, event: Event) -> None:
        fields, now = event.fields, event.time_ms
        self.read_to, self._latest[event.kind] = event.sequence, event
        self._last_ms = max(self._last_ms, now)
        if not self._attempts or self._attempts[-1]["attempt"] < fields["attempt"]:
            self._attempts.append(
                {"attempt": fields["attempt"], "start_time_ms": now, "reports": 0}
                | dict.fromkeys(("end_time_ms", "outcome", "fault", "reason"))
                | {"workers": [], "errors": []}
            )
        attempt = self._attempts[-1]
        match event.kind:
            case "train.report":
                attempt["reports"] += 1
                self._add_report(now, fields)
            case "train.state":
                self._states.append({"time_ms": now, **fields})
                if fields["state"] in ATTEMPT_ENDS:
                    attempt |= {"end_time_ms": now, "outcome": fields["state"]}
                    attempt |= {"fault": fields["fault"], "reason": fields["reason"]}
            case "train.attempt":
                attempt["workers"] = fields["workers"]
            case "train.failure":
                attempt["errors"] = [*attempt["errors"], fields["error"]]
            case "train.progress":
                self._add_steps(now, fields)
            case "train.validation":
                # They run one at a time, and the record of an end replaces that of its start.
                begun = {"status": "PENDING_VALIDATION", "checkpoint": fields["checkpoint"]}
                if self._validations and begun.items() <= self._validations[-1].items():
                    self._validations.pop()
                metrics = dict(_flatten(fields.get("metrics") or {}))
                self._validations.append({"time_ms": now, **fields, "metrics": metrics})
            case "train.annotation":
                self._annotations.append({"time_ms": now, **fields})

    def describe(self, metric: str | None) -> Row:
        latest = self._latest
        progress = latest.get("train.progress")
        charted = list(self._metrics)[:_CHARTED_METRICS] if metric is None else [metric]
        ranks = [
            {"rank": rank, "steps": row["steps"], "mean_s": row["total_s"] / row["steps"]}
            | {"longest_s": row["longest_s"]}
            for rank, row in sorted(self._ranks.items())
        ]
        for row in sorted(ranks, key=lambda row: -row["mean_s"])[:_CHARTED_RANKS]:
            row["curve"] = self._step_curves[row["rank"]].columns()
        return {
            **_summary(latest["train.run"], latest.get("train.state"), progress),
            **{
                name: progress and progress.fields[name]
                for name in ("productive_s", "lost_s", "elapsed_s")
            },
            "last_time_ms": self._last_ms,
            "totals": dict(self._totals),
            "states": list(self._states),
            "attempts": list(map(dict, self._attempts)),
            "checkpoints": list(self._checkpoints),
            "validations": list(self._validations),
            "annotations": list(self._annotations),
            "metrics": [self._metric(name, name in charted) for name in self._metrics],
            "never_finite": [name for name in self._gaps if name not in self._metrics],
            "ranks": ranks,
        }

    def _metric(self, name: str, is_charted: bool) -> Row:
        curve, gaps = self._metrics[name], list(self._gaps.get(name, ()))
        values = [point.value for point in curve.points]
        ends_in_a_gap = gaps and gaps[-1] > curve.points[-1].time_ms
        return {
            "name": name,
            "count": curve.count,
            "last": None if ends_in_a_gap else values[-1],
            "min": min(values),
            "max": max(values),
            "not_finite_ms": gaps if is_charted else [],
            "curve": curve.columns() if is_charted else None,
        }

    def _add_report(self, now: float, fields: Row) -> None:
        self._totals["reports"] += 1
        if name := fields["checkpoint"]:
            self._totals["checkpoints"] += 1
            self._checkpoints.append({"time_ms": now, "attempt": fields["attempt"], "name": name})
        for name, value in _flatten(fields["metrics"]):
            if value is None:
                if name in self._gaps or len(self._gaps) < _MOST_METRICS:
                    self._gaps[name].append(now)
            elif type(value) in (int, float):
                if name not in self._metrics and len(self._metrics) < _MOST_METRICS:
                    self._metrics[name] = Curve(_POINTS)
                if curve := self._metrics.get(name):
                    curve.add(Point(now, value, fields["attempt"]))

    def _add_steps(self, now: float, fields: Row) -> None:
        for rank, mean_s in fields["step_s"].items():
            row = self._ranks.setdefault(int(rank), {"steps": 0, "total_s": 0, "longest_s": 0})
            row["steps"] += fields["steps"]
            row["total_s"] += fields["steps"] * mean_s
            row["longest_s"] = max(row["longest_s"], fields["longest_step_s"][rank])
            self._step_curves[int(rank)].add(Point(now, mean_s, fields["attempt"]))


def _summary(began: Event, state: Event | None, progress: Event | None) -> Row:
    now = state.fields if state else {"state": "INITIALIZING", "attempt": began.fields["attempt"]}
    return {
        "run_id": began.subject,
        "name": began.fields["name"],
        "path": began.fields["path"],
        "state": now["state"],
        "reason": now.get("reason"),
        "fault": now.get("fault"),
        "start_time_ms": began.time_ms,
        "end_time_ms": state.time_ms if state and now["state"] in ENDS else None,
        "restarts": now["attempt"] - began.fields["attempt"],
        "goodput": progress and progress.fields["goodput"],
    }


def _flatten(metrics: Row, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in metrics.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value
