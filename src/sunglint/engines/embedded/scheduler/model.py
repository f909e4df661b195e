"""The scheduler's records, their states, and the legal moves between them."""

from __future__ import annotations

from collections import deque
from typing import Any

from msgspec import Struct, field

from sunglint.core.specs import ActorSpec, Environment, GroupSpec, Placement
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler.capacity import Grant, Needs, Pool

# States have the names that the state API shows.
WAITING = "PENDING_ARGS_AVAIL"
QUEUED = "PENDING_NODE_ASSIGNMENT"
SENT = "SUBMITTED_TO_WORKER"
FINISHED = "FINISHED"
FAILED = "FAILED"

TASK_MOVES: dict[str, frozenset[str]] = {
    WAITING: frozenset({QUEUED, FAILED}),
    QUEUED: frozenset({SENT, FAILED}),
    SENT: frozenset({QUEUED, FINISHED, FAILED}),  # Back to QUEUED on a retry or a recall.
    FINISHED: frozenset(),
    FAILED: frozenset(),
}

CREATING = "PENDING_CREATION"
ALIVE = "ALIVE"
RESTARTING = "RESTARTING"
DEAD = "DEAD"

ACTOR_MOVES: dict[str, frozenset[str]] = {
    CREATING: frozenset({ALIVE, RESTARTING, DEAD}),
    ALIVE: frozenset({RESTARTING, DEAD}),
    RESTARTING: frozenset({ALIVE, RESTARTING, DEAD}),
    DEAD: frozenset(),
}

PENDING = "PENDING"
CREATED = "CREATED"
RESCHEDULING = "RESCHEDULING"
REMOVED = "REMOVED"

GROUP_MOVES: dict[str, frozenset[str]] = {
    PENDING: frozenset({CREATED, REMOVED}),
    CREATED: frozenset({RESCHEDULING, REMOVED}),
    RESCHEDULING: frozenset({CREATED, RESCHEDULING, REMOVED}),
    REMOVED: frozenset(),
}


def move(record: Task | Actor | Group, moves: dict[str, frozenset[str]], state: str) -> None:
    if state not in moves[record.state]:
        raise AssertionError(f"{type(record).__name__} {record.id:x}: {record.state} -> {state}")
    record.state = state


class Record(Struct, eq=False):
    def __repr__(self) -> str:
        return f"<{type(self).__name__} {getattr(self, 'id', 0):x}>"


class Node(Record):
    id: int
    pool: Pool
    labels: dict[str, str]
    started_at: float
    alive: bool = True
    drain_deadline: float | None = None

    @property
    def accepts_work(self) -> bool:
        return self.alive and self.drain_deadline is None


class Job(Record):
    id: int
    """Also the id of its driver."""
    context: wire.JobContext
    pid: int
    started_at: float
    ended: bool = False


class Client(Record):
    """A process that may hold objects and submit work."""

    id: int
    job: Job | None
    environment: Environment
    holds: set[int] = field(default_factory=set)
    segments: set[str] = field(default_factory=set)
    """Allocated, and not yet part of an object."""
    open_tasks: int = 0
    actors: dict[int, Actor] = field(default_factory=dict)
    """The actors that it created and that die with it."""
    lifelines: list[int] = field(default_factory=list)
    """Objects that resolve when it ends."""
    worker: Worker | None = None


class Launch(Struct, frozen=True, gc=False):
    """All that is fixed when a worker starts. Equal launches give interchangeable workers."""

    job_id: int
    node_id: int
    environment: Environment
    threads: int
    gpu_ids: tuple[str, ...]


