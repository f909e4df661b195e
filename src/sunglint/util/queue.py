"""A first-in, first-out queue that drivers, tasks and actors can share."""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from sunglint.core import objects
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.decorator import remote
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import RayError

__all__ = ["Empty", "Full", "Queue"]

# Each blocked caller holds a slot. If they held them all, nobody could get in to unblock them.
_CALLS_AT_ONCE = 1_000_000


class Empty(queue.Empty):
    """The queue had too few items."""


class Full(queue.Full):
    """The queue had too little room."""


class Queue:
    """Like `queue.Queue`, but held by an actor, so that it can be passed to remote calls.

    A `maxsize` of 0 means no limit. `actor_options` are options for that actor.
    """

    def __init__(self, maxsize: int = 0, actor_options: Mapping[str, Any] | None = None) -> None:
        if not isinstance(maxsize, int):
            raise TypeError(f"maxsize must be an int, not {maxsize!r}.")
        options = {"max_concurrency": _CALLS_AT_ONCE, **(actor_options or {})}
        self.maxsize = maxsize
        self.actor: ActorHandle[Any] | None = remote(_QueueActor).options(**options).remote(maxsize)

    def __len__(self) -> int:
        return self.size()

    def size(self) -> int:
        """How many items there are. It asks the actor, so others may have changed it since."""
        return int(objects.get(self._live_actor().size.remote()))

    def qsize(self) -> int:
        """The same as `size()`."""
        return self.size()

    def empty(self) -> bool:
        """Whether it had no items when it was asked."""
        return self.size() == 0

    def full(self) -> bool:
        """Whether it had `maxsize` items when it was asked. One with no limit is never full."""
        return 0 < self.maxsize <= self.size()

    def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Add an item. Raises Full if there is no room in time."""
        call = self._live_actor().put.remote(item, _patience(block, timeout))
        with _withdrawn_if_interrupted(call):
            stored = objects.get(call)
        self._check_stored(stored)

    async def put_async(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
        """Like `put`, but the event loop goes on while it waits."""
        call = self._live_actor().put.remote(item, _patience(block, timeout))
        with _withdrawn_if_interrupted(call):
            stored = await call
        self._check_stored(stored)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Take the oldest item. Raises Empty if there is none in time."""
        call = self._live_actor().get.remote(_patience(block, timeout))
        with _withdrawn_if_interrupted(call):
            return _only_item(objects.get(call))

    async def get_async(self, block: bool = True, timeout: float | None = None) -> Any:
        """Like `get`, but the event loop goes on while it waits."""
        call = self._live_actor().get.remote(_patience(block, timeout))
        with _withdrawn_if_interrupted(call):
            return _only_item(await call)

    def put_nowait(self, item: Any) -> None:
        """Add an item, or raise Full at once."""
        self.put(item, block=False)

    def get_nowait(self) -> Any:
        """Take the oldest item, or raise Empty at once."""
        return self.get(block=False)

    def put_nowait_batch(self, items: Iterable[Any]) -> None:
        """Add all of the items, or raise Full and add none."""
        batch = list(items)
        if not objects.get(self._live_actor().put_all.remote(batch)):
            raise Full(f"This queue of maxsize {self.maxsize} has no room for {len(batch)} items.")

    def get_nowait_batch(self, num_items: int) -> list[Any]:
        """Take that many items, or raise Empty and take none."""
        if not isinstance(num_items, int):
            raise TypeError(f"num_items must be an int, not {num_items!r}.")
        if num_items < 0:
            raise ValueError(f"num_items must be 0 or more, not {num_items}.")
        batch: list[Any] = objects.get(self._live_actor().get_all.remote(num_items))
        if len(batch) < num_items:
            raise Empty(f"This queue has fewer than {num_items} items.")
        return batch

    def shutdown(self, force: bool = False, grace_period_s: float = 5) -> None:
        """End the queue's actor: at once if `force`, else within the grace period."""
        actor, self.actor = self.actor, None
        if actor is None:
            return
        if force or not objects.wait([actor.__ray_terminate__.remote()], timeout=grace_period_s)[0]:
            kill(actor)

    def _live_actor(self) -> ActorHandle[Any]:
        if self.actor is None:
            raise RuntimeError("This queue has been shut down.")
        return self.actor

    def _check_stored(self, stored: bool) -> None:
        if not stored:
            raise Full(f"This queue already holds its maxsize of {self.maxsize} items.")


def _patience(block: bool, timeout: float | None) -> float | None:
    if not block:
        return 0
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more, not {timeout}.")
    return timeout


def _only_item(items: list[Any]) -> Any:
    if not items:
        raise Empty("This queue has no item.")
    return items[0]


@contextlib.contextmanager
def _withdrawn_if_interrupted(call: ObjectRef[Any]) -> Iterator[None]:
    """After Ctrl-C or an asyncio cancellation, a `get` left waiting would swallow the next item."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception):
            with contextlib.suppress(RayError):
                objects.cancel(call)
        raise


class _QueueActor:
    """Full and empty are answers here, not errors, so that history shows no failed tasks.

    It imports asyncio late, to spare every program that imports `sunglint.util`.
    """

    def __init__(self, maxsize: int) -> None:
        import asyncio

        self._items: asyncio.Queue[Any] = asyncio.Queue(maxsize)

    async def size(self) -> int:
        return self._items.qsize()

    async def put(self, item: Any, timeout: float | None) -> bool:
        import asyncio

        if not self._items.full():
            self._items.put_nowait(item)
            return True
        try:
            await asyncio.wait_for(self._items.put(item), timeout)
        except asyncio.TimeoutError:
            return False
        return True

    async def get(self, timeout: float | None) -> list[Any]:
        import asyncio

        if not self._items.empty():
            return [self._items.get_nowait()]
        try:
            return [await asyncio.wait_for(self._items.get(), timeout)]
        except asyncio.TimeoutError:
            return []

    async def put_all(self, items: list[Any]) -> bool:
        if 0 < self._items.maxsize < self._items.qsize() + len(items):
            return False
        for item in items:
            self._items.put_nowait(item)
        return True

    async def get_all(self, count: int) -> list[Any]:
        if count > self._items.qsize():
            return []
        return [self._items.get_nowait() for _ in range(count)]
