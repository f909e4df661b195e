"""What passes between the scheduler and its shell, besides clients' messages."""

from __future__ import annotations

from msgspec import Struct

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler.model import Launch

# Events: the shell tells the scheduler. The sender is the client that the event is about.


class Joined(Struct):
    pid: int
    job: wire.JobContext | None


class Left(Struct):
    """A driver has said goodbye or disconnected."""

    error: str | None


class NodeAdded(Struct):
    node_id: int
    resources: dict[str, float]
    gpu_ids: tuple[str, ...]
    labels: dict[str, str]


class Spawned(Struct):
    pid: int


class Recalled(Struct):
    """The worker's last `count` tasks had not started, and now never will there."""

    count: int


class Exited(Struct):
    """The worker's process has gone, and all that it sent has been fed."""

    how: str
    """Completes "its worker ...", as in "was killed by SIGKILL"."""
    unstarted: int = 0
    out_of_memory: bool = False


Event = Left | Spawned | Recalled | Exited | wire.ToNode

# Commands: the scheduler tells the shell, which first sends the messages that are due.


class Spawn(Struct):
    worker_id: int
    launch: Launch
    context: wire.JobContext
    for_actor: bool


class Recall(Struct):
    """Empty the worker's ticket pipe, and answer with `Recalled`."""

    worker_id: int


class KillWorker(Struct):
    worker_id: int


class DeleteFile(Struct):
    path: str


class WriteHistory(Struct):
    """Hand `State.history` to the writer."""


class Serve(Struct):
    """A client's message that calls for I/O rather than a decision."""

    client_id: int
    message: wire.AddNode | wire.Record | wire.SyncHistory | wire.CountEvents | wire.Leave


Command = Spawn | Recall | KillWorker | DeleteFile | WriteHistory | Serve
