"""Datasets' executions, from their `data.*` events. Each holds all the figures so far."""

from __future__ import annotations

from sunglint.dashboard._libraries import events
from sunglint.dashboard._libraries.events import Event
from sunglint.history.reader import History, Row
from sunglint.history.training_runs import end_of_caller

_SHOWN = ("name", "state", "wall_s", "slowest", "error", "label_selector")


def list_executions(history: History, limit: int, offset: int) -> Row:
    page = events.beginnings(history, "data.state", limit, offset)
    page["rows"] = [
        _summary(history, events.last(history, began.subject) or began) for began in page["rows"]
    ]
    return page


def describe_execution(history: History, dataset_id: str) -> Row | None:
    # Records grow further apart with age, so even a day's work has only some hundreds.
    where = "subject = ? AND +kind IN ('data.state', 'data.progress') ORDER BY sequence"
    if not (records := list(events.select(history, where, dataset_id))):
        return None
    fields = records[-1].fields
    return {
        **_summary(history, records[-1]),
        **{name: fields[name] for name in ("consumer_s", "memory_budget", "node_labels")},
        "operators": fields["operators"],
        "samples": [
            {"time_ms": each.time_ms}
            | {
                column: [operator[column] for operator in each.fields["operators"]]
                for column in ("rows_out", "held_bytes")
            }
            for each in _in_step(records)
        ],
    }


def _in_step(records: list[Event]) -> list[Event]:
    """The records with the last one's operators. An exchange may put its own among the others."""
    names = [operator["name"] for operator in records[-1].fields["operators"]]
    unborn = {"name": None, "rows_out": 0, "held_bytes": 0}
    aligned = []
    for record in records:
        left = list(record.fields["operators"])
        operators = [left.pop(0) if left and left[0]["name"] == name else unborn for name in names]
        aligned.append(record._replace(fields={"operators": operators}))
    return aligned


def _summary(history: History, latest: Event) -> Row:
    fields = latest.fields
    output = fields["operators"][-1] if fields["operators"] else {"writes": True, "rows_in": None}
    row = {name: fields[name] for name in _SHOWN} | {
        "dataset_id": latest.subject,
        "start_time_ms": events.in_ms(fields["started_at"]),
        "last_time_ms": latest.time_ms,
        "rows": output["rows_in" if output["writes"] else "rows_out"],
        "operator_names": [operator["name"] for operator in fields["operators"]],
    }
    if row["state"] == "RUNNING" and _has_lost_its_process(history, fields):
        row["state"] = "ABORTED"
    return row


def _has_lost_its_process(history: History, fields: Row) -> bool:
    has_ended = events.session_end(history) is not None
    return has_ended or end_of_caller(history.execute, fields) is not None
