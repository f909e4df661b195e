"""`sunglint list`, `get`, `summary`, `explain` and `timeline`."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from sunglint.cli.errors import CommandError
from sunglint.cli.history_options import (
    FormatOption,
    SessionOption,
    TimeoutOption,
    parse_filter,
    parse_instant,
    reading,
    resource_named,
)
from sunglint.cli.output import Format, note, printable, show_rows, show_value
from sunglint.history.query import Query
from sunglint.history.reader import History
from sunglint.history.resources import ACTORS, RESOURCES, TASKS, Resource

_WITH_IDS = tuple(name for name, each in RESOURCES.items() if each.base[0].kind == "id")
_COUNTED = ("tasks", "actors", "objects")
_Id = Annotated[str, typer.Argument(metavar="ID", help="As `sunglint list` shows it.")]
_TASK_TABLE = (
    *("task_id", "attempt_number", "name", "state", "creation_time_ms", "duration_ms"),
    *("worker_pid", "error_type", "pending_reason"),
)


def _one_of(resources: Iterable[str]) -> Any:
    names = [each.replace("_", "-") for each in resources]
    return typer.Argument(help=f"One of: {', '.join(names)}.", autocompletion=lambda: names)


def list_rows(
    resource: Annotated[str, _one_of(RESOURCES)],
    filters: Annotated[
        list[str] | None,
        typer.Option(
            "--filter", "-f", help="COLUMN=VALUE; also !=, *= (contains), <, <=, >, >=. Repeatable."
        ),
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most rows to show, or 0 for all.")] = 100,
    offset: Annotated[int, typer.Option(min=0, help="Rows to skip.")] = 0,
    order_by: Annotated[
        str | None, typer.Option(help="A column; write --order-by=-COLUMN to reverse.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="From this age (10m) or ISO time.")] = None,
    until: Annotated[str | None, typer.Option(help="Up to this age (10m) or ISO time.")] = None,
    detail: Annotated[bool, typer.Option("--detail", help="Show every column.")] = False,
    output: FormatOption = Format.table,
    session: SessionOption = None,
    timeout: TimeoutOption = 300,
) -> None:
    """List a session's tasks, actors, nodes or events.

    Example: sunglint list tasks -f state=FAILED --since 10m
    """
    listed = resource_named(resource)
    is_task_table = listed is TASKS and output is Format.table and not detail
    question = Query(
        filters=[parse_filter(text, listed) for text in filters or ()],
        since=parse_instant("--since", since),
        until=parse_instant("--until", until),
        order_by=order_by,
        limit=limit or None,
        offset=offset,
        detail=detail or is_task_table,
    )
    with reading(session, timeout, listed) as history:
        page = history.page(listed, question)
        if output is Format.table and detail:
            output = Format.yaml
        columns = [column.name for column in listed.columns(detail)]
        show_rows(page.rows, _TASK_TABLE if is_task_table else columns, output)
        if page.next_offset is not None:
            note(
                f"{len(page.rows):,} of {history.count(listed, question):,} rows. "
                f"--offset {page.next_offset} shows the next, and --limit 0 all."
            )
        elif not page.rows:
            note(f"No {listed.name.replace('_', ' ')} to show in {history.name}.")
            for column, operator, value in question.filters:
                if (column, operator) == ("state", "="):
                    _note_other_states(history, listed, value)
                if value.startswith("="):
                    note(f"This looked for the text {value!r} in {column}. The operator is one =.")
    _note_dropped(page.dropped, "rows that might match")


def _note_other_states(history: History, listed: Resource, asked: str) -> None:
    """So that a misspelt FAILED does not read as good news."""
    state = next(each.sql for each in listed.columns() if each.name == "state")
    found = {each for (each,) in history.execute(f"SELECT DISTINCT {state} FROM {listed.table} t")}
    if found and asked.upper() not in found:
        note(f"None has the state {asked!r}. Their states are: {', '.join(sorted(found))}.")


def get(
    resource: Annotated[str, _one_of(_WITH_IDS)],
    identifier: _Id,
    output: FormatOption = Format.yaml,
    session: SessionOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Show all that is known of one task, actor, node or the like.

    Example: sunglint get task 0000010000000007
    """
    wanted = resource_named(resource, _WITH_IDS)
    with reading(session, timeout, wanted) as history:
        rows = history.find(wanted, identifier)
    if not rows:
        raise CommandError(f"There is no {identifier!r} among the {wanted.name} of {history.name}.")
    if output is Format.csv:
        show_rows(rows, list(rows[0]), output)
    else:
        show_value(rows[0] if len(rows) == 1 else rows, output)


def summary(
    resource: Annotated[str, _one_of(_COUNTED)] = "tasks",
    output: FormatOption = Format.table,
    session: SessionOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Count tasks, actors or objects.

    Tasks are counted by function and state, with their durations.

    Example: sunglint summary tasks
    """
    from sunglint.history import summaries

    counted = resource_named(resource, _COUNTED)
    with reading(session, timeout, counted) as history:
        result = getattr(summaries, f"summarize_{counted.name}")(history)
    if output in (Format.json, Format.yaml):
        show_value({"cluster": result}, output)
        return
    if counted in (TASKS, ACTORS):
        rows, columns = _by_state(result, "name" if counted is TASKS else "class_name")
    else:
        rows, columns = [result], ["total_objects", "total_size_mb"]
    show_rows(rows, columns, output)
    if not rows:
        note(f"No {counted.name} to show in {history.name}.")
    _note_dropped(result.get("dropped_rows", 0), "of the attempts counted here")


def explain(
    identifier: _Id,
    session: SessionOption = None,
    timeout: TimeoutOption = 30,
) -> None:
    """Tell why a task, actor or placement group waits or failed.

    Example: sunglint explain 0000010000000007
    """
    from sunglint.history.explain import explain

    with reading(session, timeout) as history:
        print(printable(explain(history, identifier)))


def timeline(
    file: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default timeline-SESSION.json.")
    ] = None,
    session: SessionOption = None,
) -> None:
    """Write a Chrome trace of every task attempt.

    Open it in ui.perfetto.dev or chrome://tracing.

    Example: sunglint timeline -o trace.json
    """
    from sunglint.history import trace

    with reading(session, math.inf) as history:
        file = file or Path("timeline-" + re.sub(r"[^\w.-]", "_", history.name) + ".json")
        with file.open("wb") as opened:
            count = trace.write(history, opened)
        print(f"Wrote {count:,} attempts to {file}.")
        _note_dropped(history.dropped(TASKS, Query()), "more")


def _by_state(result: dict[str, Any], title: str) -> tuple[list[dict[str, Any]], list[str]]:
    states = sorted(
        {state for each in result["summary"].values() for state in each["state_counts"]}
    )
    rows = []
    for name, entry in result["summary"].items():
        durations = result.get("duration_ms", {}).get(name, {})
        rows.append(
            {title: name, "type": entry.get("type")}
            | {state: entry["state_counts"].get(state, 0) for state in states}
            | {f"{label}_ms": value for label, value in durations.items()}
        )
    if "duration_ms" not in result:
        return rows, [title, *states]
    return rows, [title, "type", *states, "p50_ms", "p90_ms", "p99_ms", "max_ms"]


def _note_dropped(count: int, what: str) -> None:
    if count:
        note(f"{count:,} {what} were dropped from the history, which reached a limit.")
