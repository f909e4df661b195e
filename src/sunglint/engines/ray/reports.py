"""What a process tells the driver about calls. Times are Unix seconds.

A call has two witnesses. Its caller sees it submitted and settled, even if it never ran or its
worker died. Its worker sees each attempt start and end.
"""

from __future__ import annotations

import msgspec
from msgspec import Struct

from sunglint.core.specs import Placement
from sunglint.history.events import Event, TaskDefinition, WorkerState


class Job(Struct, frozen=True):
    """What a driver publishes for its workers."""

    job_id: str
    session_name: str
    shared_disk: bool = False
    can_grow: bool = True
    metrics_url: str | None = None
    has_dashboard: bool = True
    """Ray's own task events have a reader. A Ray that Sunglint started has none."""
    has_relay: bool = False
    """False where the driver is a plain Ray program, which keeps no history."""


def job_key(job_id: str) -> str:
    return f"job/{job_id}"


def interface_key(actor_id: str) -> str:
    return f"interface/{actor_id}"


class Definition(Struct, array_like=True):
    event: TaskDefinition
    placement: Placement


class Submitted(Struct, array_like=True, gc=False):
    task_id: str
    definition_id: str
    at: float
    parent_id: str | None = None
    actor_id: str | None = None
    """For a constructor, this equals `task_id`."""
    awaits: tuple[str, ...] = ()
    """The tasks whose results are among its arguments."""


class Ran(Struct, array_like=True, gc=False):
    task_id: str
    attempt: int
    definition_id: str
    worker_id: str
    actor_id: str | None
    started_at: float
    ended_at: float | None = None
    error_type: str | None = None
    error_message: str | None = None
    is_retried: bool = False


class Settled(Struct, array_like=True, gc=False):
    task_id: str
    at: float
    error_type: str | None = None
    error_message: str | None = None
    attempts: int = 1
    """There were at least this many."""


class ActorCreated(Struct, array_like=True):
    actor_id: str
    definition_id: str
    class_name: str
    name: str | None
    detached: bool


class Batch(Struct, array_like=True):
    sender: WorkerState
    ip: str
    definitions: list[Definition] = []
    submitted: list[Submitted] = []
    ran: list[Ran] = []
    settled: list[Settled] = []
    actors: list[ActorCreated] = []
    groups: list[str] = []
    events: list[Event] = []


encode = msgspec.msgpack.Encoder().encode
decode_batch = msgspec.msgpack.Decoder(Batch).decode
