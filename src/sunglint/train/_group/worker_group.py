"""What backends and callbacks may do with an attempt's workers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from sunglint.core import session

if TYPE_CHECKING:
    from sunglint.core.actor_handle import ActorHandle
    from sunglint.core.refs import ObjectRef
    from sunglint.train._group.actor_group import ActorGroup
    from sunglint.train._worker.actor import TrainWorker


class ActorMetadata(NamedTuple):
    hostname: str
    node_id: str
    node_ip: str
    pid: int
    gpu_ids: list[str]


class Worker(NamedTuple):
    """One worker, as callbacks see it."""

    actor: ActorHandle[TrainWorker]
    metadata: ActorMetadata
    resources: dict[str, float]
    execute_async: Callable[..., ObjectRef[Any]]
    """Takes a function and its arguments, and runs it in the worker."""


class WorkerGroup:
    """The workers of one attempt, as a backend or a callback is given them."""

    def __init__(self, actors: ActorGroup) -> None:
        self._actors = actors

    def __len__(self) -> int:
        return len(self._actors)

    def execute(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run `fn` in every worker, and return the results in rank order."""
        return self._actors.execute(fn, *args, **kwargs)

    def execute_async(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> list[ObjectRef[Any]]:
        """Start `fn` in every worker, and return the refs in rank order."""
        return [self.execute_single_async(rank, fn, *args, **kwargs) for rank in range(len(self))]

    def execute_single(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run `fn` in the worker of this world rank, and return its result."""
        return self._actors.execute_single(rank, fn, *args, **kwargs)

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> ObjectRef[Any]:
        """Start `fn` in the worker of this world rank, even while its loop runs."""
        return self._actors.execute_single_async(rank, fn, *args, **kwargs)

    def get_workers(self) -> list[Worker]:
        """The workers, in rank order."""
        nodes = {node.node_id: node for node in session.engine().nodes()}
        placed = zip(self._actors.workers, self._actors.locations, strict=False)
        workers = []
        for rank, (actor, at) in enumerate(placed):
            node = nodes[at.node_id]
            metadata = ActorMetadata(node.hostname, at.node_id, node.address, at.pid, [*at.gpu_ids])
            execute = functools.partial(self.execute_single_async, rank)
            workers.append(Worker(actor, metadata, self.get_resources_per_worker(), execute))
        return workers

    def get_resources_per_worker(self) -> dict[str, float]:
        """What each worker reserves, such as {"CPU": 1}."""
        return dict(self._actors.shape.resources)


def on_one_machine(worker_group: WorkerGroup) -> bool:
    """Whether the workers can reach each other over loopback."""
    nodes = {location.node_id for location in worker_group._actors.locations}
    return len(nodes) == 1 or session.engine().capabilities.shared_disk
