"""Runs a WebSocket's handler in a replica, where it holds a slot for as long as it runs."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from enum import Enum, auto

from starlette.types import Message
from starlette.websockets import WebSocketDisconnect

from sunglint.serve._replica import asgi_app, http
from sunglint.serve._replica.served_call import ServedCall
from sunglint.serve._replica.user_code import UserCode, user_error
from sunglint.serve._routing import http_messages as messages
from sunglint.serve._routing import wire
from sunglint.serve._routing.http_errors import CLIENT_LEFT, Answer, answer, answer_for

logger = logging.getLogger("sunglint.serve")

_NORMAL, _INTERNAL_ERROR, _RESTARTING = 1000, 1011, 1012
_NOT_ACCEPTED = answer(403, "The application did not accept the WebSocket.")
_REASON_BYTES = 123
_CLOSE_CODES = frozenset((*range(1000, 1004), *range(1007, 1015), *range(3000, 5000)))


class Phase(Enum):
    CONNECTING = auto()
    DENYING = auto()
    OPEN = auto()
    CLOSED = auto()


class ServedWebSocket(ServedCall[messages.HttpCall]):
    def __init__(self, caller: wire.Connection, code: UserCode, request: messages.HttpCall) -> None:
        super().__init__(caller, code, request)
        self._phase = Phase.CONNECTING
        self._status = CLIENT_LEFT
        """That of the denial, or the close code."""
        self._connected = False
        self._inbox: deque[Message] = deque()
        self._last: Message | None = None
        """The disconnect, which follows whatever is in the inbox."""
        self._draining = False
        self._changed = asyncio.Event()

    async def run(self) -> None:
        code, call = self.code, self.request
        started, failure = code.begin_call(), None
        try:
            await self._handle()
        except BaseException as error:
            left = isinstance(error, WebSocketDisconnect | ConnectionResetError)
            if not self.cancelled and not (left and self._phase is Phase.CLOSED):
                failure = error
                cause = user_error(f"{code.name}.__call__", error)
                logger.error("WebSocket %s to %r: %s", call.request_id, call.path, cause)
        if self._phase is Phase.CONNECTING and not self.cancelled:
            self._deny(_NOT_ACCEPTED if failure is None else answer_for(failure, call.request_id))
        elif self._phase is Phase.OPEN:
            self._close(_NORMAL if failure is None else _INTERNAL_ERROR, "")
        self.caller.send(messages.ToClient(call.call_id, False, {}))
        code.telemetry.ended(
            started, call.request_id, call.route, call.method, call.path, self._status, failure
        )

    def on_message(self, message: wire.FollowUp) -> None:
        if isinstance(message, messages.Draining):
            self._draining = True
        elif not isinstance(message, messages.ToHandler):
            super().on_message(message)
        elif message.event["type"] == "websocket.disconnect":
            self._end(message.event["code"], message.event.get("reason", ""))
        else:
            self._inbox.append(message.event)
        self._changed.set()

    async def _handle(self) -> None:
        scope = http.scope_of(self.request)
        del scope["method"]
        scope["type"], scope["subprotocols"] = "websocket", list(self.request.subprotocols)
        scope["extensions"] = {"websocket.http.response": {}}
        if app := asgi_app.of(self.code.instance):
            await app(scope, self._receive, self._send)

    async def _receive(self) -> Message:
        if not self._connected:
            self._connected = True
            return {"type": "websocket.connect"}
        while not self._inbox:
            if self._draining and self._phase is Phase.OPEN:
                self._close(_RESTARTING, "")
            if self._last is not None:
                return self._last
            self._changed.clear()
            await self._changed.wait()
        event = self._inbox.popleft()
        size = messages.event_size(event)
        self.caller.send(messages.HandlerTook(self.request.call_id, True, 1, size))
        return event

    async def _send(self, message: Message) -> None:
        event = {"type": message["type"]}
        match self._phase, message["type"].removeprefix("websocket."):
            case Phase.CLOSED, "close":
                return None
            case Phase.CLOSED, _:
                raise ConnectionResetError("The WebSocket has closed.")
            case Phase.OPEN, "send" if message.get("bytes") is not None:
                event["bytes"] = bytes(message["bytes"])
            case Phase.OPEN, "send":
                event["text"] = message["text"]
                str.encode(event["text"])  # Here, a wrong value fails only its own handler.
            case Phase.OPEN, "close":
                return self._close(message.get("code", _NORMAL), message.get("reason") or "")
            case Phase.CONNECTING, "accept":
                event["headers"] = http.checked_headers(message.get("headers") or ())
                event["subprotocol"] = chosen = message.get("subprotocol")
                if chosen and chosen not in self.request.subprotocols:
                    raise ValueError(f"The client did not offer the subprotocol {chosen!r}.")
                self._phase = Phase.OPEN
            case Phase.CONNECTING, "close":
                return self._deny(_NOT_ACCEPTED)
            case Phase.CONNECTING, "http.response.start":
                event["headers"] = http.checked_headers(message.get("headers") or ())
                event["status"] = self._status = http.checked_status(message["status"])
                self._phase = Phase.DENYING
            case Phase.DENYING, "http.response.body":
                event["body"] = bytes(message.get("body", b""))
                event["more_body"] = bool(message.get("more_body"))
                if not event["more_body"]:
                    self._end(self._status, "")
            case phase, kind:
                raise RuntimeError(f"A WebSocket that is {phase.name.lower()} cannot {kind!r}.")
        size = messages.event_size(event)
        wire.check_size(size, "The message")
        return await self.send_part(messages.ToClient(self.request.call_id, True, event), size)

    def _deny(self, denial: Answer) -> None:
        start = {"status": denial.status, "headers": denial.headers}
        self._tell({"type": "websocket.http.response.start", **start})
        self._tell({"type": "websocket.http.response.body", "body": denial.body})
        self._end(denial.status, "")

    def _close(self, code: int, reason: str) -> None:
        if code not in _CLOSE_CODES:
            raise ValueError(f"A WebSocket cannot close with the code {code!r}.")
        reason = reason.encode()[:_REASON_BYTES].decode(errors="ignore")
        self._tell({"type": "websocket.close", "code": int(code), "reason": reason})
        self._end(int(code), reason)

    def _tell(self, event: dict[str, object]) -> None:
        self.caller.send(messages.ToClient(self.request.call_id, True, event))
        self.caller.flush()

    def _end(self, status: int, reason: str) -> None:
        if self._phase is not Phase.CLOSED:
            code = status if self._phase is Phase.OPEN else 1006
            self._last = {"type": "websocket.disconnect", "code": code, "reason": reason}
            self._phase, self._status = Phase.CLOSED, status
            self._changed.set()
