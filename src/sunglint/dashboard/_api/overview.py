"""A session at a glance: its nodes by subcluster, what is in use, what waits, and what failed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from sunglint.dashboard._api.lists import actor_summary, brief
from sunglint.history import summaries
from sunglint.history.query import Query
from sunglint.history.reader import History, Row
from sunglint.history.resources import EVENTS, NODES, TASKS
from sunglint.history.usage import resources_in_use

_SUBCLUSTER_LABEL = "ray-subcluster"
_MOST_PENDING = 200
_RECENT_FAILURES = Query(
    filters=[("state", "=", "FAILED")], order_by="-end_time_ms", limit=10, detail=True
)


def session(history: History) -> Row:
    [(state, engine, hostname, started_at, updated_at)] = history.execute(
        "SELECT state, engine, hostname, started_at, updated_at FROM session"
    )
    return {
        "name": history.name,
        "state": state,
        "engine": engine,
        "hostname": hostname,
        "entrypoint": history.entrypoint,
        "start_time_ms": int(started_at * 1000),
        "end_time_ms": None if state == "RUNNING" else int(updated_at * 1000),
        "updated_ms": int(updated_at * 1000),
        "warning": history.warning(is_live=False) or _lost_events(history),
    }


def _lost_events(history: History) -> str | None:
    if not (dropped := history.dropped(EVENTS, Query())):
        return None
    return (
        f"Events of Train, Data and Serve are no longer all kept ({dropped:,} dropped), so those "
        "pages may lack earlier runs, points and counts."
    )


def overview(history: History) -> Row:
    with history.snapshot():
        is_live = history.state == "RUNNING"
        in_use = resources_in_use(history)
        nodes = [_node(row, in_use) for row in history.rows(NODES, Query())]
        pending = sorted(summaries.pending_work(history), key=lambda work: -work["count"])
        return {
            "subclusters": _subclusters(nodes, is_live),
            **_amounts(nodes, is_live),
            "pending": pending[:_MOST_PENDING],
            "failures": [brief(row) for row in history.rows(TASKS, _RECENT_FAILURES)],
            "task_states": summaries.attempts_by_state(history),
            "actor_states": actor_summary(history)["state_counts"],
        }


def _node(row: Row, in_use: Mapping[str, Mapping[str, float]]) -> Row:
    used = {} if row["state"] == "DEAD" else in_use.get(row["node_id"], {})
    return {
        **row,
        "resources_total": _sum([row["resources_total"]]),
        "resources_used": _sum([used]),
    }


def _subclusters(nodes: list[Row], is_live: bool) -> list[Row]:
    members: defaultdict[str | None, list[Row]] = defaultdict(list)
    for node in nodes:
        members[node["labels"].get(_SUBCLUSTER_LABEL)].append(node)
    return [
        {"name": name, **_amounts(members[name], is_live), "nodes": members[name]}
        for name in sorted(members, key=lambda name: (name is None, name))
    ]


def _amounts(nodes: list[Row], is_live: bool) -> Row:
    """Once a session has ended all its nodes are dead, and then all of them count."""
    counted = [node for node in nodes if not is_live or node["state"] != "DEAD"]
    return {
        "total": _sum(node["resources_total"] for node in counted),
        "used": _sum(node["resources_used"] for node in counted),
    }


def _sum(amounts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Without "node:" resources, which only name a node."""
    total: Counter[str] = Counter()
    for each in amounts:
        total.update(each)
    return {name: round(n, 4) for name, n in total.items() if not name.startswith("node:")}


ROUTES: dict[str, Callable[..., Any]] = {"": session, "/overview": overview}
