"""The one actor that Sunglint adds to a job.

Workers cannot call a driver, so they leave their reports here and the driver takes them. It also
makes the refs that no task stands behind.
"""

from __future__ import annotations

import asyncio
import itertools
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from sunglint.engines.ray import errors, internals
from sunglint.exceptions import TaskPlacementGroupRemoved

_NAMESPACE = "sunglint"
_NODE_POLL_S = 0.2

Membership = frozenset[tuple[str, bool, bool]]


def membership() -> Membership:
    """A value that changes when a node joins, drains or is lost."""
    nodes = (record.info for record in internals.node_records())
    return frozenset((node.node_id, node.alive, node.drain_deadline is None) for node in nodes)


class SunglintRelay:
    """Owned by its event loop."""

    def __init__(self) -> None:
        self._batches: list[bytes] = []
        self._tokens: list[int] = []
        self._has_mail = asyncio.Event()
        self._syncs: dict[int, asyncio.Event] = {}
        self._counter = itertools.count()
        self._watches: dict[Membership, asyncio.Task[None]] = {}

    async def post(self, batch: bytes) -> None:
        self._batches.append(batch)
        self._has_mail.set()

    async def take(self) -> tuple[list[bytes], list[int]]:
        """Wait for mail. Return the batches, and a token for each worker that waits in `sync`."""
        await self._has_mail.wait()
        self._has_mail.clear()
        mail, self._batches, self._tokens = (self._batches, self._tokens), [], []
        return mail

    async def sync(self) -> None:
        token = next(self._counter)
        done = self._syncs[token] = asyncio.Event()
        self._tokens.append(token)
        self._has_mail.set()
        await done.wait()

    async def synced(self, token: int) -> None:
        if done := self._syncs.pop(token, None):
            done.set()

    async def group_ready(self, group_id: str, value: Any) -> Any:
        try:
            await internals.group_handle(group_id).ready()
        except ray.exceptions.RayError:
            removed = TaskPlacementGroupRemoved(f"The placement group {group_id} was removed.")
            raise errors.Failure.of(removed) from None
        return value

    async def never(self) -> None:
        await asyncio.Event().wait()

    async def nodes_changed(self, known: Membership) -> None:
        if known not in self._watches:
            self._watches[known] = asyncio.create_task(self._watch(known))
        await asyncio.shield(self._watches[known])

    async def _watch(self, known: Membership) -> None:
        try:
            # Ray has no public notice of these changes.
            while await asyncio.to_thread(membership) == known:
                await asyncio.sleep(_NODE_POLL_S)
        finally:
            del self._watches[known]


def start(job_id: str | None, runtime_env: dict[str, Any] | None = None) -> Any:
    """Start a relay beside this process, which owns it. With a `job_id`, `find` finds it."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    remote: Any = ray.remote(SunglintRelay)
    return remote.options(
        name=None if job_id is None else f"relay-{job_id}",
        namespace=_NAMESPACE,
        num_cpus=0,
        max_concurrency=100_000,
        max_restarts=-1,
        max_task_retries=-1,
        enable_task_events=False,
        scheduling_strategy=here,
        runtime_env=runtime_env,
    ).remote()


def find(job_id: str) -> Any:
    """The job's relay, or None if the job has ended."""
    try:
        return ray.get_actor(f"relay-{job_id}", _NAMESPACE)
    except ValueError:
        return None


def is_relay(namespace: str, name: str) -> bool:
    return namespace == _NAMESPACE and name.startswith("relay-")
