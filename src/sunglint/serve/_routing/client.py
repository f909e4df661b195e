"""This process's way into Serve: the controller's handle, and routers on a background loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Engine
from sunglint.serve._control.ending import stop_serve_before_session
from sunglint.serve._control.launch import find_controller, start_controller
from sunglint.serve._routing.link import Call
from sunglint.serve._routing.loop_thread import LoopThread, spawn
from sunglint.serve._routing.payloads import Locker
from sunglint.serve._routing.routers import Routers
from sunglint.serve._routing.table import LAST_TABLE, Destination, Table

own_application: str | None = None
"""In a replica, the name of its application."""

_HAND_OVER_S = 5.0
"""A replica whose loop is blocked greets no caller."""

_lock = threading.Lock()
_thread: LoopThread | None = None
_client: Client | None = None


class Client:
    """Any thread may call the public methods."""

    def __init__(
        self, engine: Engine, controller: ActorHandle[Any], loop: asyncio.AbstractEventLoop
    ) -> None:
        self.engine = engine
        self.controller = controller
        self.loop = loop
        self.closed = False
        self.locker = Locker(controller)
        self._routers = Routers(engine.identity().node_id, lends=True)
        self.loan = self._routers.loan
        self._inbox: deque[Callable[[], object]] = deque()
        """Work for the loop. Each piece stays until it is done, so that no call overtakes it."""
        self._doubtful: list[tuple[Destination, Call]] = []
        loop.call_soon_threadsafe(spawn, self._follow())

    def apply(self, table: Table) -> None:
        """Route by `table` every call that is submitted after this returns."""
        self._post(lambda: self._routers.apply(table))

    def submit(self, destination: Destination, call: Call) -> None:
        loan = None if self._inbox else self.loan(destination)
        if loan is None or not loan.send(call):
            self._post(lambda: self._submit(destination, call))

    def cancel(self, destination: Destination, call: Call) -> None:
        self._post(lambda: self._routers[destination].cancel(call))

    def hand_over(self) -> None:
        """Block until the calls made so far are accepted, so that a delete cannot overtake them."""
        handing = asyncio.run_coroutine_threadsafe(self._hand_over(), self.loop)
        if not concurrent.futures.wait([handing], _HAND_OVER_S).done:
            handing.cancel()

    def close(self) -> None:
        """Fail the calls that remain, and drop the connections."""
        self.closed = True
        self.apply(LAST_TABLE)

    def _post(self, work: Callable[[], object]) -> None:
        self._inbox.append(work)
        self.loop.call_soon_threadsafe(self._empty_inbox)

    def _empty_inbox(self) -> None:
        while self._inbox:
            try:
                self._inbox[0]()
            finally:
                self._inbox.popleft()

    def _submit(self, destination: Destination, call: Call) -> None:
        router = self._routers[destination]
        if self.closed or router.available:
            router.submit(call)
            return
        # This process may not have heard of the deployment yet, so ask before failing the call.
        if not self._doubtful:
            spawn(self._settle_doubts())
        self._doubtful.append((destination, call))

    async def _settle_doubts(self) -> None:
        while count := len(self._doubtful):
            await self._fetch(after=-1)
            settled, self._doubtful = self._doubtful[:count], self._doubtful[count:]
            for destination, call in settled:
                self._routers[destination].submit(call)

    async def _hand_over(self) -> None:
        if self._doubtful:
            await self._fetch(after=-1)
        await self._routers.until_connected()

    async def _follow(self) -> None:
        while not self.closed:
            await self._fetch(after=self._routers.table.revision)

    async def _fetch(self, after: int) -> None:
        try:
            # A call after the session's end would start a new session.
            if not self.closed and session.current is self.engine:
                self._routers.apply(await self.controller.table.remote(after))
                if self._routers.table.revision < LAST_TABLE.revision:
                    return
        except Exception:
            pass  # The controller or the whole session has gone.
        self.close()


def current() -> Client | None:
    """The client, if Serve is running in this session."""
    client = _client
    if client is not None and not client.closed and client.engine is session.current:
        return client
    return connect(start=False)


def connect(*, start: bool) -> Client | None:
    """Look the controller up anew, since another process may have shut Serve down."""
    global _client, _thread
    engine = session.engine()
    with _lock:
        if (controller := find_controller(engine)) is None:
            if not start:
                return None
            controller = start_controller(engine)
        stop_serve_before_session(engine)
        known = _client and not _client.closed and (_client.engine, _client.controller)
        if known != (engine, controller):
            _thread = _thread or LoopThread("serve-handles")
            _client = Client(engine, controller, _thread.loop)
            session.before_shutdown(_client.close)
        return _client


def _forget_after_fork() -> None:
    global _lock, _thread, _client
    _lock, _thread, _client = threading.Lock(), None, None


os.register_at_fork(after_in_child=_forget_after_fork)
