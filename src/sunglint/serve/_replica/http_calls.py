"""Runs an HTTP request in a replica, and sends back its reply."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
from typing import Any

import anyio.to_thread
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message

from sunglint.serve._replica import asgi_app, http
from sunglint.serve._replica.served_call import ServedCall
from sunglint.serve._replica.user_code import UserCode, is_stream, user_error
from sunglint.serve._replica.websocket_calls import ServedWebSocket
from sunglint.serve._routing import wire
from sunglint.serve._routing.http_errors import CLIENT_LEFT, SERVER_ERROR, answer_for
from sunglint.serve._routing.http_messages import WEBSOCKET, ClientLeft, HttpCall, HttpPart

logger = logging.getLogger("sunglint.serve")

_THREAD_RECHECK_S = 0.1
_STARLETTES_500 = SERVER_ERROR.encode()


def admit(caller: wire.Connection, code: UserCode, request: Any) -> ServedCall[Any]:
    """The call for a request of `http_messages` that has been given a slot."""
    kind = ServedWebSocket if request.method == WEBSOCKET else ServedHttpCall
    return kind(caller, code, request)


@functools.cache
def _thread_limiter(loop: asyncio.AbstractEventLoop) -> anyio.CapacityLimiter:
    """Ask from a task. Where sniffio is installed, anyio finds no loop from a plain callback."""
    return anyio.to_thread.current_default_thread_limiter()


class ServedHttpCall(ServedCall[HttpCall]):
    __slots__ = ("_body", "_reply", "_threads")

    def __init__(self, caller: wire.Connection, code: UserCode, request: HttpCall) -> None:
        super().__init__(caller, code, request)
        self._body = http.Body(request.body)
        self._reply: ReplyStream | None = None
        self._threads: anyio.CapacityLimiter | None = None

    async def run(self) -> None:
        code, call = self.code, self.request
        self._threads = _thread_limiter(self.caller.loop)
        started, status, failure = code.begin_call(), 200, None
        try:
            scope = http.scope_of(call)
            if app := asgi_app.of(code.instance):
                await app(scope, self._body, self._stream().send)
            else:
                method = code.method("__call__")
                arguments = (Request(scope, self._body),) if method.takes_arguments else ()
                value = await code.call(method, arguments, {})
                if isinstance(value, Response):
                    await value(scope, self._body, self._stream().send)
                elif is_stream(value):
                    await self._send_items(value)
                else:
                    headers, body = http.render(value)
                    wire.check_size(len(body), "The reply")
                    self.caller.send(HttpPart(call.call_id, False, 200, headers, body), len(body))
            if self._reply is not None:
                status = self._reply.finish()
        except BaseException as error:
            status = self._fail(error)
            failure = None if self.cancelled else error
        code.telemetry.ended(
            started, call.request_id, call.route, call.method, call.path, status, failure
        )
        failure = None  # Its traceback holds this frame, and the body with it.

    def on_message(self, message: wire.FollowUp) -> None:
        if isinstance(message, ClientLeft):
            self._body.disconnect()
        else:
            super().on_message(message)

    def interrupt(self, task: asyncio.Task[None]) -> None:
        self._body.disconnect()
        if task.done() or (self._reply is not None and self._reply.complete):
            return  # What remains is background work, which does not depend on the client.
        if self._threads is not None and task in self._threads.statistics().borrowers:
            # Cancelling would abandon the thread, and free a slot that is still in use. anyio
            # announces no thread's end, but the task's next `send` ends most calls at once.
            self.caller.loop.call_later(_THREAD_RECHECK_S, self.interrupt, task)
        else:
            task.cancel()

    def _stream(self) -> ReplyStream:
        self._reply = ReplyStream(self, self._body)
        return self._reply

    async def _send_items(self, generator: Any) -> None:
        reply = self._stream()
        async with contextlib.aclosing(self.code.iterate(generator, http.render_item)) as items:
            async for kind, body in items:
                if not reply.status:
                    reply.start(200, [(b"content-type", kind)])
                await reply.write(body, complete=False)
        if not reply.status:
            reply.start(200, [])
        await reply.write(b"", complete=True)

    def _fail(self, error: BaseException) -> int:
        """Log the error, end the call as well as can still be done, and return its status."""
        call, reply = self.request, self._reply
        answer = answer_for(error, call.request_id)
        # Refusals come by the thousand under overload, and their status says it all.
        if not self.cancelled and answer.status == 500:
            failure = user_error(f"{self.code.name}.__call__", error)
            logger.error("Request %s to %r: %s", call.request_id, call.path, failure)
        if reply is not None and reply.begun:
            self.caller.send(HttpPart(call.call_id, False, 0, [], b"", reply.complete))
            if reply.complete:
                return reply.status
        else:
            self.caller.send(HttpPart(call.call_id, False, *answer))
        return CLIENT_LEFT if self.cancelled else answer.status


class ReplyStream:
    """The ASGI `send` of a request.

    The call ends only with `finish`, because a response may run background work after its body,
    and that work holds the slot.
    """

    def __init__(self, call: ServedCall[HttpCall], body: http.Body) -> None:
        self.status = 0
        self.begun = False
        self.complete = False
        self._call = call
        self._body = body
        self._headers: list[tuple[bytes, bytes]] = []
        self._owed: int | None = None
        """How much more of the body the head promises."""
        self._withheld: HttpPart | None = None

    async def send(self, message: Message) -> None:
        kind = message["type"]
        if kind == "http.response.start" and not self.status:
            self.start(message["status"], message.get("headers", ()))
            # A browser's EventSource is open once it has the head, and the first event may be late.
            if dict(self._headers).get(b"content-type", b"").startswith(b"text/event-stream"):
                await self.write(b"", complete=False)
        elif kind == "http.response.body" and self.status and not self.complete:
            await self.write(bytes(message.get("body", b"")), not message.get("more_body", False))
        else:
            raise RuntimeError(f"An HTTP response cannot go on with {kind!r} at this point.")

    def start(self, status: int, headers: Any) -> None:
        self._headers, self.status = http.checked_headers(headers), http.checked_status(status)
        length = dict(self._headers).get(b"content-length")
        self._owed = None if length is None else int(length)
        if self.status in (204, 304) and length is not None:  # The server would wait for that much.
            self._headers.remove((b"content-length", length))

    async def write(self, body: bytes, complete: bool) -> None:
        call = self._call
        if call.cancelled:
            raise ConnectionResetError("The client has gone.")
        if self.status in (204, 304) or call.request.method == "HEAD":
            body = b""
        elif self._owed is not None:
            self._owed -= len(body)
            if self._owed < 0 or (complete and self._owed):
                raise RuntimeError("The response's body does not match its Content-Length.")
        wire.check_size(len(body), "The reply")
        head = (0, []) if self.begun else (self.status, self._headers)
        part = HttpPart(call.request.call_id, True, *head, body, complete)
        if complete and part.status == 500 and body == _STARLETTES_500:
            # Starlette raises the cause next, which gets a better answer than this.
            self._withheld, self.complete = part, True
            return
        self.begun, self.complete = True, complete
        if complete:
            call.caller.send(part, len(body))
            call.caller.flush()  # Background work may block the loop.
            self._body.disconnect()
        else:
            await call.send_part(part, len(body))

    def finish(self) -> int:
        if not self.complete:
            raise RuntimeError("The application returned before it had finished its response.")
        if self._withheld is not None:
            self._call.caller.send(self._withheld)
        self._call.caller.send(HttpPart(self._call.request.call_id, False, 0, [], b""))
        return self.status
