"""The ingress's ASGI application: finds a request's route, and sees the request to its end."""

from __future__ import annotations

import asyncio
import json
import logging
import urllib.parse
from typing import NamedTuple

from starlette.types import Receive, Scope, Send

from sunglint.serve._definition.settings import HTTPOptions
from sunglint.serve._ingress import http_relay
from sunglint.serve._ingress.connection import (
    CONNECTION,
    HEAD_TOO_LARGE,
    HttpConnection,
    head_too_large,
)
from sunglint.serve._ingress.exchange import Exchange
from sunglint.serve._ingress.http_relay import BrokenOff, Refusal
from sunglint.serve._ingress.uploads import Uploads
from sunglint.serve._ingress.websocket_relay import SocketExchange
from sunglint.serve._routing.http_errors import CLIENT_LEFT, Answer, answer, answer_for
from sunglint.serve._routing.routers import Routers
from sunglint.serve._routing.table import Destination, Table
from sunglint.serve._telemetry.ingress import IngressTelemetry

logger = logging.getLogger("sunglint.serve")

_OWN_PATHS = ("/-/healthz", "/-/routes")


class Route(NamedTuple):
    prefix: str
    destination: Destination
    deployment: str
    uploads: Uploads


class Gateway:
    def __init__(self, node_id: str, options: HTTPOptions, table: Table) -> None:
        self._loop = asyncio.get_running_loop()
        self._options = options
        self._root_path = options.root_path.rstrip("/")
        self._routers = Routers(node_id)
        self._routes: dict[str, Route] = {}
        self._longest_prefix = 0
        self._sockets: set[SocketExchange] = set()
        self._draining = False
        self.telemetry = IngressTelemetry(table.logging_config)
        self.apply(table)

    def apply(self, table: Table) -> None:
        before = self._routers.table
        if not self._routers.apply(table):
            return
        if table.logging_config != before.logging_config:
            self.telemetry.configure(table.logging_config)
        uploads = {route.destination.app: route.uploads for route in self._routes.values()}
        self._routes = {
            app.route_prefix: Route(
                app.route_prefix,
                Destination(name),
                app.ingress or "",
                uploads.get(name) or Uploads(2 * self._options.max_request_body_bytes),
            )
            for name, app in table.apps.items()
            if app.route_prefix is not None
        }
        self._longest_prefix = max(map(len, self._routes), default=0)
        for socket in self._sockets:
            if socket.link is not None and not socket.link.wanted:
                socket.drain()

    def drain(self) -> None:
        """Tell load balancers to look elsewhere, and WebSockets to close."""
        self._draining = True
        for socket in self._sockets:
            socket.drain()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, connection, path = self.telemetry.began(), scope.pop(CONNECTION), scope["path"]
        route = None if path in _OWN_PATHS else self._match(path)
        if scope["type"] == "http":
            exchange = Exchange(scope, self._options.request_timeout_s)
        else:
            exchange = SocketExchange(scope)
        connection.on_lost = exchange.on_client_lost
        try:
            if HEAD_TOO_LARGE in scope:
                reply: Answer | None = head_too_large(self._options)
            elif route is None:
                reply = self._own_answer(path)
            elif connection.lost:
                reply = answer(CLIENT_LEFT, "")
            else:
                reply = await self._serve(exchange, route, connection, receive, send)
            connection.on_lost = exchange.task = None
            if reply is None:
                return
            if isinstance(exchange, SocketExchange):
                await exchange.refuse(reply, send)
            elif exchange.begun or connection.gone:
                connection.break_off()
            else:
                unread = None if connection.has_whole_body else receive
                await http_relay.send_answer(exchange, reply, send, unread)
        finally:
            request = exchange.request
            self.telemetry.ended(
                started,
                request.request_id,
                request.method,
                path,
                request.route,
                route.destination.app if route else "",
                route.deployment if route else "",
                exchange.status,
            )

    def _match(self, path: str) -> Route | None:
        """The route with the longest prefix that is whole segments of `path`."""
        prefix = path[: self._longest_prefix + 1]
        while prefix:
            if prefix in self._routes:
                return self._routes[prefix]
            prefix = prefix.rpartition("/")[0]
        return self._routes.get("/")

    def _own_answer(self, path: str) -> Answer:
        if path not in _OWN_PATHS:
            return answer(404, "No application serves this path. /-/routes lists the routes.")
        if self._draining:
            return answer(503, "This node is draining.")
        if path == "/-/healthz":
            return answer(200, "success")
        apps = {prefix: route.destination.app for prefix, route in self._routes.items()}
        return answer(200, json.dumps(apps), b"application/json")

    async def _serve(
        self,
        exchange: Exchange,
        route: Route,
        connection: HttpConnection,
        receive: Receive,
        send: Send,
    ) -> Answer | None:
        """Relay the request and its reply. If that fails, return what to answer in its place."""
        request, timer, router, ended = exchange.request, None, None, False
        request.route = route.prefix
        request.root_path = self._root_path + ("" if route.prefix == "/" else route.prefix)
        if self._root_path:
            request.path = self._root_path + request.path
            request.raw_path = urllib.parse.quote(self._root_path).encode() + request.raw_path
        if exchange.timeout_s is not None:
            text = f"Request {request.request_id} timed out after {exchange.timeout_s:g} s."
            timer = self._loop.call_later(exchange.timeout_s, exchange.interrupt, 408, text)
        try:
            if exchange.body_bytes != 0 and not isinstance(exchange, SocketExchange):
                request.body = await self._read(exchange, route, connection, receive)
                exchange.size = len(request.body)
            router = self._routers[route.destination]
            router.submit(exchange)
            if exchange.link is not None and len(exchange.link.calls) == 1:
                exchange.link.flush()  # The replica is idle, and need not wait for a fuller frame.
            if isinstance(exchange, SocketExchange):
                await self._relay_socket(exchange, receive, send)
                ended = True
            else:
                ended = await http_relay.relay(exchange, connection, send)
            return None
        except (Exception, asyncio.CancelledError) as error:
            return self._answer_for(exchange, error)
        finally:
            if timer is not None:
                timer.cancel()
            if router is not None and not ended:
                router.cancel(exchange)
            if exchange.uploads is not None:
                exchange.uploads.release(exchange)
                exchange.uploads = None

    async def _read(
        self, exchange: Exchange, route: Route, connection: HttpConnection, receive: Receive
    ) -> bytes:
        http_relay.check_length(exchange.body_bytes or 0, self._options)
        if connection.has_whole_body:
            body: bytes = (await receive())["body"]
            http_relay.check_length(len(body), self._options)
            return body
        if refusal := self._routers[route.destination].refusal():
            raise refusal
        body = await http_relay.read_body(exchange, receive, route.uploads, self._options)
        # uvicorn pauses after a large piece, and only a socket that is read tells of a hang-up.
        connection.flow.resume_reading()
        return body

    async def _relay_socket(self, socket: SocketExchange, receive: Receive, send: Send) -> None:
        self._sockets.add(socket)
        try:
            if self._draining:
                socket.drain()
            await socket.relay(receive, send)
        finally:
            self._sockets.remove(socket)

    def _answer_for(self, exchange: Exchange, error: BaseException) -> Answer:
        error.__traceback__ = None  # It holds what was read of the body, in a cycle.
        if isinstance(error, Refusal):
            return error.answer
        if isinstance(error, BrokenOff):
            return answer(exchange.status, "")
        if isinstance(error, asyncio.CancelledError):
            reply = exchange.interrupted or answer(503, "The ingress has stopped.")
        else:
            reply = answer_for(error, exchange.request.request_id)
            if reply.status == 500:
                logger.error("Request %s: %s", exchange.request.request_id, error)
        exchange.status = reply.status
        return reply
