"""Reading what workers wrote."""

from __future__ import annotations

import fnmatch
import time
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from sunglint.history.query import id_forms
from sunglint.history.reader import History, MissingError
from sunglint.history.resources import hex_sql
from sunglint.history.schema import OPEN

_FILE_STEM = (
    f"'worker-' || {hex_sql('worker_id')} || '-' || {hex_sql('job_id')} || '-' || ifnull(pid, 0)"
)
_GRACE_S = 1.0
"""How long after the end of a task or worker its last lines may still reach the store."""
_MOST_LATE = 10_000
"""How many older chunks may be stored after a chunk, for a tail still to find it."""


class Source(Struct, frozen=True):
    """Whose output to read, as conditions over the same parameters.

    "+" keeps SQLite from an index, so that it reads a log from the end and can stop early.
    """

    chunks: str
    is_open: str
    parameters: tuple[Any, ...]


def of_task(history: History, task_id: str, attempt_number: int) -> Source:
    parameters = (*id_forms(task_id), attempt_number)
    attempt = "task_id IN (?, ?) AND attempt_number = ?"
    if not history.value(f"SELECT 1 FROM attempts WHERE {attempt}", parameters):
        raise _missing(history, f"attempt {attempt_number} of a task {task_id}")
    return Source(attempt, f"SELECT 1 FROM attempts WHERE {attempt} AND {OPEN}", parameters)


def of_actor(history: History, actor_id: str) -> Source:
    """What it wrote in all its lives."""
    parameters = id_forms(actor_id)
    actor = "SELECT 1 FROM actors WHERE actor_id IN (?, ?)"
    if not history.value(actor, parameters):
        raise _missing(history, f"actor {actor_id}")
    # A worker may have run other tasks before it became this actor.
    chunks = """+worker_id IN (
        SELECT worker_id FROM actors WHERE actor_id IN (?1, ?2)
        UNION ALL SELECT worker_id FROM attempts WHERE task_id IN (?1, ?2)
    ) AND NOT EXISTS (
        SELECT 1 FROM attempts WHERE task_id = logs.task_id
        AND NOT ifnull(actor_id IN (?1, ?2), 0) AND task_id NOT IN (?1, ?2)
    )"""
    return Source(chunks, f"{actor} AND state != 'DEAD'", parameters)


def of_job(history: History, job_id: str) -> Source:
    parameters = id_forms(job_id)
    job = "SELECT 1 FROM jobs WHERE job_id IN (?, ?)"
    if not history.value(job, parameters):
        raise _missing(history, f"job {job_id}")
    chunks = "+worker_id IN (SELECT worker_id FROM workers WHERE job_id IN (?, ?))"
    return Source(chunks, f"{job} AND status = 'RUNNING'", parameters)


def of_session() -> Source:
    return Source("1", "SELECT 1 FROM session WHERE state = 'RUNNING'", ())


def of_worker(
    history: History,
    *,
    worker_id: str | None = None,
    pid: int | None = None,
    filename: str | None = None,
    node_id: str | None = None,
    node_ip: str | None = None,
) -> Source:
    where, parameters = _workers_on(node_id, node_ip)
    if worker_id is not None:
        where, parameters = f"{where} AND worker_id IN (?, ?)", (*parameters, *id_forms(worker_id))
    if pid is not None:
        where, parameters = f"{where} AND pid = ?", (*parameters, str(pid))
    if filename is not None:
        stem = filename.removesuffix(".out").removesuffix(".err")
        where, parameters = f"{where} AND {_FILE_STEM} = ?", (*parameters, stem)
    workers = f"FROM workers WHERE {where}"
    if not history.value(f"SELECT 1 {workers} LIMIT 1", parameters):
        raise _missing(history, f"log {filename}" if filename else f"worker {worker_id or pid}")
    return Source(
        f"+worker_id IN (SELECT worker_id {workers})",
        f"SELECT 1 {workers} AND is_alive",
        parameters,
    )


def file_names(
    history: History, node_id: str | None, node_ip: str | None, pattern: str | None
) -> dict[str, list[str]]:
    """A name for each stream of each worker, in the groups that Ray reports."""
    where, parameters = _workers_on(node_id, node_ip)
    stems = list(history.execute(f"SELECT {_FILE_STEM} FROM workers WHERE {where}", parameters))
    groups = {
        f"worker_{stream}": fnmatch.filter(
            [f"{stem}.{stream}" for (stem,) in stems], pattern or "*"
        )
        for stream in ("out", "err")
    }
    return {group: names for group, names in groups.items() if names}


def read(
    history: History,
    source: Source,
    stream: str | None,
    *,
    tail: int = -1,
    follow: bool = False,
    interval: float = 0.2,
) -> Iterator[bytes]:
    """Yield whole lines of "out", "err" or both (None): all of them, or the last `tail`."""
    if stream not in ("out", "err", None):
        raise ValueError(f'A log is "out" or "err", not {stream!r}.')
    if type(tail) is not int or tail < -1:
        raise ValueError(f"tail must be a number of lines, or -1 for all, not {tail!r}.")
    chunks = (
        f"FROM logs WHERE {source.chunks} AND stream = ifnull(?, stream) "
        "AND position > ? AND position <= ?"
    )
    read_to, closed_at = 0, None
    while True:
        is_last = not follow or history.state != "RUNNING"
        end = history.value("SELECT ifnull(max(position), 0) FROM logs")
        parameters = (*source.parameters, stream, read_to, end)
        if tail == -1:
            in_order = history.execute(f'SELECT data {chunks} ORDER BY at, "offset"', parameters)
            yield from (data for (data,) in in_order)
        elif tail:
            latest = f"SELECT * {chunks} ORDER BY position DESC LIMIT ?"
            backwards = history.execute(
                f'SELECT data FROM ({latest}) ORDER BY at DESC, "offset" DESC',
                (*parameters, min(tail + _MOST_LATE, end)),
            )
            yield from _last_lines(backwards, tail)
        if is_last or (closed_at and time.monotonic() > closed_at + _GRACE_S):
            return
        if not history.value(source.is_open, source.parameters):
            closed_at = closed_at or time.monotonic()
        read_to, tail = end, -1
        # SQLite cannot wake a reader in another process, so this looks again, as `tail -f` does.
        time.sleep(interval)
        history.close_if_killed()


def _last_lines(backwards: Iterator[tuple[bytes]], count: int) -> list[bytes]:
    kept: list[bytes] = []
    for (data,) in backwards:
        lines = data.removesuffix(b"\n").split(b"\n")[-count:]
        kept.append(b"\n".join(lines) + b"\n" * data.endswith(b"\n"))
        count -= len(lines)
        if count == 0:
            break
    return kept[::-1]


def _workers_on(node_id: str | None, node_ip: str | None) -> tuple[str, tuple[Any, ...]]:
    if node_id is not None:
        return "node_id IN (?, ?)", id_forms(node_id)
    if node_ip is not None:
        return "node_id IN (SELECT node_id FROM nodes WHERE node_ip = ?)", (node_ip,)
    return "1", ()


def _missing(history: History, what: str) -> MissingError:
    return MissingError(f"There is no {what} in the history of {history.name}.")
