"""A connection with requests and replies: what drivers, workers and administrators share."""

from __future__ import annotations

import contextlib
import itertools
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import msgspec

from sunglint._version import __version__
from sunglint.core.engine import NodeInfo, ObjectInfo, PendingWork
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.client import errors
from sunglint.engines.embedded.client.connection import Connection
from sunglint.engines.embedded.launcher import Link
from sunglint.exceptions import RaySystemError

T = TypeVar("T")

_ANSWER_S = 60.0
_GREETING_S = 10.0
_EXIT_S = 10.0


class Endpoint:
    """Thread-safe."""

    welcome: wire.Welcome

    def __init__(self, channel: socket.socket) -> None:
        self._replies: dict[int, wire.Reply | None] = {}
        self._request_numbers = itertools.count(1)
        self._closing = "The session has ended: its node process died."
        self._node_process: subprocess.Popen[bytes] | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            wire.Welcome: lambda welcome: self._on_reply(wire.Reply(0, welcome)),
            wire.Reply: self._on_reply,
            wire.Notice: lambda notice: None,
            wire.Closing: lambda closing: setattr(self, "_closing", closing.reason),
        }
        self.connection = Connection(channel, self._handlers, self._on_end)

    def ask(self, request: wire.Request, answer_type: type[T], timeout: float | None = None) -> T:
        """Send a request, and return its answer. Its `number` is filled in here."""
        request.number = next(self._request_numbers)
        wire.check(request)
        reply = self._exchange(request.number, request, timeout or _ANSWER_S)
        return msgspec.convert(reply.answer, answer_type)

    def nodes(self) -> list[NodeInfo]:
        return self.ask(wire.ListNodes(0), list[NodeInfo])

    def pending(self) -> list[PendingWork]:
        return self.ask(wire.ListPending(0), list[PendingWork])

    def objects(self) -> list[ObjectInfo]:
        return self.ask(wire.ListObjects(0), list[ObjectInfo])

    def sync_history(self, timeout: float) -> bool:
        try:
            self.ask(wire.SyncHistory(0), type(None), max(timeout, 1e-3))
        except TimeoutError:
            return False
        return True

    def raise_ended(self) -> NoReturn:
        if self.connection.forked:
            raise RaySystemError(
                "A forked process cannot use its parent's refs or actors. Get the values before "
                "the fork."
            )
        raise RaySystemError(self._closing)

    def _join(self, link: Link, job: wire.JobContext | None) -> None:
        process = self._node_process = link.process
        join = wire.Join(wire.version_line(__version__, sys.version_info[:2]), os.getpid(), job)
        # The command line has the stored history to fall back on, so it does not wait long.
        patience = _ANSWER_S if job or process else min(_ANSWER_S, _GREETING_S)
        try:
            self.welcome = self._exchange(0, join, patience).answer
        except BaseException as error:
            self.connection.close()
            self._reap_node()
            if process and process.stderr and isinstance(error, RaySystemError):
                os.set_blocking(process.stderr.fileno(), False)
                said = (process.stderr.read() or b"").decode(errors="replace")
                raise RaySystemError(f"Sunglint could not start. {error}\n{said}") from None
            raise
        finally:
            if process and process.stderr:
                process.stderr.close()
        self.connection.start()

    def _leave(self, error: str | None = None, *, stop: bool = False) -> None:
        try:
            with contextlib.suppress(RaySystemError, TimeoutError):
                self.ask(wire.Leave(0, error, stop), type(None))
        finally:
            self._closing = "The session was shut down."
            self.connection.close()
            self._reap_node()

    def _reap_node(self) -> None:
        if self._node_process is not None and not self.connection.forked:
            try:
                self._node_process.wait(_EXIT_S)
            except subprocess.TimeoutExpired:
                self._node_process.kill()
                self._node_process.wait()

    def _exchange(self, number: int, message: Any, timeout: float) -> wire.Reply:
        replies = self._replies
        replies[number] = None
        try:
            self._send_request(message)
            self.connection.wait(lambda: replies.get(number), timeout)
        finally:
            reply = replies.pop(number)
        if reply is None:
            if self.connection.ended:
                self.raise_ended()
            raise TimeoutError(f"Sunglint's node process did not answer within {timeout:g} s.")
        if reply.failure is not None:
            raise errors.to_raise(reply.failure)
        return reply

    def _send_request(self, request: wire.ToNode) -> None:
        with self.connection.sending:
            self.connection.send([request])

    def _on_reply(self, reply: wire.Reply) -> None:
        if reply.number in self._replies:
            self._replies[reply.number] = reply

    def _on_end(self) -> None:
        """The connection has ended. This may be called more than once."""
