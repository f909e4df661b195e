"""One task or actor: its attempts, the explanation of its state, and what it wrote."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, Literal

from msgspec import Meta

from sunglint.dashboard._api.parameters import ApiError, Offset
from sunglint.history import logs
from sunglint.history.attempts import shorten
from sunglint.history.explain import explain
from sunglint.history.query import Query
from sunglint.history.reader import History, Row
from sunglint.history.resources import ACTORS, TASKS

_Stream = Literal["out", "err"] | None
_Lines = Annotated[int, Meta(ge=1, le=10_000)]
_MOST_ATTEMPTS = 100
_MOST_LOG_BYTES = 2**20


def task(history: History, *, id: str) -> Row:
    explanation = shorten(explain(history, id))
    attempts = _attempts(history, id)
    if not attempts["attempts"]:
        raise ApiError(404, f"There is no task {id} in the history of {history.name}.")
    return {**attempts, "explanation": explanation}


def actor(history: History, *, id: str) -> Row:
    if not (found := history.find(ACTORS, id)):
        raise ApiError(404, f"There is no actor {id} in the history of {history.name}.")
    explanation = shorten(explain(history, id))
    return {"actor": found[0], **_attempts(history, id), "explanation": explanation}


def task_log(
    history: History, *, id: str, attempt: Offset = 0, stream: _Stream = None, tail: _Lines = 1000
) -> Row:
    return _log(history, logs.of_task(history, id, attempt), stream, tail)


def actor_log(history: History, *, id: str, stream: _Stream = None, tail: _Lines = 1000) -> Row:
    return _log(history, logs.of_actor(history, id), stream, tail)


def worker_log(history: History, *, id: str, stream: _Stream = None, tail: _Lines = 1000) -> Row:
    return _log(history, logs.of_worker(history, worker_id=id), stream, tail)


def session_log(history: History, *, stream: _Stream = None, tail: _Lines = 1000) -> Row:
    return _log(history, logs.of_session(), stream, tail)


def _attempts(history: History, task_id: str) -> Row:
    """The last ones, in order."""
    by_id = [("task_id", "=", task_id)]
    total = history.count(TASKS, Query(filters=by_id))
    skipped = max(0, total - _MOST_ATTEMPTS)
    last = Query(filters=by_id, limit=_MOST_ATTEMPTS, offset=skipped, detail=True)
    return {"attempts": list(history.rows(TASKS, last)), "total_attempts": total}


def _log(history: History, source: logs.Source, stream: str | None, tail: int) -> Row:
    # One line more than was asked for tells whether any were left out.
    data = b"".join(logs.read(history, source, stream, tail=tail + 1))
    has_more = data.removesuffix(b"\n").count(b"\n") >= tail
    if has_more:
        data = data.partition(b"\n")[2]
    return {
        "text": data[-_MOST_LOG_BYTES:].decode(errors="replace"),
        "truncated": has_more or len(data) > _MOST_LOG_BYTES,
        "dropped": history.other_drops().get("logs", 0),
    }


ROUTES: dict[str, Callable[..., Any]] = {
    "/tasks/{id}": task,
    "/tasks/{id}/log": task_log,
    "/actors/{id}": actor,
    "/actors/{id}/log": actor_log,
    "/workers/{id}/log": worker_log,
    "/log": session_log,
}
