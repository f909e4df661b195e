"""The models that one `@serve.multiplexed` loader has loaded, and who is using each.

A request holds the models that it asked for until it ends, so that none is destroyed under it.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from sunglint.metrics.definitions import serve as definitions
from sunglint.serve import context
from sunglint.serve._replica import scope
from sunglint.serve._replica.destructor import destroy
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.request_context import current_request
from sunglint.serve._telemetry.measure import measure
from sunglint.serve.exceptions import RayServeException

logger = logging.getLogger("sunglint.serve")

PATIENCE_S = 10.0
"""How long a load waits for the model that it replaces to fall out of use."""

_User = asyncio.Task[Any]


class _Entry:
    def __init__(self, model_id: str) -> None:
        self.model_id = model_id
        self.model: Any = None
        self.error: BaseException | None = None
        self.is_loaded = False
        self.settled = asyncio.Event()
        self.waiters = 0
        self.users: set[_User] = set()


class ModelCache:
    def __init__(
        self, load: Callable[[str], Awaitable[Any]], limit: float, changed: Callable[[], None]
    ) -> None:
        self.entries: OrderedDict[str, _Entry] = OrderedDict()
        """Loaded or about to be, the least recently used first."""
        self._load = load
        self._limit = limit
        self._changed = changed
        self._one_load = asyncio.Lock()
        self._loader: _User | None = None
        self._held: dict[_User, list[_Entry]] = {}
        self._waiting: Counter[_User | None] = Counter()
        self._use_changed = asyncio.Event()
        self._overstaying: set[_Entry] = set()

    async def get(self, model_id: str) -> Any:
        user, entry = scope.owner.get(), self.entries.get(model_id)
        if user is not None and user is self._loader and not (entry and entry.is_loaded):
            raise RayServeException(
                f"A multiplexed loader asked itself for {model_id!r}, which would wait for ever: "
                "models load one at a time. Load the shared part with another function."
            )
        if entry is None:
            entry = self.entries[model_id] = _Entry(model_id)
            spawn(self._settle(entry))
            self._changed()
        self.entries.move_to_end(model_id)
        if user is not None and not user.done():
            self._hold(user, entry)
        if not entry.is_loaded:
            await self._wait_for(user, entry)
        return entry.model

    async def unload_all(self) -> None:
        for entry in [*self.entries.values(), *self._overstaying]:
            if entry.is_loaded:
                await self._unload(entry)
        self.entries.clear()
        self._overstaying.clear()

    def _hold(self, user: _User, entry: _Entry) -> None:
        if user not in self._held:
            user.add_done_callback(self._leave)
        held = [each for each in self._held.get(user, ()) if each is not entry and not each.error]
        # A request that goes through many models must not keep them all.
        if len(held) >= self._limit:
            self._release(user, held.pop(0))
        self._held[user] = [*held, entry]
        entry.users.add(user)

    def _leave(self, user: _User) -> None:
        for entry in self._held.pop(user):
            self._release(user, entry)

    def _release(self, user: _User, entry: _Entry) -> None:
        entry.users.discard(user)
        self._use_changed.set()
        if not entry.users and entry in self._overstaying:
            self._overstaying.remove(entry)
            spawn(self._unload(entry))

    async def _wait_for(self, user: _User | None, entry: _Entry) -> None:
        entry.waiters += 1
        self._waiting[user] += 1
        self._use_changed.set()
        try:
            await entry.settled.wait()
        finally:
            entry.waiters -= 1
            self._waiting -= Counter([user])
        if entry.error:
            raise entry.error

    async def _settle(self, entry: _Entry) -> None:
        request = current_request.get()
        scope.begin_shared_work(request.route if request else "", entry.model_id)
        async with self._one_load:
            try:
                if entry.waiters:  # Or else all who wanted it have gone.
                    await self._make_room()
                    await self._run_loader(entry)
            except asyncio.CancelledError:
                entry.error = RayServeException(f"The load of {entry.model_id!r} was cancelled.")
            except BaseException as error:
                entry.error = error
            if not entry.is_loaded:
                self.entries.pop(entry.model_id, None)
            # Within the lock, so that the waiters have the model before another load can evict it.
            entry.settled.set()
        self._changed()

    async def _run_loader(self, entry: _Entry) -> None:
        began, self._loader = time.perf_counter(), asyncio.current_task()
        entry.model = await self._load(entry.model_id)
        entry.is_loaded = True
        elapsed_ms = (time.perf_counter() - began) * 1000
        measure(definitions.MODEL_LOAD_LATENCY, elapsed_ms, **context._replica_tags())

    async def _make_room(self) -> None:
        """Unload before loading, because the limit is usually what fits in memory."""
        loaded = [each for each in self.entries.values() if each.is_loaded]
        if len(loaded) < self._limit:
            return
        oldest = min(loaded, key=lambda each: bool(each.users or each.waiters))
        # It gains no user from here on, so even a popular model falls out of use.
        del self.entries[oldest.model_id]
        self._changed()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._until_unused(oldest), PATIENCE_S)
        if not oldest.users:
            await self._unload(oldest)
            return
        self._overstaying.add(oldest)
        logger.warning(
            "The model %r is still in use, so this replica holds more than "
            "max_num_models_per_replica=%d until its requests end.",
            oldest.model_id,
            self._limit,
        )

    async def _until_unused(self, entry: _Entry) -> None:
        """Or until its only users wait for a load themselves, and so would never let go."""
        while not entry.users <= self._waiting.keys():
            self._use_changed.clear()
            await self._use_changed.wait()

    async def _unload(self, entry: _Entry) -> None:
        began = time.perf_counter()
        try:
            await destroy(entry.model, on_thread=True)
        except (Exception, SystemExit):
            logger.exception("__del__ of the model %r raised.", entry.model_id)
        entry.model = None
        elapsed_ms = (time.perf_counter() - began) * 1000
        measure(definitions.MODEL_UNLOAD_LATENCY, elapsed_ms, **context._replica_tags())


class Models:
    """All of a process's caches."""

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        """Where the caches live, once a replica's constructor has let go of it."""
        self._caches: dict[Hashable, ModelCache] = {}
        self._watcher: Callable[[list[str]], None] | None = None

    async def get(
        self, loader_key: Hashable, load: Callable[[str], Any], limit: float, model_id: str
    ) -> Any:
        if self.loop not in (None, asyncio.get_running_loop()):
            # A sync method reaches its async loader through `asyncio.run`.
            work = self.get(loader_key, load, limit, model_id)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))
        if loader_key not in self._caches:
            self._caches[loader_key] = ModelCache(load, limit, self._changed)
        return await self._caches[loader_key].get(model_id)

    def watch(self, watcher: Callable[[list[str]], None]) -> None:
        self._watcher = watcher
        if self._caches:
            self._changed()

    async def unload_all(self) -> None:
        while self._caches:
            await self._caches.popitem()[1].unload_all()

    def _changed(self) -> None:
        entries = [each for cache in self._caches.values() for each in cache.entries.values()]
        loaded = sum(each.is_loaded for each in entries)
        measure(definitions.MODELS, loaded, **context._replica_tags())
        if self._watcher:
            self._watcher(sorted({each.model_id for each in entries}))


models = Models()
