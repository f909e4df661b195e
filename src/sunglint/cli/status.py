"""`sunglint status`. It asks the engine, so it answers even when the history cannot."""

from __future__ import annotations

import dataclasses
import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from sunglint.cli.errors import BAD_USAGE, CommandError
from sunglint.cli.history_options import FormatOption, SessionOption, connecting, reading
from sunglint.cli.output import Format, printable, show_table, show_value, size

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.admin import Admin
    from sunglint.history.reader import History

Row = dict[str, Any]

_IN_BYTES = ("memory", "object_store_memory")


@dataclasses.dataclass
class Status:
    session: str
    state: str
    source: str
    """Either "engine" or "history"."""
    nodes: list[Row]
    pending: list[Row]
    address: str | None = None
    metrics_url: str | None = None
    events: dict[str, int] | None = None
    attempts: dict[str, int] | None = None
    written_at: str | None = None
    """When the history was last written. It shows the age of an answer from a frozen writer."""


def status(output: FormatOption = Format.table, session: SessionOption = None) -> None:
    """Show a session's resources, and what is pending and why.

    Example: sunglint status --format json
    """
    if output is Format.csv:
        raise CommandError("A status is several tables. Use --format json or yaml.", BAD_USAGE)
    with connecting(session) as engine:
        report = None if engine is None else _from_engine(engine)
    if report is None:
        with reading(session, timeout=30) as history:
            report = _from_history(history)
    if output is Format.table:
        _show(report)
    else:
        show_value(dataclasses.asdict(report), output)


def _from_engine(engine: Admin) -> Status:
    nodes = [
        {
            "node_id": node.node_id,
            "state": "DEAD" if not node.alive else "DRAINING" if node.drain_deadline else "ALIVE",
            "labels": node.labels,
            "total": node.total,
            "available": node.available,
        }
        for node in engine.nodes()
    ]
    return Status(
        engine.name,
        "RUNNING",
        "engine",
        nodes,
        [msgspec.structs.asdict(work) for work in engine.pending()],
        engine.address,
        engine.welcome.metrics_url,
        events=msgspec.structs.asdict(engine.event_counters()),
    )


def _from_history(history: History) -> Status:
    """For a session that has ended, or whose engine takes no questions from the command line."""
    from sunglint.history.query import Query
    from sunglint.history.resources import NODES
    from sunglint.history.summaries import attempts_by_state, pending_work

    with history.snapshot():
        nodes = [
            {key: node[key] for key in ("node_id", "state", "labels")}
            | {"total": node["resources_total"], "available": None}
            for node in history.rows(NODES, Query())
        ]
        written_at = datetime.datetime.fromtimestamp(
            history.value("SELECT updated_at FROM session")
        )
        return Status(
            history.name,
            history.state,
            "history",
            nodes,
            pending_work(history),
            attempts=attempts_by_state(history),
            written_at=written_at.astimezone().isoformat(" ", "seconds"),
        )


def _show(report: Status) -> None:
    how = {"RUNNING": "is running", "KILLED": "was killed"}.get(report.state, "has ended")
    source = f" This is from its history, as of {report.written_at}." if report.written_at else ""
    print(printable(f"The session {report.session} {how}.{source}"))
    if report.metrics_url:
        print(f"Metrics: {report.metrics_url}")
    if report.events:
        print("History events:", ", ".join(f"{n:,} {kind}" for kind, n in report.events.items()))
    if report.attempts:
        print("Attempts:", ", ".join(f"{n:,} {state}" for state, n in report.attempts.items()))
    nodes = [_node_row(node) for node in report.nodes]
    resources = sorted({name for row in nodes for name in row} - {"node_id", "state", "labels"})
    print("\nNodes, with their resources" + (" (in use / total):" if not source else ":"))
    show_table(nodes, ["node_id", "state", *resources, "labels"])
    if report.pending:
        print("\nPending:")
        show_table(report.pending, ["kind", "name", "count", "reason"])
    elif report.state == "RUNNING":
        print("\nNothing is pending.")


def _node_row(node: Row) -> Row:
    row = {}
    for name, total in node["total"].items():
        if not name.startswith("node:"):
            amounts = [total]
            if node["available"] is not None and node["state"] != "DEAD":
                amounts.insert(0, round(total - node["available"].get(name, 0), 4))
            row[name] = " / ".join(size(n) if name in _IN_BYTES else f"{n:g}" for n in amounts)
    labels = {key: value for key, value in node["labels"].items() if key != "ray.io/node-id"}
    return row | {"node_id": node["node_id"], "state": node["state"], "labels": labels}
