"""The ingress's ASGI application: finds a request's route, and relays it to a replica and back."""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import functools
import json
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from sunglint.serve._routing import wire
from sunglint.serve._routing.http_messages import HttpCall, HttpPart
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.request_context import new_request_id
from sunglint.serve._routing.router import Call, Router, Routers, next_call_id
from sunglint.serve._routing.table import Destination, Table
from sunglint.serve.exceptions import DeploymentUnavailableError

logger = logging.getLogger("sunglint.serve")

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

_REQUEST_ID = b"x-request-id"
_OWN_HEADERS = (_REQUEST_ID, b"date")
_TEXT = b"text/plain; charset=utf-8"
_LINGER_S = 10.0
_WATCH_AFTER_S = 0.05
"""Watching for a client's departure takes a task, which most quick requests are spared."""


class ClientLeft(Exception):
    pass


class Exchange(Call):
    """One HTTP request, with the parts of its reply that the client has yet to take."""

    __slots__ = ("_arrival", "_parts", "watcher")

    def __init__(self, request: HttpCall) -> None:
        super().__init__(request, len(request.body))
        self._parts: deque[HttpPart | Exception] = deque()
        self._arrival: asyncio.Future[None] | None = None
        self.watcher: asyncio.Task[None] | None = None

    def on_reply(self, reply: HttpPart | Exception) -> None:
        self._parts.append(reply)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def on_error(self, error: Exception) -> None:
        self.on_reply(error)

    async def next_part(self) -> HttpPart | Exception:
        if not self._parts:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        return self._parts.popleft()

    def watch(self, receive: Receive) -> None:
        self.watcher = spawn(self._until_disconnect(receive))

    async def _until_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._parts.clear()
        self.on_reply(ClientLeft())