class Worker(Record):
    id: int
    client: Client
    launch: Launch
    started_at: float
    pid: int | None = None
    started: bool = False
    actor: Actor | None = None
    tasks: dict[int, Task] = field(default_factory=dict)
    """What it has been sent and has not finished, oldest first."""
    shape: Shape | None = None
    grant: Grant | None = None
    tickets: int = 0
    progress_at: float = 0.0
    """When it last took up or finished a task."""
    blocked: bool = False
    stalled: bool = False
    definitions: set[int] = field(default_factory=set)
    calls: dict[bytes, int] = field(default_factory=dict)
    """How often it has run each function that has `max_calls`."""
    ending: wire.Failure | None = None
    """Why it was told to go. It keeps its grant until the process has really gone."""
    last_name: str = "worker"


class Entry(Record, gc=False):
    """An id that is counted: an object, a definition, an actor's handle or a stream's reader."""

    pins: int
    value: wire.Value | None = None
    waiters: list[Client | Task] | None = None
    guards: Any = None
    """The record that loses its purpose when the last pin goes."""


class Shape(Struct, frozen=True, cache_hash=True):
    """Tasks of one shape share a queue, and may follow one another on a worker."""

    needs: Needs
    placement: Placement
    environment: Environment
    job_id: int
    depth: int
    for_actor: bool


class Definition(Record):
    id: int
    message: wire.Define
    entry: Entry
    shape: Shape
    job: Job
    recorded: bool = False
    workers: set[int] = field(default_factory=set)
    seconds: float = 1.0
    """A running estimate of how long one task takes."""
    measured: bool = False


class Task(Record, gc=False):
    id: int
    definition: Definition
    caller: Client
    scope: Job | Actor
    """It is cancelled when this job, or detached actor, ends."""
    shape: Shape
    args: wire.Data | None
    dependencies: tuple[int, ...]
    parent_id: int
    submitted_at: float
    actor: Actor | None = None
    state: str = WAITING
    missing: int = 0
    attempt: int = 0
    free_attempts: int = 0
    """Attempts that were lost through no fault of the task's, and cost it no retry."""
    worker: Worker | None = None
    ready_at: float | None = None
    sent_at: float | None = None
    started_at: float | None = None
    ended_at: float | None = None
    cancelled: wire.Failure | None = None
    force: bool = False
    stream: Stream | None = None
    children: dict[int, Task] | None = None

    @property
    def name(self) -> str:
        return self.definition.message.spec.name

    @property
    def is_constructor(self) -> bool:
        return self.actor is not None and self.actor.id == self.id


class Stream(Struct, gc=False):
    task_id: int
    yielded: int = 0
    consumed: int = 0


class Queue(Record):
    shape: Shape
    since: float
    """When a task last left it."""
    rank: tuple[int, float]
    """The deepest, and then the one with the oldest task, is lowest and served first."""
    cpu: int
    tasks: deque[Task] = field(default_factory=deque)
    """Tasks that have been cancelled stay until they reach the front."""
    definitions: dict[int, Definition] = field(default_factory=dict)
    checked: int = -1
    """The `State.layout` for which it is known whether the shape can run."""
    possible: bool = True
    warned: bool = False
    recorded_reason: tuple[str, int] | None = None


class Actor(Record):
    id: int
    spec: ActorSpec
    namespace: str
    creator: Client
    constructor: Task
    """The latest attempt. Its arguments stay pinned for as long as the actor may restart."""
    state: str = CREATING
    restarts: int = 0
    free_restarts: int = 0
    worker: Worker | None = None
    ready: deque[Task] = field(default_factory=deque)
    """Calls that wait only for the actor to be alive."""
    held_back: dict[int, deque[Task]] = field(default_factory=dict)
    """By caller: a call that lacks an argument, and for an ordered actor the calls behind it."""
    death: wire.Failure | None = None


class Group(Record):
    id: int
    spec: GroupSpec
    namespace: str
    job: Job
    scope: Job | Actor | None
    since: float
    reserved: list[Grant | None]
    pools: list[Pool | None]
    state: str = PENDING
    checked: int = -1
    possible: bool = True
    waiters: list[tuple[Client, wire.AwaitGroup]] = field(default_factory=list)
    warned: bool = False
    recorded_reason: str | None = None
