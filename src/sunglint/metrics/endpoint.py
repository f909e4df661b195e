"""The process that answers Prometheus.

It is fed the same events as the history's writer, on a channel of its own, so neither can hold
up the other.
"""

from __future__ import annotations

import contextlib
import hmac
import http.server
import ipaddress
import os
import signal
import socket
import socketserver
import sys
import threading
import urllib.parse
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any

from prometheus_client.exposition import generate_latest
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from sunglint.history import wire
from sunglint.history.events import TaskAttempt
from sunglint.metrics.builtin import Builtin
from sunglint.metrics.definitions.core import GAUGES, METRICS_REFUSED, SESSION
from sunglint.metrics.launch import TOKEN_VARIABLE
from sunglint.metrics.reported import Reported
from sunglint.metrics.samples import family_of

_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"


class SessionMetrics(Collector):
    """Thread-safe."""

    def __init__(self, session_name: str) -> None:
        self._session_name = session_name
        self._builtin = Builtin()
        self._reported = Reported({gauge.family_name for gauge in GAUGES})
        self._lock = threading.Lock()

    def add(self, message: wire.Message) -> None:
        with self._lock:
            if isinstance(message, wire.Dropped):
                self._builtin.add_dropped(message)
            elif isinstance(message, wire.Batch):
                for event in message.events:
                    self._builtin.add(event)
                    if type(event) is not TaskAttempt:
                        self._reported.add(event)

    def collect(self) -> Iterator[Metric]:
        with self._lock:
            refused = family_of(METRICS_REFUSED, {(): self._reported.refused})
            families = [*self._builtin.families(), refused, *self._reported.families()]
        for family in families:
            metric = Metric(family.name, family.description, family.kind)
            for suffix, labels, value in family.samples:
                all_labels = {**dict(labels), SESSION: self._session_name}
                metric.add_sample(family.name + suffix, all_labels, value)
            yield metric


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, metrics: SessionMetrics, token: str) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.metrics, self.token = listener, metrics, token


class _Handler(http.server.BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        if self.server.token and not self._has_token():
            self._answer(HTTPStatus.UNAUTHORIZED, b"This endpoint takes a bearer token.\n")
        elif not self.server.token and not _is_local(self.headers.get("Host", "localhost")):
            # A web page can point its own host name at loopback.
            text = f"To scrape by another name than localhost, set {TOKEN_VARIABLE}.\n"
            self._answer(HTTPStatus.FORBIDDEN, text.encode())
        elif self.path.partition("?")[0] not in ("/", "/metrics"):
            self._answer(HTTPStatus.NOT_FOUND, b"The metrics are at /metrics.\n")
        else:
            self._answer(HTTPStatus.OK, generate_latest(self.server.metrics))

    def log_message(self, format: str, *args: Any) -> None:
        """Standard error is the user's terminal."""

    def _has_token(self) -> bool:
        scheme, _, token = self.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(
            token.strip().encode("latin-1"), os.fsencode(self.server.token)
        )

    def _answer(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", _TEXT_FORMAT)
        self.send_header("Content-Length", str(len(body)))
        if status is HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", "Bearer")
        self.end_headers()
        self.wfile.write(body)


def _is_local(host_header: str) -> bool:
    try:
        host = urllib.parse.urlsplit(f"//{host_header}").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def main() -> None:
    """The arguments are the channel's descriptor, the listener's, and the session's name."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    channel, listener = (socket.socket(fileno=int(each)) for each in sys.argv[1:3])
    metrics = SessionMetrics(sys.argv[3])
    server = _Server(listener, metrics, os.environ.get(TOKEN_VARIABLE, "").strip())
    # With no interval, the thread sleeps until a request comes. It ends with the process.
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    buffer = bytearray()
    with contextlib.suppress(ConnectionError):
        while data := channel.recv(2**18):
            buffer += data
            for body in wire.take_frames(buffer):
                for message in wire.decode(body):
                    metrics.add(message)
                    if isinstance(message, wire.Sync):
                        channel.sendall(wire.frame(wire.Reply([message.token])))
