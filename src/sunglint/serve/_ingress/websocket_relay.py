"""Moves a WebSocket's messages both ways. Each side is held back while the other is behind."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from starlette.types import Receive, Scope, Send

from sunglint.serve._ingress.exchange import Exchange
from sunglint.serve._routing import http_messages as messages
from sunglint.serve._routing import wire
from sunglint.serve._routing.http_errors import CLIENT_LEFT, Answer
from sunglint.serve._routing.loop_thread import spawn

_FAREWELL_S = 30.0
"""How long a handler may keep its slot after its client has gone."""
_INTERNAL_ERROR = 1011


class SocketExchange(Exchange):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope, None)
        self.timeout_s, self.outlives_client = None, False  # Whatever its headers say.
        self.request.subprotocols = tuple(scope["subprotocols"])
        self._open = False
        self._draining = False
        self._untaken = 0
        self._untaken_bytes = 0
        self._room = asyncio.Event()
        self._farewell: asyncio.TimerHandle | None = None

    def on_reply(self, reply: Any) -> None:
        if isinstance(reply, messages.HandlerTook):
            self._untaken -= reply.parts
            self._untaken_bytes -= reply.size
            self._room.set()
        else:
            super().on_reply(reply)

    def on_client_lost(self) -> None:
        self.client_left = True
        self._room.set()
        if self.begun:  # The handler learns of it from `receive`, and may tidy up.
            loop = asyncio.get_running_loop()
            self._farewell = loop.call_later(_FAREWELL_S, self.interrupt, self.status)
        else:
            self.interrupt(CLIENT_LEFT)

    def drain(self) -> None:
        self._draining = True
        self.tell(messages.Draining(self.request.call_id))

    async def relay(self, receive: Receive, send: Send) -> None:
        """Return when the handler has."""
        await receive()  # That is `websocket.connect`, which the replica makes for itself.
        forwarding = None
        try:
            while True:
                if not self.replies:
                    await self.arrival()
                reply = self.replies.popleft()
                if not isinstance(reply, messages.ToClient):
                    raise reply
                if not reply.more:
                    return
                await self._deliver(reply.event, send)
                self.tell(wire.Taken(reply.call_id, 1, messages.event_size(reply.event)))
                if self._open and forwarding is None:
                    forwarding = spawn(self._forward(receive))
                    if self._draining or (self.link is not None and not self.link.wanted):
                        self.drain()
        finally:
            if forwarding is not None:
                forwarding.cancel()
            if self._farewell is not None:
                self._farewell.cancel()

    async def refuse(self, denial: Answer, send: Send) -> None:
        if self._open:
            await self._deliver({"type": "websocket.close", "code": _INTERNAL_ERROR}, send)
        elif not self.begun:
            start = {"status": denial.status, "headers": denial.headers}
            await self._deliver({"type": "websocket.http.response.start", **start}, send)
            await self._deliver({"type": "websocket.http.response.body", "body": denial.body}, send)

    async def _deliver(self, event: dict[str, Any], send: Send) -> None:
        match event["type"]:
            case "websocket.accept":
                self._open, event["headers"] = True, self.head(1006, event["headers"])
            case "websocket.http.response.start":
                event["headers"] = self.head(event["status"], event["headers"])
            case "websocket.close" if self._open:
                self._open, self.status = False, event["code"]
        # What a handler sent before it heard of its client's close has nowhere to go.
        with contextlib.suppress(OSError, RuntimeError):
            await send(event)

    async def _forward(self, receive: Receive) -> None:
        call_id = self.request.call_id
        while (event := dict(await receive()))["type"] != "websocket.disconnect":
            size = messages.event_size(event)
            self.tell(messages.ToHandler(call_id, event), size)
            self._untaken += 1
            self._untaken_bytes += size
            while not self.client_left and (
                self._untaken >= wire.WINDOW_PARTS or self._untaken_bytes >= wire.WINDOW_BYTES
            ):
                self._room.clear()
                await self._room.wait()
        event["code"] = int(event["code"])
        if self._open:
            self._open, self.status = False, event["code"]
        self.tell(messages.ToHandler(call_id, event))
