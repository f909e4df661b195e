"""The state API's functions."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Callable, Generator, Sequence
from typing import Any, Generic, Literal

from sunglint.core.refs import ObjectRef
from sunglint.history import logs, sessions, summaries
from sunglint.history.query import Filter, Query
from sunglint.history.reader import History, Row
from sunglint.history.resources import OBJECTS
from sunglint.util.state._access import open_history
from sunglint.util.state.common import ObjectState, Record, Records, TaskState
from sunglint.util.state.exception import RayStateApiException

Instant = datetime.datetime | float

_COLOURS = re.compile(rb"\x1b\[[0-9;]*m")


class Lister(Generic[Record]):
    """`list_tasks` and its like, which differ only in the kind of row."""

    def __init__(self, record: type[Record]) -> None:
        self._record = record
        self.__name__ = f"list_{record._resource.name}"

    def __call__(
        self,
        address: str | None = None,
        filters: Sequence[Filter] | None = None,
        limit: int | None = 100,
        timeout: float = 30,
        detail: bool = False,
        raise_on_missing_output: bool = True,
        _explain: bool = False,
        *,
        session: str | None = None,
        since: Instant | None = None,
        until: Instant | None = None,
        order_by: str | None = None,
        offset: int = 0,
    ) -> Records[Record]:
        """Return the rows that match every `(column, operator, value)` in `filters`.

        Filters apply before `limit`, which None lifts. `since` and `until` take a datetime or Unix
        seconds. `order_by` takes a column, with "-" before it for descending order. `session`
        takes the name or path of another session, live or past.
        """
        resource = self._record._resource
        question = Query(
            filters=filters or (),
            since=_seconds("since", since),
            until=_seconds("until", until),
            order_by=order_by,
            limit=limit,
            offset=offset,
            detail=detail,
        )
        with open_history(address, session, timeout, with_objects=resource is OBJECTS) as history:
            page = history.page(resource, question)
        if page.dropped:
            problem = f"{page.dropped:,} {resource.name} that might match are no longer kept."
            if raise_on_missing_output:
                raise RayStateApiException(
                    f"{problem} Pass raise_on_missing_output=False to list the rest."
                )
            warnings.warn(problem, stacklevel=2)
        rows = (self._record(**row) for row in page.rows)
        return Records(rows, page.next_offset, page.dropped)


class Getter(Generic[Record]):
    """`get_actor` and its like."""

    def __init__(self, record: type[Record]) -> None:
        self._record = record
        self.__name__ = f"get_{record._resource.name.removesuffix('s')}"

    def __call__(
        self,
        id: str,
        address: str | None = None,
        timeout: float = 30,
        _explain: bool = False,
        *,
        session: str | None = None,
    ) -> Record | None:
        """Return the row with this id in detail, or None."""
        found = _find(self._record, id, address, session, timeout)
        return found[0] if found else None


class Summarizer:
    """`summarize_tasks` and its like."""

    def __init__(self, summarize: Callable[[History], Row]) -> None:
        self._summarize = summarize
        self.__name__ = summarize.__name__

    def __call__(
        self,
        address: str | None = None,
        timeout: float = 30,
        raise_on_missing_output: bool = True,
        _explain: bool = False,
        *,
        session: str | None = None,
    ) -> dict[str, Any]:
        """Return counts by name and state. They are exact even where rows have been dropped."""
        with_objects = self._summarize is summaries.summarize_objects
        with open_history(address, session, timeout, with_objects=with_objects) as history:
            return {"cluster": self._summarize(history)}


def get_task(
    id: str | ObjectRef[Any],
    address: str | None = None,
    timeout: float = 30,
    _explain: bool = False,
    *,
    session: str | None = None,
) -> TaskState | list[TaskState] | None:
    """Return the task with this id, or behind this ref. After a retry, a list of its attempts."""
    task_id = id.task_id().hex() if isinstance(id, ObjectRef) else id
    attempts = _find(TaskState, task_id, address, session, timeout)
    return attempts[0] if len(attempts) == 1 else attempts or None


def get_objects(
    id: str,
    address: str | None = None,
    timeout: float = 30,
    _explain: bool = False,
    *,
    session: str | None = None,
) -> list[ObjectState]:
    """Return the object with this id, in a list that is empty if there is none."""
    return _find(ObjectState, id, address, session, timeout)


def list_sessions() -> list[dict[str, Any]]:
    """Describe each session that has a history, the last one first."""
    return sessions.describe_all()


def history_counters(
    address: str | None = None, timeout: float = 30, *, session: str | None = None
) -> dict[str, Any]:
    """Count the attempts received, stored and dropped by task type and state, and other drops."""
    with open_history(address, session, timeout) as history, history.snapshot():
        return {"attempts": summaries.attempt_counters(history), "dropped": history.other_drops()}


def list_logs(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    glob_filter: str | None = None,
    timeout: float = 30,
    *,
    session: str | None = None,
) -> dict[str, list[str]]:
    """Return the names that `get_log` takes as `filename`, for one node or for all."""
    with open_history(address, session, timeout) as history:
        return logs.file_names(history, node_id, node_ip, glob_filter)


def get_log(
    address: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
    filename: str | None = None,
    actor_id: str | None = None,
    task_id: str | None = None,
    pid: int | None = None,
    follow: bool = False,
    tail: int = -1,
    timeout: float = 30,
    suffix: Literal["out", "err"] = "out",
    encoding: str | None = "utf-8",
    errors: str | None = "strict",
    submission_id: str | None = None,
    attempt_number: int = 0,
    _interval: float | None = None,
    filter_ansi_code: bool = False,
    *,
    session: str | None = None,
) -> Generator[Any, None, None]:
    """Yield the output of a task, an actor or a worker, as text, or as bytes with no `encoding`.

    With `follow`, go on until that task, actor or worker has ended.
    """
    if submission_id is not None:
        raise ValueError("submission_id is not supported: Sunglint has no job submission.")
    if [filename, actor_id, task_id, pid].count(None) != 3:
        raise ValueError("Pass exactly one of filename, actor_id, task_id and pid.")
    stream = filename.rpartition(".")[2] if filename else suffix
    with open_history(address, session, timeout) as history:
        if task_id is not None:
            source = logs.of_task(history, task_id, attempt_number)
        elif actor_id is not None:
            source = logs.of_actor(history, actor_id)
        else:
            source = logs.of_worker(
                history, pid=pid, filename=filename, node_id=node_id, node_ip=node_ip
            )
        chunks = logs.read(
            history, source, stream, tail=tail, follow=follow, interval=_interval or 0.2
        )
        for data in chunks:
            data = _COLOURS.sub(b"", data) if filter_ansi_code else data
            yield data if encoding is None else data.decode(encoding, errors or "strict")


def _find(
    record: type[Record], identifier: str, address: str | None, session: str | None, timeout: float
) -> list[Record]:
    with open_history(
        address, session, timeout, with_objects=record._resource is OBJECTS
    ) as history:
        return [record(**row) for row in history.find(record._resource, identifier)]


def _seconds(name: str, instant: Instant | None) -> float | None:
    if isinstance(instant, datetime.datetime):
        return instant.timestamp()
    if instant is not None and not isinstance(instant, int | float):
        raise TypeError(f"{name} must be a datetime or Unix seconds, not {instant!r}.")
    return instant
