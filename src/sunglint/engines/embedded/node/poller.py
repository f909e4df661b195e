"""Waits on descriptors, and buffers what a socket will not take yet."""

from __future__ import annotations

import functools
import select
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Struct

from sunglint.engines.embedded import wire

M = TypeVar("M")

_READ = select.POLLIN
_WRITE = select.POLLOUT
_READ_SIZE = 65536
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_READS_PER_TURN = 16
_MESSAGES_PER_FRAME = 512
_SPIN_S = 200e-6
_MOST_SLEEPS_OWED = 255


class Poller:
    """`selectors` would do, but costs several microseconds more on every message."""

    def __init__(self, may_spin: bool) -> None:
        self._poll: Any
        self._wait: Callable[[float], list[tuple[int, int]]]
        if sys.platform == "linux":
            self._poll = select.epoll()
            self._wait = functools.partial(self._poll.poll, maxevents=32)
            self._units_per_second = 1
        else:
            self._poll = select.poll()
            self._wait = self._poll.poll
            self._units_per_second = 1000
        self._sleeps_owed = 0 if may_spin else sys.maxsize
        self._penalty = 0
        self._readers: dict[int, Callable[[], None]] = {}
        self._writers: dict[int, Callable[[], None]] = {}
        self._urgent: set[int] = set()

    def add(self, descriptor: int, on_readable: Callable[[], None], urgent: bool = False) -> None:
        """An `urgent` descriptor is served before the others that are ready with it."""
        self._readers[descriptor] = on_readable
        self._poll.register(descriptor, _READ)
        if urgent:
            self._urgent.add(descriptor)

    def remove(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._writers.pop(descriptor, None)
            self._urgent.discard(descriptor)
            self._poll.unregister(descriptor)

    def when_writable(self, descriptor: int, callback: Callable[[], None] | None) -> None:
        if descriptor in self._readers and (descriptor in self._writers) != bool(callback):
            self._poll.modify(descriptor, _READ | _WRITE if callback else _READ)
            if callback:
                self._writers[descriptor] = callback
            else:
                del self._writers[descriptor]

    def wait(self, seconds: float) -> list[tuple[int, int]]:
        if self._sleeps_owed:
            self._sleeps_owed -= 1
        elif seconds > _SPIN_S and (ready := self._spin()):
            return ready
        return self._wait(seconds * self._units_per_second)

    def _spin(self) -> list[tuple[int, int]]:
        """In a quick exchange, the reply comes sooner than this process could sleep and wake.

        Each miss doubles the sleeps before the next try, so a quiet or crowded machine pays little.
        """
        end = time.monotonic() + _SPIN_S
        while not (ready := self._wait(0)):
            if time.monotonic() > end:
                self._sleeps_owed = self._penalty = min(2 * self._penalty + 1, _MOST_SLEEPS_OWED)
                return ready
        self._penalty -= self._penalty > 0
        return ready

    def serve(self, ready: list[tuple[int, int]]) -> None:
        if len(ready) > 1:
            ready.sort(key=lambda each: each[0] not in self._urgent)
        for descriptor, flags in ready:
            if flags & _WRITE and (callback := self._writers.get(descriptor)):
                callback()
            if flags != _WRITE and (callback := self._readers.get(descriptor)):
                callback()


class Peer(Generic[M]):
    """A socket that carries frames and never blocks."""

    def __init__(self, channel: socket.socket, framing: wire.Framing[M], poller: Poller) -> None:
        self.channel = channel
        self.descriptor = channel.fileno()
        self.at_end = False
        self.backlog = 0
        self._framing = framing
        self._poller = poller
        self._unread: list[bytes] = []
        self._unsent: deque[bytes | memoryview] = deque()

    def receive(self) -> list[M]:
        unread = self._unread
        reads_left = _READS_PER_TURN
        while reads_left := reads_left - 1:
            try:
                chunk = self.channel.recv(_READ_SIZE, _DONT_WAIT)
            except BlockingIOError:
                break
            except OSError:
                chunk = b""
            if not chunk:
                self.at_end = True
                self._poller.remove(self.descriptor)
                break
            unread.append(chunk)
            if len(chunk) < _READ_SIZE:
                break
        if not unread:
            return []
        try:
            messages, self._unread = self._framing.split(unread)
        except DecodeError as error:  # One client's nonsense must not end the session.
            self.send([wire.Closing(f"The node could not read this process's message: {error}")])
            self.at_end, self._unread, messages = True, [], []
            self._poller.remove(self.descriptor)
        return messages

    def send(self, messages: list[Struct]) -> None:
        was_waiting = bool(self._unsent)
        if len(messages) <= _MESSAGES_PER_FRAME and not was_waiting:
            data = wire.frame(messages)
            try:
                sent = self.channel.send(data)
            except OSError:
                sent = 0
            if sent == len(data):
                return
            frames = [data[sent:]]
        else:
            firsts = range(0, len(messages), _MESSAGES_PER_FRAME)
            frames = [wire.frame(messages[i : i + _MESSAGES_PER_FRAME]) for i in firsts]
        self._unsent += frames
        self.backlog += sum(map(len, frames))
        if not was_waiting:
            self._write()
            if self._unsent:
                self._poller.when_writable(self.descriptor, self._resume)

    def finish(self, seconds: float) -> None:
        """Wait a while for the rest to be taken."""
        self.channel.settimeout(seconds)
        self._write()

    def close(self) -> None:
        self._poller.remove(self.descriptor)
        self.channel.close()

    def _resume(self) -> None:
        self._write()
        if not self._unsent:
            self._poller.when_writable(self.descriptor, None)

    def _write(self) -> None:
        unsent = self._unsent
        while unsent:
            data = unsent[0]
            try:
                sent = self.channel.send(data)
            except BlockingIOError:
                return
            except OSError:  # The reading side will see the end.
                sent = len(data)
                self.channel.setblocking(False)
            self.backlog -= sent
            if sent == len(data):
                unsent.popleft()
            else:
                unsent[0] = memoryview(data)[sent:]
