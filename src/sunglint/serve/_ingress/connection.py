"""uvicorn's HTTP connection, with the limits that it lacks: on heads, and on slow clients.

A request that arrives in one piece starts no timer.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Sized
from typing import Any, cast

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from sunglint.serve._definition.settings import HTTPOptions
from sunglint.serve._routing.http_errors import Answer, answer
from sunglint.serve._routing.http_messages import Headers

CONNECTION = "sunglint.connection"
"""The key under which a scope holds its `Watched` connection."""
HEAD_TOO_LARGE = "sunglint.head_too_large"
LINGER_S = 10.0
"""How long input is discarded after a refusal. Many clients read nothing until they have sent
everything, and would see only a broken pipe."""
_PIPELINE_DEPTH = 8
_FRAMING = frozenset((b"content-length", b"transfer-encoding", b"connection"))


class Watched(asyncio.Protocol):
    """Tells the request in progress when its client goes, and drops one that stops reading."""

    transport: asyncio.Transport
    loop: asyncio.AbstractEventLoop

    def __init__(self, options: HTTPOptions, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options = options
        self.lost = False
        self.on_lost: Callable[[], None] | None = None
        self._unread = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._check_reader()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._reader_timer.cancel()
        super().connection_lost(exc)
        if self.on_lost is not None:
            self.on_lost()

    def resume_writing(self) -> None:
        self._unread = 0
        super().resume_writing()

    def _check_reader(self) -> None:
        before, self._unread = self._unread, self.transport.get_write_buffer_size()
        period_s = self.options.response_write_timeout_s
        self._reader_timer = self.loop.call_later(period_s, self._check_reader)
        if 0 < before <= self._unread:
            self.transport.abort()


class _BoundedPipeline(FlowControl):
    """uvicorn reads on after each reply, so pipelined requests could pile up without end."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and len(self._pipeline) < _PIPELINE_DEPTH:
            super().resume_reading()


