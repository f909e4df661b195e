"""One process's socket to the node. Thread-safe.

A thread that waits for something reads the socket itself, which saves a hand-over between threads
on every round trip. While one reads, other waiters sleep until it finds them satisfied. When
nobody has read for a moment, a background thread takes over, so that output, cancellations and
futures never depend on the program waiting.

KeyboardInterrupt can be raised between any two bytecodes of the main thread, and must leave the
connection usable. So bytes move between the socket and our buffers within single C calls, as in
`chunks.extend(map(recv, ...))`, and a message leaves the inbox only after it has been handled.
Handlers must therefore tolerate seeing a message twice.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from sunglint.engines.embedded import wire

Condition = Callable[[], object]

_FRAMING: wire.Framing[wire.FromNode] = wire.Framing(wire.FromNode)
_READ_SIZE = (65536,)
_TICK_S = 0.005
_LONGEST_POLL_S = 3600.0

_open: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    def __init__(
        self,
        channel: socket.socket,
        handlers: dict[type, Callable[[Any], None]],
        on_end: Callable[[], None],
    ) -> None:
        channel.setblocking(True)  # The program may have set a default timeout.
        self.ended = False
        self.forked = False
        """This is a child's copy of its parent's connection."""
        self.sending = threading.RLock()
        """Hold this around `send`."""
        self.has_listeners: Condition = lambda: False
        """Whether something that is not a waiting thread needs messages at once."""
        self._channel = channel
        self._handlers = handlers
        self._on_end = on_end
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._received: tuple[deque[wire.FromNode], list[bytes]] = (deque(), [])
        self._parsed = True
        self._reading = threading.RLock()
        self._sleepers: dict[threading.Lock, Condition] = {}
        self._turns = 0
        self._dormant = False
        self._nudges: SimpleQueue[None] = SimpleQueue()
        self._attendant = threading.Thread(target=self._attend, name="sunglint-reader", daemon=True)
        _open.add(self)

    def start(self) -> None:
        self._attendant.start()

    def send(self, messages: list[Any]) -> None:
        """Send now. After the connection has ended, do nothing: waiters get the error."""
        outbox = self._outbox
        if messages:
            outbox.append((wire.frame(messages), []))
        try:
            while outbox:
                data, sent = outbox[0]
                rest = memoryview(data)[sum(sent) :] if sent else data
                sent.extend(map(self._channel.send, (rest,)))
                if sent[-1] == len(rest):
                    outbox.popleft()
        except (BrokenPipeError, ConnectionResetError):
            outbox.clear()
        except OSError:
            if not self.ended:
                raise
            outbox.clear()

    def wait(self, condition: Condition, timeout: float | None = None) -> bool:
        """Wait until the condition holds, the time is up or the connection ends. Return whether
        it holds. Other threads evaluate it too, so it must be quick and have no effects."""
        if condition():
            return True
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self.ended:
            try:
                if self._reading.acquire(False):
                    while not (condition() or self.ended) and self._read(deadline):
                        pass
                    break
            finally:
                try:  # noqa: SIM105 - an interrupt could strike inside `suppress`.
                    self._reading.release()
                except RuntimeError:
                    pass
                self._turns += 1
                if self._dormant or self._sleepers or self.has_listeners():
                    self.nudge()
            self._sleep(condition, deadline)
            if condition() or (deadline is not None and time.monotonic() >= deadline):
                break
        return bool(condition())

    def nudge(self) -> None:
        """Have the background thread look again at whether it is needed."""
        self._dormant = False
        self._nudges.put(None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._end()
        if self._attendant.is_alive() and self._attendant is not threading.current_thread():
            self._attendant.join(2)
        self._channel.close()

    def _sleep(self, condition: Condition, deadline: float | None) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        try:
            self._sleepers[alarm] = condition
            if not (condition() or self.ended):
                left = _LONGEST_POLL_S if deadline is None else deadline - time.monotonic()
                alarm.acquire(timeout=min(max(left, 0), _LONGEST_POLL_S))
        finally:
            self._sleepers.pop(alarm, None)

    def _read(self, deadline: float | None) -> bool:
        """Handle what has arrived, or what arrives first. Return False if the time is up."""
        inbox, chunks = self._received
        if not inbox:
            if self._parsed:
                if deadline is not None:
                    left = deadline - time.monotonic()
                    if not self._poll.poll(min(max(left, 0), _LONGEST_POLL_S) * 1000):
                        return left > _LONGEST_POLL_S
                self._parsed = False
                try:
                    chunks.extend(map(self._channel.recv, _READ_SIZE))
                except ConnectionError:
                    chunks.append(b"")
                except OSError:  # Closed by another thread, or raised by a signal handler.
                    if not self.ended:
                        raise
            if chunks and not chunks[-1]:
                self._end()
            elif chunks:
                messages, rest = _FRAMING.split(chunks)
                inbox = deque(messages)
                self._received = inbox, rest
            self._parsed = True
        handlers = self._handlers
        while inbox:
            message = inbox[0]
            handlers[type(message)](message)
            if inbox and inbox[0] is message:  # A finaliser may have waited, and read, meanwhile.
                inbox.popleft()
        if self._sleepers:
            self._wake_sleepers()
        return True

    def _wake_sleepers(self) -> None:
        for alarm, condition in self._sleepers.copy().items():
            if self.ended or condition():
                with contextlib.suppress(RuntimeError):
                    alarm.release()
                self._sleepers.pop(alarm, None)

    def _end(self) -> None:
        self.ended = True
        self._on_end()
        self._wake_sleepers()
        self.nudge()

    def _attend(self) -> None:
        try:
            while not self.ended:
                self._dormant = True
                if self._reading.acquire(False):
                    self._dormant = False
                    try:
                        self._wake_sleepers()  # An interrupted reader may not have.
                        self._read(None)
                        while not self.ended and (self._is_needed() or self._poll.poll(0)):
                            self._read(None)
                    finally:
                        self._reading.release()
                else:
                    self._nudges.get()
                self._stand_by()
        finally:
            self._end()

    def _stand_by(self) -> None:
        """Stay out of the way for as long as other threads keep taking turns to read."""
        turns = -1
        while turns != self._turns and not (self.ended or self._is_needed()):
            turns = self._turns
            with contextlib.suppress(Empty):
                self._nudges.get(timeout=_TICK_S)
        while not self._nudges.empty():
            self._nudges.get()

    def _is_needed(self) -> bool:
        return bool(self._sleepers or self.has_listeners())


def _let_go_in_child() -> None:
    # The node learns of a death by the socket closing, so no fork may keep it open.
    for connection in _open:
        connection.ended = connection.forked = True
        connection.sending = threading.RLock()
        connection._channel.close()


os.register_at_fork(after_in_child=_let_go_in_child)
