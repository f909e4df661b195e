"""The ids that this process holds, their values, and telling the node when they go. Thread-safe.

There is one ref object for each id, so its life is the count, and refs compare and hash by
identity. When it dies, a weak reference's callback puts its cell in a queue. That is one C call:
unlike a `__del__`, it is safe wherever it happens, and cannot swallow a KeyboardInterrupt.
"""

from __future__ import annotations

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client.refs import Ref

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.engine import EmbeddedEngine

_RELEASE_DELAY_S = 0.02


class Cell(weakref.ref):  # type: ignore[type-arg]
    """What is known of one id."""

    __slots__ = ("id", "value")
    id: int
    value: wire.Value | None


class Table:
    def __init__(self, engine: EmbeddedEngine) -> None:
        self._engine = engine
        self.cells: dict[int, Cell] = {}
        self.arrivals = 0
        self.error_arrivals = 0
        self.unwatched: set[int] = set()
        """Ids whose values the node will not send unless it is asked."""
        self.streams: dict[int, deque[Ref]] = {}
        self.listeners: dict[int, list[Callable[[], None]]] = {}
        self._listening = threading.RLock()
        self.errors_seen: deque[int] = deque()
        self.inherited: deque[int] = deque()
        self.gained: deque[int] = deque()
        self._dropped: SimpleQueue[Cell | None] = SimpleQueue()
        self._drop = self._dropped.put
        self._collected: deque[Cell] = deque()
        self._janitor = threading.Thread(target=self._tidy, name="sunglint-refs", daemon=True)

    def start(self) -> None:
        self._janitor.start()

    def stop(self) -> None:
        self._dropped.put(None)
        if self._janitor.is_alive() and self._janitor is not threading.current_thread():
            self._janitor.join(2)

    def adopt(self, object_id: int, task_id: int) -> Ref:
        """A ref to an id that the node knows, or is about to learn, that we hold."""
        ref = Ref()
        cell = ref._cell = Cell(ref, self._drop)
        cell.id = object_id
        cell.value = None
        ref._engine = self._engine
        ref._task = task_id
        self.cells[object_id] = cell
        return ref

    def borrow(self, object_id: int, task_id: int) -> Ref:
        """A ref to an id that reached us inside something that still pins it."""
        with self._engine.connection.sending:
            old = self.cells.get(object_id)
            ref: Ref | None = None if old is None else old()
            if ref is None:
                self.gained.append(object_id)
                self.unwatched.add(object_id)
                ref = self.adopt(object_id, task_id)
            ref._task = ref._task or task_id  # A view's hold does not know the task.
            return ref

    def take_changes(self) -> wire.Counts:
        """Call this with the connection's sending lock held, and send the result first."""
        # An interrupt may lose releases, which only delays freeing. Holds stay until `sent`.
        dead = self._collected
        try:
            while self._dropped.qsize():
                if (cell := self._dropped.get_nowait()) is None:
                    self._dropped.put(None)
                    break
                dead.append(cell)
        except Empty:
            pass
        cells, released = self.cells, []
        while dead:
            try:
                cell = dead.popleft()
            except IndexError:  # A signal handler's remote call has taken the rest.
                break
            if cells.get(cell.id) is cell:  # Otherwise it has been borrowed again.
                del cells[cell.id]
                released.append(cell.id)
        if self.unwatched:
            self.unwatched.difference_update(released)
        if self.streams:
            for object_id in released:
                self.streams.pop(object_id, None)
        return wire.Counts([*self.gained], released, [*self.errors_seen], [*self.inherited])

    def sent(self, counts: wire.Counts) -> None:
        for ids, queue in (
            (counts.held, self.gained),
            (counts.errors_seen, self.errors_seen),
            (counts.inherited, self.inherited),
        ):
            for object_id in ids:
                if queue and queue[0] == object_id:
                    queue.popleft()

    def on_ready(self, message: wire.Ready) -> None:
        cell = self.cells.get(message.id)
        if cell is not None:
            value = cell.value = message.value
            self.arrivals += 1
            if type(value) is not bytes and type(value) is not wire.Packed:
                self.error_arrivals += 1
            if self.listeners:
                self.notify(message.id)
                if message.id + 1 in self.streams:
                    self.notify(message.id + 1)

    def listen(self, object_id: int, callback: Callable[[], None]) -> None:
        """Call back, at least once, on news of the id. The caller must then check it itself."""
        with self._listening:
            is_first = not self.listeners
            self.listeners.setdefault(object_id, []).append(callback)
        if is_first:
            self._engine.connection.nudge()

    def unlisten(self, object_id: int, callback: Callable[[], None]) -> None:
        with self._listening:
            callbacks = self.listeners.get(object_id, [])
            if callback in callbacks:
                callbacks.remove(callback)
                if not callbacks:
                    del self.listeners[object_id]

    def notify(self, object_id: int) -> None:
        with self._listening:
            for callback in [*self.listeners.get(object_id, ())]:
                callback()
            self.listeners.pop(object_id, None)

    def _tidy(self) -> None:
        """Report releases even if the program sends nothing more."""
        while (cell := self._dropped.get()) is not None:
            self._collected.append(cell)
            del cell
            time.sleep(_RELEASE_DELAY_S)
            self._engine.flush()
