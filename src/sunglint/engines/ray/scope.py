"""What running code is part of: its call, its job, and what its own calls inherit from it."""

from __future__ import annotations

import threading
from contextvars import ContextVar
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sunglint.core.specs import ActorSpec, Environment, TaskSpec
from sunglint.engines.ray import internals, reports
from sunglint.engines.ray.reporter import Reporter
from sunglint.engines.ray.reports import Job


class Header(Struct, array_like=True):
    """The first argument of every call. It is encoded once for all calls of one kind."""

    job_id: str
    """The caller's job, whose history records the call."""
    definition_id: str
    spec: TaskSpec
    """With the placement and environment that it inherits filled in."""
    actor: ActorSpec | None = None


class Scope(NamedTuple):
    """All that a call takes from the code that makes it."""

    reporter: Reporter
    environment: Environment
    captured_group: str | None = None


class Call(Struct):
    header: Header
    scope: Scope
    task_id: str
    attempt: int
    started_at: float


class Resident(NamedTuple):
    """The actor that this process holds."""

    actor_id: str
    spec: ActorSpec
    constructor: TaskSpec
    restarts: int


running: ContextVar[Call | None] = ContextVar("sunglint_call", default=None)

latest: Call | None = None
"""For the threads that a task starts, which have no context of their own."""

resident: Resident | None = None

ambient: Scope | None = None
"""The scope outside any call: the driver's, or in a worker that of the latest call."""

_reporters: dict[str, Reporter] = {}
_finding_reporter = threading.Lock()


def current_call() -> Call | None:
    return running.get() or latest


def current() -> Scope:
    call = running.get()
    scope = ambient if call is None else call.scope
    assert scope is not None
    return scope


def worker_reporter(job_id: str) -> Reporter:
    """A detached actor serves several jobs, and reports to each of them."""
    with _finding_reporter:
        if job_id not in _reporters:
            published = internals.recall(reports.job_key(job_id))
            job = published and msgspec.msgpack.decode(published, type=Job)
            _reporters[job_id] = Reporter(job or Job(job_id, f"ray_{job_id}"))
        return _reporters[job_id]


def stop_reporters() -> None:
    """Deliver their last reports, and leave none of their threads inside Ray."""
    for reporter in list(_reporters.values()):
        reporter.flush()
        reporter.stop()
