"""What producers tell the history.

Each event is a snapshot of one record, never a delta, so that events may arrive late, twice or
out of order. Times are Unix seconds. An integer id is below 2**63, and is shown as 16 hexadecimal
digits. An event that has been sent is never changed.
"""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Id = Annotated[int, Meta(le=2**63 - 1)] | str
TaskType = Literal["NORMAL_TASK", "ACTOR_CREATION_TASK", "ACTOR_TASK"]


class BaseEvent(Struct, array_like=True, gc=False, tag_field="event"):
    pass


class TaskDefinition(BaseEvent, tag=1):
    """What the tasks of one function with one set of options have in common."""

    definition_id: Id
    type: TaskType
    name: str
    func_or_class_name: str
    job_id: Id
    required_resources: dict[str, float] = {}
    label_selector: dict[str, str] = {}
    fallback_strategy: list[dict[str, str]] = []
    placement_group_id: Id | None = None
    runtime_env: dict[str, Any] = {}
    """With the names of `env_vars` as a list, never their values."""


class TaskAttempt(BaseEvent, tag=2):
    """One attempt at a task. A short one may be reported only once, when it has ended.

    Of two snapshots, one that has ended wins, and otherwise the one that holds the later time.
    """

    task_id: Id
    attempt_number: int
    definition_id: Id
    state: str
    parent_task_id: Id | None
    actor_id: Id | None
    worker_id: Id | None
    submitted_at: float
    """When it entered PENDING_ARGS_AVAIL."""
    ready_at: float | None
    """When it entered PENDING_NODE_ASSIGNMENT."""
    dispatched_at: float | None
    """When it entered SUBMITTED_TO_WORKER."""
    started_at: float | None
    ended_at: float | None
    error_type: str | None = None
    error_message: str | None = None


class PendingReason(BaseEvent, tag=3):
    """Why the tasks of a definition are in PENDING_NODE_ASSIGNMENT. The latest one holds."""

    definition_id: Id
    at: float
    reason: str


class ActorState(BaseEvent, tag=4):
    """The actor's id is also that of its creation task, whose attempts are its restarts."""

    actor_id: Id
    at: float
    state: str
    class_name: str
    job_id: Id
    definition_id: Id
    name: str | None
    namespace: str
    is_detached: bool
    num_restarts: int
    worker_id: Id | None
    death_cause: str | None


class JobState(BaseEvent, tag=5):
    job_id: Id
    at: float
    status: Literal["RUNNING", "SUCCEEDED", "FAILED"]
    started_at: float
    entrypoint: str
    driver_pid: int
    namespace: str
    message: str | None = None


class NodeState(BaseEvent, tag=6):
    node_id: Id
    at: float
    state: Literal["ALIVE", "DRAINING", "DEAD"]
    started_at: float
    node_ip: str
    is_head_node: bool
    resources_total: dict[str, float]
    labels: dict[str, str]
    message: str | None = None


class WorkerState(BaseEvent, tag=7):
    worker_id: Id
    at: float
    is_alive: bool
    started_at: float
    node_id: Id
    job_id: Id
    pid: int | None
    exit_detail: str | None = None


class GroupState(BaseEvent, tag=8):
    placement_group_id: Id
    at: float
    state: str
    name: str
    job_id: Id
    strategy: str
    is_detached: bool
    bundles: list[dict[str, float]]
    label_selectors: list[dict[str, str]]
    node_ids: list[Id | None]
    pending_reason: str | None = None


class LogChunk(BaseEvent, tag=9):
    """Whole lines that a worker wrote. `offset` counts that stream's bytes before them."""

    worker_id: Id
    stream: Literal["out", "err"]
    offset: int
    at: float
    data: bytes
    task_id: Id | None
    """The task that the worker was running, where it ran only one."""
    attempt_number: int


class LibraryEvent(BaseEvent, tag=10):
    """One step in the story of a training run, a dataset or a deployment.

    `subject` names whose story it is. Two events with the same subject and `sequence` are one.
    """

    kind: str
    """The library and what happened, such as "train.state"."""
    subject: str
    sequence: int
    at: float
    fields: dict[str, Any]
    """Values that JSON can hold."""


class NodeUsage(BaseEvent, tag=11):
    """What a node has free now. For the metrics endpoint only."""

    node_id: Id
    resources_available: dict[str, float]
    object_store_bytes: int = 0
    spilled_bytes: int = 0
    object_count: int = 0


class MetricSeries(Struct, array_like=True, gc=False):
    kind: Literal["counter", "gauge", "histogram"]
    name: str
    description: str
    tags: dict[str, str]
    value: float
    """A gauge's value, or what a counter or a histogram's sum has gained since the last report."""
    boundaries: list[float] = []
    bucket_counts: list[int] = []
    """The new values in each bucket: one bucket for each boundary, and one for the rest."""


class MetricReport(BaseEvent, tag=12):
    """The series that have changed in one process. For the metrics endpoint only."""

    worker_id: str
    job_id: str
    node_id: str
    sequence: int
    series: list[MetricSeries]


class FeedCounters(BaseEvent, tag=13):
    """How many events a feed has taken, and what became of them. For the metrics endpoint only."""

    received: int = 0
    stored: int = 0
    dropped: int = 0


ENDED_STATES = frozenset({"FINISHED", "FAILED"})


def hex_id(identifier: Id) -> str:
    """An id as users see it."""
    return identifier if isinstance(identifier, str) else f"{identifier:016x}"


Event = (
    TaskDefinition
    | TaskAttempt
    | PendingReason
    | ActorState
    | JobState
    | NodeState
    | WorkerState
    | GroupState
    | LogChunk
    | LibraryEvent
    | NodeUsage
    | MetricReport
    | FeedCounters
)
