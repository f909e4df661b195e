"""A replica's end of the request path: admits calls, runs them and sends their replies."""

from __future__ import annotations

import asyncio
import logging
import pickle
from collections.abc import MutableMapping
from typing import Any

from msgspec import msgpack
from starlette.responses import Response

from sunglint.core import pickling
from sunglint.serve._replica import http
from sunglint.serve._replica.user_code import UserCode, user_error
from sunglint.serve._routing import wire
from sunglint.serve._routing.request_context import current_request_id
from sunglint.serve._routing.slots import Slots
from sunglint.serve.exceptions import DeploymentUnavailableError, RequestCancelledError

logger = logging.getLogger("sunglint.serve")

_HANDSHAKE_S = 30.0
_OFFER_S = 1.0
"""How long a slot is held for a caller that does not answer, such as one in a debugger."""


class ReplicaServer:
    def __init__(self, code: UserCode, limit: int, secret: bytes) -> None:
        self.code = code
        self.secret = secret
        self.slots: Slots[Caller] = Slots(limit, Caller.offer_slot)
        self._callers: set[Caller] = set()
        self._deserted = asyncio.Event()

    def accept(self) -> Caller:
        return Caller(self)

    def join(self, caller: Caller) -> None:
        self._callers.add(caller)

    def forget(self, caller: Caller) -> None:
        self._callers.discard(caller)
        if not self._callers:
            self._deserted.set()

    async def deserted(self) -> None:
        """Wait until every caller has hung up, and its calls have ended."""
        while self._callers:
            self._deserted.clear()
            await self._deserted.wait()


class Caller(wire.Connection):
    """The connection from one router."""

    role, peer_role = b"replica", b"caller"
    decoder = msgpack.Decoder(list[wire.ToReplica])

    def __init__(self, server: ReplicaServer) -> None:
        super().__init__(server.secret)
        self._server = server
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._cancelled: set[int] = set()
        self._windows: dict[int, asyncio.Semaphore] = {}
        self._written = asyncio.Event()
        self._written.set()
        self._timer = self.loop.call_later(_HANDSHAKE_S, self.close)

    def on_authenticated(self) -> None:
        self._timer.cancel()
        self._server.join(self)

    def on_messages(self, messages: list[wire.ToReplica]) -> None:
        if self.closed:
            return
        slots, started = self._server.slots, []
        for message in messages:
            if isinstance(message, wire.Request):
                if slots.acquire(self):
                    started.append(message.call_id)
                    self._tasks[message.call_id] = self.loop.create_task(self._run(message))
                else:
                    self.send(wire.Refused(message.call_id))
            elif isinstance(message, wire.PartTaken):
                if window := self._windows.get(message.call_id):
                    window.release()
            elif isinstance(message, wire.Cancel):
                self._cancel(message.call_id)
            elif isinstance(message, wire.WantSlot):
                slots.want(self)
            else:
                slots.decline(self)
        if started:
            self.send(wire.Started(started))
            self.flush()

    def on_closed(self) -> None:
        self._timer.cancel()
        self._server.slots.leave(self)
        for call_id in self._tasks:
            self._cancel(call_id)
        if not self._tasks:
            self._server.forget(self)

    def pause_writing(self) -> None:
        self._written.clear()

    def resume_writing(self) -> None:
        self._written.set()

    def offer_slot(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_OFFER_S, self._server.slots.decline, self)
        self.send(wire.SlotOffered())

    def _cancel(self, call_id: int) -> None:
        if (task := self._tasks.get(call_id)) and call_id not in self._cancelled:
            self._cancelled.add(call_id)
            # Not at once: a task that is cancelled before its first step runs no `finally`.
            self.loop.call_soon(task.cancel)

    async def _run(self, call: wire.Request) -> None:
        current_request_id.set(call.request_id)
        try:
            if isinstance(call, wire.HttpCall):
                await self._serve_http(call)
            else:
                await self._serve_handle(call)
        finally:
            del self._tasks[call.call_id]
            self._cancelled.discard(call.call_id)
            self._server.slots.release()
            if not self._tasks:
                self.flush()
                if self.closed:
                    self._server.forget(self)

    async def _serve_handle(self, call: wire.HandleCall) -> None:
        code = self._server.code
        try:
            await self._written.wait()  # `Started` must outlive a crash in the user's code.
            args, kwargs = pickle.loads(call.arguments)
            for key, filling in call.filled:
                (kwargs if isinstance(key, str) else args)[key] = pickle.loads(filling)
            value = pickling.dumps(await code.call(code.method(call.method), args, kwargs))
            wire.check_size(len(value), "The result")
            self.send(wire.Result(call.call_id, False, value), len(value))
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                failure: Exception = RequestCancelledError(call.request_id)
            else:
                failure = user_error(f"{code.name}.{call.method}", error)
            self.send(wire.Result(call.call_id, True, pickling.dumps(failure)))

    async def _serve_http(self, call: wire.HttpCall) -> None:
        code, stream = self._server.code, None
        try:
            await self._written.wait()
            method, request = code.method("__call__"), http.as_request(call)
            value = await code.call(method, (request,) if method.takes_arguments else (), {})
            if isinstance(value, Response):
                stream = ReplyStream(self, call.call_id)
                self._windows[call.call_id] = stream.window
                await value(request.scope, request.receive, stream.send)
                stream.finish()
            else:
                headers, body = http.render(value)
                wire.check_size(len(body), "The reply")
                self.send(wire.HttpPart(call.call_id, 200, headers, body, False), len(body))
        except BaseException as error:
            if call.call_id not in self._cancelled:
                failure = user_error(f"{code.name}.__call__", error)
                logger.error("Request %r to %r: %s", call.request_id, call.path, failure)
            if stream is not None and stream.begun:
                stream.finish()
            else:
                unavailable = isinstance(error, DeploymentUnavailableError)
                text = "Service Unavailable" if unavailable else "Internal Server Error"
                status = 503 if unavailable else 500
                self.send(wire.HttpPart(call.call_id, status, *http.render(text), False))
        finally:
            self._windows.pop(call.call_id, None)


class ReplyStream:
    """The ASGI `send` of a Starlette response.

    The call ends only with `finish`, because a response may run background work after its body,
    and that work holds the slot.
    """

    def __init__(self, caller: Caller, call_id: int) -> None:
        self.window = asyncio.Semaphore(wire.STREAM_WINDOW)
        self.begun = False
        self._caller = caller
        self._call_id = call_id
        self._complete = False
        self._status = 0
        self._headers: wire.Headers = []

    async def send(self, message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self._status = int(message["status"])
            if not 200 <= self._status <= 599:
                raise ValueError(f"A response's status must be 200 to 599, not {self._status}.")
            self._headers = http.checked_headers(message.get("headers", ()))
            return
        body = bytes(message.get("body", b""))
        wire.check_size(len(body), "The reply")
        await self.window.acquire()
        self.begun, self._complete = True, not message.get("more_body", False)
        part = wire.HttpPart(self._call_id, self._status, self._headers, body, True, self._complete)
        self._caller.send(part, len(body))
        # The producer may not yield to the loop before its next part.
        if not self._complete:
            self._caller.flush()
        self._status, self._headers = 0, []

    def finish(self) -> None:
        self._caller.send(wire.HttpPart(self._call_id, 0, [], b"", False, self._complete))
