"""A call that holds one of a replica's slots: what handle calls and HTTP calls have in common."""

from __future__ import annotations

import asyncio
from typing import Generic, TypeVar

from sunglint.serve._replica.user_code import UserCode
from sunglint.serve._routing import wire
from sunglint.serve._routing.request_context import RequestContext

R = TypeVar("R", bound=wire.Request)


class ServedCall(Generic[R]):
    """It holds the slot until `run` returns, which must send one last reply whatever happens."""

    __slots__ = ("_room", "_untaken", "_untaken_bytes", "caller", "code", "context", "request")

    def __init__(self, caller: wire.Connection, code: UserCode, request: R) -> None:
        self.caller = caller
        self.code = code
        self.request = request
        self.context = RequestContext(
            request.request_id, request.route, request.model_id, request.session_id
        )
        self._untaken = 0
        self._untaken_bytes = 0
        self._room: asyncio.Event | None = None

    @property
    def cancelled(self) -> bool:
        """Whether the caller has cancelled the call, or gone."""
        return self.context.cancelled

    async def run(self) -> None:
        raise NotImplementedError

    def interrupt(self, task: asyncio.Task[None]) -> None:
        """The call has been cancelled. `task` is the one for `run`, and may have ended."""
        task.cancel()

    def on_message(self, message: wire.FollowUp) -> None:
        """Take a later message of this call. One can come before `run` starts."""
        assert isinstance(message, wire.Taken)
        self._untaken -= message.parts
        self._untaken_bytes -= message.size
        if self._room is not None:
            self._room.set()

    async def send_part(self, part: wire.Reply, size: int) -> None:
        """Send a part of a stream at once, then wait while the reader is too far behind."""
        self._untaken += 1
        self._untaken_bytes += size
        # The producer may not yield to the loop before its next part.
        self.caller.send_now(part)
        while self._untaken >= wire.WINDOW_PARTS or self._untaken_bytes >= wire.WINDOW_BYTES:
            self._room = self._room or asyncio.Event()
            self._room.clear()
            await self._room.wait()
