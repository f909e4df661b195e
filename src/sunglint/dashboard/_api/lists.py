"""Pages of rows, and exact counts by name and state."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from sunglint.dashboard._api.paging import page_and_total
from sunglint.dashboard._api.parameters import Instant, Limit, Offset, in_seconds, next_offset
from sunglint.history import resources, summaries
from sunglint.history.query import Query, parse_filter
from sunglint.history.reader import History, Row
from sunglint.history.resources import Resource

_Filters = Annotated[tuple[str, ...], Meta(max_length=20)]
_ERROR_CHARACTERS = 600
_LISTED = (
    *(resources.TASKS, resources.ACTORS, resources.NODES, resources.WORKERS),
    *(resources.JOBS, resources.PLACEMENT_GROUPS, resources.EVENTS),
)


def brief(row: Row) -> Row:
    """A row for a list. Of a traceback it keeps the last frame and the start of the error."""
    if len(message := row.get("error_message") or "") > _ERROR_CHARACTERS:
        last_frame = message.rfind('\n  File "') + 1
        return {**row, "error_message": message[last_frame : last_frame + _ERROR_CHARACTERS]}
    return row


def task_summary(history: History, *, limit: Limit = 1000, offset: Offset = 0) -> Row:
    counted = summaries.summarize_tasks(history)
    rows = [
        {
            "name": name,
            "type": entry["type"],
            "state_counts": entry["state_counts"],
            "duration_ms": counted["duration_ms"].get(name),
        }
        for name, entry in counted["summary"].items()
    ]
    return {**_largest_first(rows, limit, offset), "dropped": counted["dropped_rows"]}


def actor_summary(history: History, *, limit: Limit = 1000, offset: Offset = 0) -> Row:
    rows = list(summaries.summarize_actors(history)["summary"].values())
    return _largest_first(rows, limit, offset)


def _largest_first(rows: list[Row], limit: int, offset: int) -> Row:
    states: Counter[str] = Counter()
    for row in rows:
        row["total"] = sum(row["state_counts"].values())
        states.update(row["state_counts"])
    return {
        "rows": sorted(rows, key=lambda row: -row["total"])[offset : offset + limit],
        "total": len(rows),
        "next_offset": next_offset(len(rows), limit, offset),
        "state_counts": dict(states),
    }


def _list_of(resource: Resource) -> Callable[..., Row]:
    def list_rows(
        history: History,
        *,
        filter: _Filters = (),
        order_by: str | None = None,
        since_ms: Instant | None = None,
        until_ms: Instant | None = None,
        limit: Limit = 100,
        offset: Offset = 0,
    ) -> Row:
        since, until = in_seconds(since_ms, until_ms)
        question = Query(
            filters=[parse_filter(text, resource) for text in filter],
            since=since,
            until=until,
            order_by=order_by,
            limit=limit,
            offset=offset,
            detail=True,
        )
        page, total = page_and_total(history, resource, question)
        return {
            "rows": [brief(row) for row in page.rows],
            "total": total,
            "next_offset": page.next_offset,
            "dropped": page.dropped,
        }

    return list_rows


ROUTES: dict[str, Callable[..., Any]] = {
    **{f"/{resource.name}": _list_of(resource) for resource in _LISTED},
    "/summary/tasks": task_summary,
    "/summary/actors": actor_summary,
}
