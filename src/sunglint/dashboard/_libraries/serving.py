"""Serve's deployments, from the `serve.*` events."""

from __future__ import annotations

import time
from collections import Counter, defaultdict

from sunglint.dashboard._libraries import events, traffic
from sunglint.dashboard._libraries.curves import Curve, Point
from sunglint.dashboard._libraries.events import Event
from sunglint.history.reader import History, Row

_Key = tuple[str, str]
"""An application's name and a deployment's."""

_SERVING = ("RUNNING", "RETIRED")
_TOTALS = ("requests", "errors", "turned_away")
_MOST_ROWS = 500
_POINTS = 1000
_QUIET_S = 2
"""How much of the silence after the last activity a chart shows."""


def list_deployments(history: History) -> Row:
    statuses = _latest(history, "serve.deployment", "deployment")
    serving = Counter(
        _key(each)
        for each in _latest(history, "serve.replica", "replica")
        if each.fields["state"] in _SERVING
    )
    sources, has_ended = _sources(history), events.session_end(history) is not None
    return {
        "rows": [
            _summary(each, serving[_key(each)], sources[_key(each)], has_ended)
            for each in sorted(statuses, key=_key)
        ]
    }


def describe_deployment(history: History, app: str, name: str, window_s: float) -> Row | None:
    """The series cover the `window_s` up to the last thing that happened."""
    by_kind: dict[str, list[Event]] = defaultdict(list)
    where = "subject = ? AND +kind != 'serve.load' ORDER BY sequence"
    for event in events.select(history, where, f"serve/{app}"):
        if event.fields.get("deployment") == name:
            by_kind[event.kind].append(event)
    if not (statuses := by_kind["serve.deployment"]):
        return None
    sources, session_end = _sources(history)[app, name], events.session_end(history)
    changes = [*statuses, *by_kind["serve.replica"]]
    latest = max([each.at for each in changes] + [traffic.end_of(each.fields) for each in sources])
    # A window that is still open has no record yet, and must not be shown as one without traffic.
    unrecorded_s = 1 + _longest_step_s(sources)
    end = max(latest, min(latest + _QUIET_S, session_end or time.time() - unrecorded_s))
    start = max(statuses[0].at, end - window_s)
    recent = [source for source in sources if source.at >= start]
    records = (
        each.fields
        for source in recent
        for each in events.select(history, "subject = ? AND +at >= ?", source.subject, start)
        if traffic.end_of(each.fields) > start
    )
    series = traffic.over_time(records, _longest_step_s(recent), start, end)
    end = series["end_time_ms"] / 1000
    replicas, counts = _replicas(by_kind["serve.replica"])
    targets = [(each.at, each.fields["target"]) for each in statuses]
    serving = counts[-1][1] if counts else 0
    return {
        **_summary(statuses[-1], serving, sources, session_end is not None),
        "start_time_ms": events.in_ms(start),
        "traffic": series,
        "serving_replicas": _steps(counts, start, end),
        "target_replicas": _steps(targets, start, end),
        "decisions": [
            {"time_ms": each.time_ms}
            | {column: each.fields[column] for column in ("from", "to", "reason", "inputs")}
            for each in by_kind["serve.autoscaling"][-_MOST_ROWS:]
        ],
        "replica_states": replicas[-_MOST_ROWS:],
    }


def _key(event: Event) -> _Key:
    return event.fields["application"], event.fields["deployment"]


def _latest(history: History, kind: str, field: str) -> list[Event]:
    """The last event of each deployment or replica."""
    positions = (
        "SELECT max(position) FROM library_events WHERE kind = ? "
        "GROUP BY subject, json_extract(fields, ?)"
    )
    return list(events.select(history, f"position IN ({positions})", kind, f"$.{field}"))


def _sources(history: History) -> dict[_Key, list[Event]]:
    """The last record of each replica and router, which has its totals."""
    found: dict[_Key, list[Event]] = defaultdict(list)
    # From one subject to the next through the index, without reading the records between.
    where = "subject < ? AND subject > 'serve-traffic/' ORDER BY 1 DESC, 2 DESC LIMIT 1"
    before = "serve-traffic0"
    while event := next(events.select(history, where, before), None):
        found[_key(event)].append(event)
        before = event.subject
    return found


def _longest_step_s(sources: list[Event]) -> int:
    return max((each.fields["step_s"] for each in sources), default=1)


def _summary(status: Event, serving: int, sources: list[Event], has_ended: bool) -> Row:
    fields = status.fields
    was_cut_off = has_ended and fields["status"] != "DELETED"
    return {
        **{name: fields[name] for name in ("application", "deployment", "message", "target")},
        "status": "ENDED" if was_cut_off else fields["status"],
        "replicas": 0 if has_ended else serving,
        **{name: sum(each.fields["totals"].get(name, 0) for each in sources) for name in _TOTALS},
    }


def _replicas(changes: list[Event]) -> tuple[list[Row], list[tuple[float, int]]]:
    """Each replica's last state, and how many were serving after each change."""
    rows: dict[str, Row] = {}
    serving: set[str] = set()
    counts = []
    for change in changes:
        name, state = change.fields["replica"], change.fields["state"]
        row = rows.setdefault(name, {"replica": name, "start_time_ms": change.time_ms})
        row["message"] = change.fields.get("message") or row.get("message")
        row |= {"state": state, "node_id": change.fields["node_id"], "time_ms": change.time_ms}
        (serving.add if state in _SERVING else serving.discard)(name)
        counts.append((change.at, len(serving)))
    return list(rows.values()), counts


def _steps(changes: list[tuple[float, int]], start: float, end: float) -> Row:
    curve = Curve(_POINTS)
    value = next((value for at, value in reversed(changes) if at <= start), 0)
    curve.add(Point(events.in_ms(start), value, 0))
    for at, changed in changes:
        if at > start and changed != value:
            curve.add(Point(events.in_ms(at), value := changed, 0))
    curve.add(Point(events.in_ms(end), value, 0))
    return {name: column for name, column in curve.columns().items() if name != "attempt"}
