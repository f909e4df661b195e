"""An engine's end of the channel to the writer, or to the metrics endpoint. It never blocks."""

from __future__ import annotations

import contextlib
import itertools
import socket
import time
from collections import deque

import msgspec
from msgspec import Struct

from sunglint.history import wire
from sunglint.history.events import Event, FeedCounters
from sunglint.history.limits import Limits
from sunglint.history.overflow import Overflow

_SOCKET_BYTES = 4 * 2**20


class Received(Struct):
    synced: list[int]
    """Tokens whose wait is over: what came before them is stored, unless a warning said not."""
    warnings: list[str]
    """Show these to the user. A feed gives one in its life."""
    gone: bool
    """The reader has ended. Stop watching the channel, and wait for no later `sync`."""


class Feed:
    """Owned by one thread. `counters` is replaced and never changed, so any thread may read it."""

    def __init__(
        self, channel: socket.socket, limits: Limits | None = None, reader: str = "history writer"
    ) -> None:
        self.counters = FeedCounters()
        self._channel = channel
        self._reader = reader
        self._buffer_bytes = (limits or Limits.from_environment()).buffer_bytes
        self._frames: deque[memoryview] = deque()
        self._queued_bytes = 0
        self._overflow: Overflow | None = None
        self._held_tokens: list[int] = []
        self._waiting_tokens: list[int] = []
        self._replies = bytearray()
        self._last_reply = wire.Reply([])
        self._received = self._dropped = 0
        self._warnings: list[str] = []
        self._has_warned = self._gone = False
        channel.setblocking(False)
        with contextlib.suppress(OSError):
            channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, events: list[Event]) -> None:
        """Queue `events`. Call `pump` next."""
        if not events:
            return
        self._received += len(events)
        if self._overflow is None and self._queued_bytes >= self._buffer_bytes:
            self._overflow = Overflow(time.time(), self._buffer_bytes)
            self._warn(
                f"The {self._reader} has fallen {self._buffer_bytes:,} bytes behind. Until it "
                "catches up, logs and the rows of successful tasks are dropped; counts stay exact. "
                "SUNGLINT_HISTORY_BUFFER_BYTES sets this limit."
            )
        if self._gone:
            self._dropped += len(events)
        elif self._overflow is None:
            self._queue(wire.Batch(events))
        else:
            self._dropped -= self._overflow.dropped
            self._overflow.add(events)
            self._dropped += self._overflow.dropped
        self._count()

    def sync(self, token: int) -> None:
        """Have `receive` return `token` once all sent so far is stored. Call `pump` next."""
        self._waiting_tokens.append(token)
        if self._overflow is not None:
            self._held_tokens.append(token)
        elif not self._gone:
            self._queue(wire.Sync(token))

    def pump(self) -> bool:
        """Write what the channel takes. While this returns True, call it again on writability."""
        while self._frames or self._release_overflow():
            try:
                written = self._channel.sendmsg(itertools.islice(self._frames, 64))
            except BlockingIOError:
                return True
            except OSError:
                self._lose_reader()
                break
            self._queued_bytes -= written
            while self._frames and written >= len(self._frames[0]):
                written -= len(self._frames.popleft())
            if written:
                self._frames[0] = self._frames[0][written:]
        return False

    def receive(self) -> Received:
        """Call on readability, and when `pump` returns True: a stopped reader says nothing."""
        while not self._gone:
            try:
                data = self._channel.recv(65536)
            except BlockingIOError:
                break
            except OSError:
                data = b""
            if not data:
                self._lose_reader()
            self._replies += data
        synced: list[int] = []
        for body in wire.take_frames(self._replies):
            self._last_reply = reply = msgspec.msgpack.decode(body, type=wire.Reply)
            synced += reply.synced
            if reply.warning:
                self._warn(reply.warning)
        # Tokens come back in the order in which they were sent.
        answered = len(self._waiting_tokens) if self._gone else len(synced)
        synced, self._waiting_tokens = (
            self._waiting_tokens[:answered],
            self._waiting_tokens[answered:],
        )
        self._count()
        warnings, self._warnings = self._warnings, []
        return Received(synced, warnings, self._gone)

    def close(self, timeout: float) -> bool:
        """Hand over the rest, and wait for the reader to end. Return whether it did.

        The wait ends after `timeout` seconds without progress. A reader that is still alive then
        goes on to store what has reached it. One more `receive` gives its last warning, if any.
        """
        finished = False
        with contextlib.suppress(OSError):
            self._channel.settimeout(timeout)
            if not self.pump() and not self._gone:
                self._channel.sendall(wire.frame(wire.End()))
                self._channel.shutdown(socket.SHUT_WR)
                while data := self._channel.recv(65536):
                    self._replies += data
                finished = True
        self._gone, self._overflow = True, None
        self._frames.clear()
        self._channel.close()
        return finished

    def _queue(self, message: wire.Message) -> None:
        frame = wire.frame(message)
        self._frames.append(memoryview(frame))
        self._queued_bytes += len(frame)

    def _release_overflow(self) -> bool:
        if self._overflow is None:
            return False
        messages: list[wire.Message] = [*self._overflow.messages()]
        for message in messages + [wire.Sync(token) for token in self._held_tokens]:
            self._queue(message)
        self._overflow, self._held_tokens = None, []
        return True

    def _lose_reader(self) -> None:
        self._gone, self._overflow = True, None
        self._frames.clear()
        self._warn(f"The {self._reader} has stopped. The program goes on without it.")

    def _count(self) -> None:
        stored = self._last_reply.stored
        dropped = self._dropped + self._last_reply.dropped
        self.counters = FeedCounters(
            self._received, stored, self._received - stored if self._gone else dropped
        )

    def _warn(self, text: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warnings.append(text)
