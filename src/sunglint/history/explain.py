"""In words: why a task, actor or placement group waits, or how it ended."""

from __future__ import annotations

import datetime
import textwrap
from collections.abc import Iterator, Mapping

from sunglint.history.query import Query
from sunglint.history.reader import History, MissingError, Row
from sunglint.history.resources import ACTORS, PLACEMENT_GROUPS, TASKS, WORKERS

_FAILURES = {
    "TASK_EXECUTION_EXCEPTION": "its code raised an exception",
    "WORKER_DIED": "its worker process died",
    "ACTOR_DIED": "its actor died",
    "ACTOR_UNAVAILABLE": "its actor was restarting",
    "ACTOR_CREATION_FAILED": "its actor could not be created",
    "OWNER_DIED": "the process that submitted it ended",
    "TASK_CANCELLED": "it was cancelled",
    "JOB_ENDED": "its program ended first",
    "HISTORY_ENDED": "its true end is not known",
    "ACTOR_PLACEMENT_GROUP_REMOVED": "its actor's placement group was removed",
    "OUT_OF_MEMORY": "its node ran out of memory",
    "NODE_DIED": "its node was lost",
    "TASK_UNSCHEDULABLE_ERROR": "no node could run it",
    "ACTOR_UNSCHEDULABLE_ERROR": "no node could run its actor",
    "TASK_PLACEMENT_GROUP_REMOVED": "its placement group was removed",
    "RUNTIME_ENV_SETUP_FAILED": "its runtime_env could not be set up",
}
_WAITS = {
    "PENDING_ARGS_AVAIL": "is waiting for its arguments, which other tasks have yet to return",
    "PENDING_NODE_ASSIGNMENT": "is waiting for a place to run",
    "SUBMITTED_TO_WORKER": "has been handed to a worker, which has not started it yet",
    "RUNNING_IN_RAY_GET": "is running, and blocked in get()",
    "RUNNING_IN_RAY_WAIT": "is running, and blocked in wait()",
    "RUNNING": "is running",
}


def explain(history: History, identifier: str) -> str:
    with history.snapshot():
        lines = [line for row in history.find(ACTORS, identifier) for line in _actor(row)]
        for attempt in history.find(TASKS, identifier):
            lines += _attempt(history, attempt)
        for group in history.find(PLACEMENT_GROUPS, identifier):
            lines += _group(group)
        if lines:
            return "\n".join(lines)
        dropped = history.dropped(TASKS, Query())
    raise MissingError(
        f"There is no task, actor or placement group {identifier} in the history of {history.name}."
        + (f" It may be among the {dropped:,} attempts whose rows were dropped." if dropped else "")
    )


def amounts(resources: Mapping[str, float]) -> str:
    return ", ".join(f"{amount:g} {name}" for name, amount in resources.items()) or "no resources"


def _attempt(history: History, task: Row) -> Iterator[str]:
    subject = f"Task {task['name']} ({task['task_id']})"
    if task["attempt_number"]:
        subject += f", retry {task['attempt_number']},"
    took = "" if task["duration_ms"] is None else f" after {_span(task['duration_ms'])}"
    if task["state"] == "FINISHED":
        yield f"{subject} finished at {_clock(task['end_time_ms'])}{took}."
    elif task["state"] == "FAILED":
        why = _FAILURES.get(task["error_type"], "it met an error")
        yield (
            f"{subject} failed at {_clock(task['end_time_ms'])}{took}: {why} "
            f"({task['error_type']})."
        )
    else:
        doing = _WAITS.get(task["state"], f"is in {task['state']}")
        yield f"{subject} {doing}, since {_clock(task['events'][-1]['created_ms'])}."
    yield from (textwrap.indent(line, "  ") for line in _circumstances(history, task))


def _circumstances(history: History, task: Row) -> Iterator[str]:
    if task["pending_reason"]:
        yield task["pending_reason"]
    if task["state"] == "PENDING_NODE_ASSIGNMENT" and task["type"] != "ACTOR_TASK":
        selector = f" on a node with {task['label_selector']}" if task["label_selector"] else ""
        yield f"It asks for {amounts(task['required_resources'] or {})}{selector}."
    if task["start_time_ms"] is None:
        if task["type"] == "ACTOR_TASK":
            for actor in history.find(ACTORS, task["actor_id"]):
                yield from _actor(actor)
            if task["end_time_ms"] is None:
                yield from _calls_ahead(history, task["actor_id"])
        if task["placement_group_id"]:
            for group in history.find(PLACEMENT_GROUPS, task["placement_group_id"]):
                yield from _group(group)
    if task["worker_id"]:
        yield f"Worker: {task['worker_id']}, pid {task['worker_pid']}, on node {task['node_id']}."
    if task["error_type"] in ("WORKER_DIED", "ACTOR_DIED", "OUT_OF_MEMORY", "NODE_DIED"):
        for worker in history.find(WORKERS, task["worker_id"]):
            if worker["exit_detail"] and worker["exit_detail"] not in (task["error_message"] or ""):
                yield f"The worker's end: {worker['exit_detail']}"
    if task["error_message"]:
        yield task["error_message"].rstrip()


def _calls_ahead(history: History, actor_id: str) -> Iterator[str]:
    running = Query(filters=[("state", "=", "RUNNING"), ("actor_id", "=", actor_id)], limit=3)
    for call in history.rows(TASKS, running):
        yield f"The actor is running {call['name']} ({call['task_id']})."


def _actor(actor: Row) -> Iterator[str]:
    state = actor["state"].lower().replace("_", " ")
    if actor["state"] == "DEPENDENCIES_UNREADY":
        state = "waiting for its constructor's arguments"
    restarts = actor["num_restarts"]
    after = f", after {restarts} restart{'s' * (restarts != 1)}" if restarts else ""
    yield f"Actor {actor['class_name']} ({actor['actor_id']}) is {state}{after}."
    cause = actor["death_cause"] and actor["death_cause"]["actor_died_error_context"]
    if why := cause["error_message"] if cause else actor["pending_reason"]:
        yield textwrap.indent(why.rstrip(), "  ")


def _group(group: Row) -> Iterator[str]:
    name = f"{group['name']} " if group["name"] else ""
    yield f"Placement group {name}({group['placement_group_id']}) is {group['state'].lower()}."
    if group["pending_reason"]:
        yield f"  {group['pending_reason']}"
    bundles = "; ".join(amounts(bundle["unit_resources"]) for bundle in group["bundles"])
    yield f"  It asks for these bundles, by {group['strategy']}: {bundles}."


def _clock(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "an unknown time"
    return datetime.datetime.fromtimestamp(milliseconds / 1000).isoformat(" ", "milliseconds")


def _span(milliseconds: float) -> str:
    return f"{milliseconds:.3g} ms" if milliseconds < 999 else f"{milliseconds / 1000:,.1f} s"