class HttpConnection(Watched, HttpToolsProtocol):
    def __init__(self, options: HTTPOptions, **arguments: Any) -> None:
        super().__init__(options, **arguments)
        self.ws_protocol_class = cast(Any, self._websocket)
        self._head_bytes = 0
        """What has arrived since a head or a piece of a body last ended."""
        self._may_be_too_large = False
        self._head_timer: asyncio.TimerHandle | None = None
        self._other_upgrade = False
        self._refused = False
        self._idle_since: float | None = None
        self._pipelined: deque[RequestResponseCycle] = deque()
        """Requests before the latest, which is all that uvicorn keeps track of."""

    @property
    def has_whole_body(self) -> bool:
        return not self._current.more_body

    @property
    def gone(self) -> bool:
        """Whether the request in progress can be sent no reply."""
        return self.lost or self._current.disconnected

    def send_whole(self, status: int, headers: Headers, body: bytes) -> bool:
        """Send an ordinary reply, whose headers have been checked. Return False for any other.

        Through ASGI it would take two writes, and uvicorn would check each header again.
        """
        cycle = self._current
        if not cycle.keep_alive or cycle.disconnected or self.flow.write_paused:
            return False
        framing = [each for each in headers if each[0] in _FRAMING]
        if framing != [(b"content-length", b"%d" % len(body))] or cycle.scope["method"] == "HEAD":
            return False
        self.transport.writelines((_head(status, headers), body))
        cycle.response_started = cycle.response_complete = True
        self.on_response_complete()
        return True

    def break_off(self) -> None:
        """Close after what has been written, which tells the client that its reply is not whole."""
        self._current.disconnected = True  # Or else uvicorn logs that as a fault of ours.
        self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.flow = _BoundedPipeline(self.transport, self.pipeline)
        self._time_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_head_timer()
        self._unset_keepalive_if_required()
        for cycle in self._pipelined:
            cycle.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._idle_since = None
        self._head_bytes += len(data)
        self._may_be_too_large = self._head_bytes > self.options.max_request_header_bytes
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(answer(400, "The request is not valid HTTP/1.1."))
        else:
            if self._head_bytes > self.options.max_request_header_bytes:
                self._refuse(head_too_large(self.options))
            elif self._head_bytes and self._head_timer is None:
                self._time_head()
            if self.pipeline and len(self.cycle.body) < HIGH_WATER_LIMIT:
                self.flow.resume_reading()  # Only a socket that is read tells of a hang-up.

    def on_message_begin(self) -> None:
        self._head_bytes = self._head_bytes or 1
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if self._head_timer is not None:
            self._stop_head_timer()
        if self.parser.should_upgrade():
            self._other_upgrade = not self._should_upgrade()
            return
        scope = cast(dict[str, Any], self.scope)
        scope[CONNECTION] = self
        if self._may_be_too_large and self._is_too_large():
            scope[HEAD_TOO_LARGE] = True
        if self.cycle is not None and not self.cycle.response_complete:
            self._pipelined.append(self.cycle)
            self._forget_answered()
        super().on_headers_complete()
        self.headers = []  # Or else trailers would pass for headers.

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self._head_timer is not None:
            self._stop_head_timer()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if self._head_timer is not None:
            self._stop_head_timer()
        if not self._other_upgrade:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
            return
        # uvicorn would start a timer here, and cancel it at the next request.
        self.flow.resume_reading()
        self._idle_since = self.loop.time()
        if self.timeout_keep_alive_task is None:
            self._check_idleness()

    def _check_idleness(self) -> None:
        self.timeout_keep_alive_task = None
        if self._idle_since is None:
            return
        left_s = self._idle_since + self.timeout_keep_alive - self.loop.time()
        if left_s > 0:
            self.timeout_keep_alive_task = self.loop.call_later(left_s, self._check_idleness)
        else:
            self.transport.close()

    def _is_too_large(self) -> bool:
        size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
        return size > self.options.max_request_header_bytes

    def _upgrade(self, rest: bytes) -> None:
        method = self.parser.get_method()
        if self._is_too_large():
            self._refuse(head_too_large(self.options))
        elif method == b"CONNECT" or (self._busy and not self._other_upgrade):
            self._refuse(answer(400, "This connection cannot change its protocol."))
        elif self._other_upgrade:
            # Java's client, for one, offers HTTP/2 with each POST, and the parser skips the body.
            lines = [b"%s %s HTTP/1.1" % (method, self.url)]
            lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
            self._other_upgrade, self.parser = False, httptools.HttpRequestParser(self)
            self.data_received(b"\r\n".join([*lines, b"", rest]))
        else:
            self._reader_timer.cancel()
            self._unset_keepalive_if_required()
            self.scope["method"] = method.decode()
            self.handle_websocket_upgrade()

    def _websocket(self, **arguments: Any) -> asyncio.Protocol:
        # Most applications never need the time that this import takes.
        from sunglint.serve._ingress.websocket_connection import WebSocketConnection

        return WebSocketConnection(self.options, **arguments)

    @property
    def _current(self) -> RequestResponseCycle:
        if self._pipelined:
            self._forget_answered()
        return self._pipelined[0] if self._pipelined else self.cycle

    def _forget_answered(self) -> None:
        while self._pipelined and self._pipelined[0].response_complete:
            self._pipelined.popleft()

    @property
    def _busy(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _time_head(self) -> None:
        self._head_timer = self.loop.call_later(self.options.request_header_timeout_s, self._late)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _late(self) -> None:
        if self._busy:
            self._time_head()
        elif self._head_bytes:
            text = (
                f"The request's headers took over {self.options.request_header_timeout_s:g} s, "
                "which is set by request_header_timeout_s in http_options."
            )
            self._refuse(answer(408, text))
        else:
            self.transport.close()

    def _refuse(self, refusal: Answer) -> None:
        """End a connection whose input can be read no further."""
        self._refused = True
        self._stop_head_timer()
        if self._busy and (self.has_whole_body or self._current.response_started):
            self.cycle.keep_alive = False  # An earlier request is owed its reply.
            return
        headers = [*refusal.headers, (b"connection", b"close")]
        self.transport.writelines((_head(refusal.status, headers), refusal.body))
        if self._busy:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.flow.resume_reading()
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._head_timer = self.loop.call_later(LINGER_S, self.transport.close)


def _head(status: int, headers: Headers) -> bytes:
    return b"%s%s\r\n\r\n" % (STATUS_LINE[status], b"\r\n".join(map(b": ".join, headers)))


def head_too_large(options: HTTPOptions) -> Answer:
    return answer(
        431,
        f"The request's line and headers are over the limit of {options.max_request_header_bytes} "
        "bytes, which is set by max_request_header_bytes in http_options.",
    )