class Gateway:
    def __init__(self, node_id: str, max_body_bytes: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._routers = Routers(node_id)
        self._max_body_bytes = max_body_bytes
        self._routes: dict[str, Destination] = {}
        self._longest_prefix = 0
        self._unwatched: dict[Exchange, Receive] = {}
        self._watch_timer: asyncio.TimerHandle | None = None

    def apply(self, table: Table) -> None:
        if self._routers.apply(table):
            self._routes = {
                app.route_prefix: Destination(name)
                for name, app in table.apps.items()
                if app.route_prefix is not None
            }
            self._longest_prefix = max(map(len, self._routes), default=0)

    async def __call__(self, scope: dict[str, Any], receive: Receive, send: Send) -> None:
        headers, request_id, declared = list(scope["headers"]), b"", 0
        for name, value in headers:
            if name == _REQUEST_ID:
                request_id = value
            elif name == b"content-length":
                declared = int(value)
        if not request_id:
            request_id = new_request_id().encode()
            headers.append((_REQUEST_ID, request_id))
        path = scope["path"]
        if path == "/-/healthz":
            return await _answer(send, request_id, 200, "success")
        if path == "/-/routes":
            routes = json.dumps({prefix: each.app for prefix, each in self._routes.items()})
            return await _answer(send, request_id, 200, routes, b"application/json")
        prefix = self._match(path)
        if prefix is None:
            text = f"No application serves the path {path!r}. /-/routes lists the routes."
            return await _refuse(receive, send, request_id, 404, text)
        destination, limit = self._routes[prefix], self._max_body_bytes
        try:
            body, more = (None, True) if declared > limit else await _read(receive, limit)
        except ClientLeft:
            return None
        if body is None:
            text = (
                f"The request's body is over the limit of {limit} bytes, "
                "which is set by max_request_body_bytes in http_options."
            )
            return await _refuse(receive if more else None, send, request_id, 413, text)
        request = HttpCall(
            next_call_id(),
            request_id.decode("latin-1"),
            prefix,
            "",
            "",
            scope["method"],
            scope["http_version"],
            "" if prefix == "/" else prefix,
            path,
            scope["raw_path"],
            scope["query_string"],
            headers,
            scope["client"],
            scope["server"],
            body,
        )
        router = self._routers[destination]
        return await self._relay(router, Exchange(request), request_id, receive, send)

    def _match(self, path: str) -> str | None:
        """The longest prefix that is whole segments of `path`."""
        prefix = path[: self._longest_prefix + 1]
        while prefix:
            if prefix in self._routes:
                return prefix
            prefix = prefix.rpartition("/")[0]
        return "/" if "/" in self._routes else None

    def _watch_clients(self) -> None:
        unwatched, self._unwatched, self._watch_timer = self._unwatched, {}, None
        for exchange, receive in unwatched.items():
            exchange.watch(receive)

    async def _relay(
        self, router: Router, exchange: Exchange, request_id: bytes, receive: Receive, send: Send
    ) -> None:
        self._unwatched[exchange] = receive
        if self._watch_timer is None:
            self._watch_timer = self._loop.call_later(_WATCH_AFTER_S, self._watch_clients)
        router.submit(exchange)
        begun = False
        try:
            while not isinstance(part := await exchange.next_part(), Exception):
                if not begun:
                    begun = True
                    headers = [each for each in part.headers if each[0] not in _OWN_HEADERS]
                    headers += (_REQUEST_ID, request_id), _date(int(time.time()))
                    await send(
                        {"type": "http.response.start", "status": part.status, "headers": headers}
                    )
                if not part.more and not part.complete:
                    return  # The server then drops the connection, so the client knows.
                more = not part.complete
                await send({"type": "http.response.body", "body": part.body, "more_body": more})
                if part.complete:
                    return
                if exchange.link is not None:
                    exchange.link.send(wire.Taken(part.call_id, 1, len(part.body)))
        except BaseException:
            router.cancel(exchange)
            raise
        finally:
            self._unwatched.pop(exchange, None)
            if exchange.watcher is not None:
                exchange.watcher.cancel()
        if isinstance(part, ClientLeft):
            router.cancel(exchange)
        elif isinstance(part, DeploymentUnavailableError):
            text = f"The {router.destination} is unavailable. serve.status() says why."
            await _answer(send, request_id, 503, text)
        else:
            logger.error("Request %r: %s", exchange.request.request_id, part)
            if not begun:
                await _answer(send, request_id, 500, "Internal Server Error")


@functools.lru_cache(maxsize=1)
def _date(second: int) -> tuple[bytes, bytes]:
    # The server would keep this header current with a timer, even when idle.
    return b"date", email.utils.formatdate(second, usegmt=True).encode()


async def _read(receive: Receive, limit: int) -> tuple[bytes | None, bool]:
    """The whole body, or None if it is too big; and whether some of it is unread.

    A request goes to a replica only when it is whole, so that a slow client holds no slot.
    """
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        chunks.append(message["body"])
        size, more = size + len(chunks[-1]), message.get("more_body", False)
        if size > limit:
            return None, more
    return b"".join(chunks), False


async def _refuse(
    receive: Receive | None, send: Send, request_id: bytes, status: int, text: str
) -> None:
    """Answer at once, then discard the rest of the body.

    Many clients read nothing until they have sent it all, and would see only a broken pipe.
    """

    async def discard(receive: Receive) -> None:
        while (await receive()).get("more_body"):
            pass

    await _answer(send, request_id, status, text, more=True)
    if receive is not None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard(receive), _LINGER_S)
    await send({"type": "http.response.body", "body": b""})


async def _answer(
    send: Send, request_id: bytes, status: int, text: str, kind: bytes = _TEXT, more: bool = False
) -> None:
    body = text.encode()
    headers = [
        (b"content-type", kind),
        (b"content-length", b"%d" % len(body)),
        (b"x-content-type-options", b"nosniff"),
        (_REQUEST_ID, request_id),
        _date(int(time.time())),
    ]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body, "more_body": more})
