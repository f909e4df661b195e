"""The embedded engine's refs, generators and holds on actors."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sunglint.core import session
from sunglint.core.ids import TaskID
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, for_coroutine
from sunglint.engines.embedded import wire
from sunglint.exceptions import ActorHandleNotFoundError, ObjectLostError

if TYPE_CHECKING:
    import concurrent.futures

    from sunglint.engines.embedded.client.engine import EmbeddedEngine
    from sunglint.engines.embedded.client.table import Cell


class Ref(ObjectRef[Any]):
    """Made only by `Table`."""

    __slots__ = ("__weakref__", "_cell", "_engine", "_task")
    _cell: Cell
    _engine: EmbeddedEngine
    _task: int

    def hex(self) -> str:
        return wire.hex_id(self._cell.id)

    def task_id(self) -> TaskID:
        return TaskID(wire.hex_id(self._task) if self._task else "")

    def future(self) -> concurrent.futures.Future[Any]:
        from sunglint.engines.embedded.client import futures

        return futures.concurrent_future(self)

    async def _awaited(self) -> Any:
        from sunglint.engines.embedded.client import futures

        if not self._is_ready():
            self._engine.watch([self])
            await futures.until(self._engine, self._cell.id, self._is_ready)
        return for_coroutine(lambda: self._engine.load(self))

    def _is_ready(self) -> bool:
        return self._cell.value is not None

    def __reduce__(self) -> tuple[Any, ...]:
        self._engine.codec.note_pickled(self)
        return _load_ref, (self._engine.welcome.session_name, self._cell.id, self._task)

    def __copy__(self) -> Ref:
        return self

    def __deepcopy__(self, memo: object) -> Ref:
        return self


def _engine_of(session_name: str, stale: Callable[[], Exception]) -> Any:
    engine = session.current
    if engine is None or engine.session.name != session_name:
        raise stale()
    return engine


def stale_ref() -> Exception:
    return ObjectLostError("This ref belongs to a session that this process is not connected to.")


def stale_actor() -> Exception:
    return ActorHandleNotFoundError(
        "This actor handle belongs to a session that this process is not connected to. "
        "After init(), create the actor again or look it up with get_actor()."
    )


def _load_ref(session_name: str, object_id: int, task_id: int) -> Ref:
    engine: EmbeddedEngine = _engine_of(session_name, stale_ref)
    return engine.table.borrow(object_id, task_id)


class Stream(ObjectRefGenerator[Any]):
    def __init__(self, completion: Ref, reader: Ref, reports_progress: bool) -> None:
        self._engine = completion._engine
        self._completion = completion
        self._task = completion._task
        self._reader = reader
        """While it lives, the node keeps the items for us."""
        self._items: deque[Ref] = deque()
        self._engine.table.streams[reader._cell.id] = self._items
        self._reports_progress = reports_progress
        self._consumed = 0
        self._error_taken = False

    def __next__(self) -> Ref:
        while (ref := self._take()) is None:
            if self.is_finished():
                raise StopIteration
            self._engine.block_until(self._is_ready, None)
        return ref

    async def __anext__(self) -> Ref:
        from sunglint.engines.embedded.client import futures

        while (ref := self._take()) is None:
            if self.is_finished():
                raise StopAsyncIteration
            await futures.until(self._engine, self._reader._cell.id, self._is_ready)
        return ref

    def completed(self) -> Ref:
        return self._completion

    def next_ready(self) -> bool:
        return bool(self._items) or self._error_remains()

    def is_finished(self) -> bool:
        return self._completion._is_ready() and not self.next_ready()

    def _is_ready(self) -> bool:
        return bool(self._items) or self._completion._cell.value is not None

    def _error_remains(self) -> bool:
        return isinstance(self._completion._cell.value, wire.Error) and not self._error_taken

    def _take(self) -> Ref | None:
        # Read first: items all arrive before the end, so an end seen here follows none unseen.
        ended = self._completion._is_ready()
        try:
            ref = self._items.popleft()
        except IndexError:
            if not (ended and self._error_remains()):
                return None
            self._error_taken = True
            return self._completion
        self._consumed += 1
        if self._reports_progress:
            self._engine.send(wire.Consumed(self._task, self._consumed))
        return ref


class ActorHold:
    """The engine's `ActorRef`. Without a `ref`, it does not keep the actor alive."""

    def __init__(
        self, engine: EmbeddedEngine, actor_id: int, ref: Ref | None, max_pending: int
    ) -> None:
        self.engine = engine
        self.id = actor_id
        self.ref = ref
        self.max_pending = max_pending
        self.unfinished: list[Ref] = []
        """The calls that count against `max_pending`."""

    def hex(self) -> str:
        return wire.hex_id(self.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_hold, (self.engine.welcome.session_name, self.id, self.ref, self.max_pending)

    def __deepcopy__(self, memo: object) -> ActorHold:
        return self


def _load_hold(session_name: str, actor_id: int, ref: Ref | None, max_pending: int) -> ActorHold:
    return ActorHold(_engine_of(session_name, stale_actor), actor_id, ref, max_pending)
