"""A call on its way, and the connection that takes a router's calls to one replica."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import socket
from typing import TYPE_CHECKING, Any

from msgspec import msgpack

from sunglint.serve._routing import http_messages, wire
from sunglint.serve._routing.table import ReplicaRoute

if TYPE_CHECKING:
    from sunglint.serve._routing.router import Router

_CONNECT_TIMEOUT_S = 5.0

next_call_id = itertools.count().__next__
"""Ids rise, so a call that comes back from a replica regains its place in the queue."""


class Call:
    """One request on its way. Subclasses take its outcome."""

    __slots__ = ("cancelled", "link", "request", "size", "started")

    def __init__(self, request: wire.Request, size: int) -> None:
        self.request = request
        self.size = size
        self.link: Link | None = None
        self.started = False
        self.cancelled = False

    @property
    def suits_loan(self) -> bool:
        """Whether it has one reply, and is sent by the thread that is likely to wait for that."""
        return False

    def on_reply(self, reply: Any) -> None:
        raise NotImplementedError

    def on_error(self, error: Exception) -> None:
        raise NotImplementedError

    def on_sent(self) -> None:
        """It has left for a replica, which may yet refuse it."""

    def on_queued(self) -> None:
        """It waits in its router."""


class _Duplicate(socket.socket):
    def __del__(self) -> None:
        self.close()


class Link(wire.Connection):
    role, peer_role = b"caller", b"replica"
    decoder = msgpack.Decoder(list[wire.ToCaller | http_messages.ToCaller])

    def __init__(self, router: Router, route: ReplicaRoute, secret: bytes, local: bool) -> None:
        super().__init__(secret)
        self.router = router
        self.route = route
        self.local = local
        self.calls: dict[int, Call] = {}
        self.models: frozenset[str] = frozenset()
        self.ready = False
        """The replica has proved itself, and has said which models it holds."""
        self.wanted = True
        self.full = False
        """Other callers fill the replica, and this one is in line for a slot."""
        self.knows_all_starts = local
        """Over TCP, word of a start can be lost, unless the connection has ended in good order."""
        self.problem = "it closed the connection"

    @property
    def has_room(self) -> bool:
        return len(self.calls) < self.route.max_ongoing_requests and not (self.full or self.closed)

    async def connect(self) -> None:
        address = self.route.address
        try:
            if self.local or address.tcp is None:
                await self.loop.create_unix_connection(lambda: self, address.path)
            else:
                connecting = self.loop.create_connection(lambda: self, *address.tcp)
                await asyncio.wait_for(connecting, _CONNECT_TIMEOUT_S)
        except (OSError, asyncio.TimeoutError) as error:
            self.problem = f"{address.path if self.local else address.tcp}: {error!r}"
            self.closed = True
            self.on_closed()

    def lend(self) -> socket.socket | None:
        """Stop reading, and give the socket to another thread, if no frame is half-way through."""
        self.flush()
        transport = self._transport
        if transport is None or transport.is_closing():
            return None
        if self._unread or transport.get_write_buffer_size():
            return None
        try:
            duplicate = _Duplicate(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        except OSError:
            return None
        duplicate.setblocking(False)
        transport.pause_reading()
        return duplicate

    def take_back(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.resume_reading()

    def close(self) -> None:
        if self._transport is not None and not self._transport.is_closing():
            # The replica waits for the hang-up, and a borrower or a fork may hold the socket open.
            with contextlib.suppress(OSError):
                same = socket.socket(fileno=self._transport.get_extra_info("socket").fileno())
                try:
                    same.shutdown(socket.SHUT_WR)
                finally:
                    same.detach()
        super().close()

    def eof_received(self) -> None:
        self.knows_all_starts = True

    def on_messages(self, messages: list[wire.Message]) -> None:
        # A call may be unknown: Ctrl-C can interrupt a borrower between the socket and its notes.
        calls, router = self.calls, self.router
        for message in messages:
            if isinstance(message, wire.Reply):
                if call := calls.get(message.call_id):
                    if not message.more:
                        del calls[message.call_id]
                        call.link = None
                        router.on_ended(self)
                    call.on_reply(message)
            elif isinstance(message, wire.Started):
                for call_id in message.call_ids:
                    if (call := calls.get(call_id)) and not call.started:
                        call.started = True
                        if router.meter:
                            router.meter.read()
            elif isinstance(message, wire.SlotOffered):
                router.on_slot_offered(self, message.has_more)
            elif isinstance(message, wire.Refused):
                router.on_refused(self, calls.pop(message.call_id, None))
            elif isinstance(message, wire.Models):
                router.on_models(self, message.model_ids)
            elif isinstance(message, wire.Dropped) and (call := calls.pop(message.call_id, None)):
                call.link = None
                router.on_ended(self)
        router.advance()

    def on_closed(self) -> None:
        self.router.on_link_down(self)
