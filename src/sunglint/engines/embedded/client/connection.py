"""One process's socket to the node. Thread-safe.

A thread that waits for something reads the socket itself, which saves a hand-over between threads
on every round trip. While one reads, other waiters sleep until it finds them satisfied. When
nobody has read for a moment, a background thread takes over, so that output, cancellations and
futures never depend on the program waiting.

KeyboardInterrupt can be raised between any two bytecodes of the main thread, and must leave the
connection usable. So bytes move between the socket and our buffers within single C calls, as in
`chunks.extend(map(recv, ...))`, and a message leaves the inbox only after it has been handled.
Handlers must therefore tolerate seeing a message twice.

A finaliser or a signal handler can also make a remote call in the middle of one of ours, on the
same thread. So each step of sending or reading first takes a permit: the list that supplies its
system call's flags. A nested call empties that list, which turns the stale step into nothing.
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
_DONT_WAIT = int(socket.MSG_DONTWAIT)
_TICK_S = 0.005
_DRAIN_S = 0.02
"""How long past its deadline a wait may go on reading what has arrived."""
_LONGEST_POLL_S = 3600.0

_open: weakref.WeakSet[Connection] = weakref.WeakSet()


class Connection:
    def __init__(
        self,
        channel: socket.socket,
        handlers: dict[type, Callable[[Any], None]],
        on_end: Callable[[], None],
    ) -> None:
        channel.setblocking(True)  # Undoes a default timeout. Each call says not to wait.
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
        self._poll = self._new_poll(select.POLLIN)
        self._send_permit: list[int] = []
        self._read_permit: list[int] = []
        self._outbox: deque[tuple[bytes, list[int]]] = deque()
        self._received: tuple[deque[wire.FromNode], list[bytes]] = (deque(), [])
        self._unparsed = False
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
        self._send_permit.clear()
        while outbox:
            permit = self._send_permit = [_DONT_WAIT]
            try:
                data, sent = outbox[0]
                rest = memoryview(data)[sum(sent) :] if sent else data
                sent.extend(map(self._channel.send, (rest,), permit))
                if permit and sent[-1] == len(rest) and permit:
                    outbox.popleft()
            except IndexError:  # A nested call has sent everything.
                pass
            except BlockingIOError:
                self._new_poll(select.POLLOUT).poll(1000)
            except OSError as error:
                if not (self.ended or isinstance(error, ConnectionError)):
                    raise
                outbox.clear()

    def wait(self, condition: Condition, timeout: float | None = None) -> bool:
        """Wait until the condition holds, the time is up or the connection ends. Return whether
        it holds. Other threads evaluate it too, so it must be quick and have no effects."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self.ended:
            try:
                if self._reading.acquire(False):
                    return self._lead(condition, deadline)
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

    def _lead(self, condition: Condition, deadline: float | None) -> bool:
        nested = False
        if self._read_permit:
            nested = True
            self._read_permit.clear()
            self._poll = self._new_poll(select.POLLIN)
        try:
            while True:
                permit = self._read_permit = [_DONT_WAIT]
                if condition():
                    return True
                if self.ended or not self._read(deadline, permit):
                    return bool(condition())
                if deadline is not None and time.monotonic() > deadline + _DRAIN_S:
                    return bool(condition())
        finally:
            self._read_permit.clear()
            if nested:  # The call beneath us may be asleep, waiting for what we have just read.
                self._read_permit = [_DONT_WAIT]
                with self.sending:
                    self.send([wire.Ping(-1)])

    def _new_poll(self, event: int) -> select.poll:
        poll = select.poll()
        poll.register(max(self._channel.fileno(), 0), event)
        return poll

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

    def _read(self, deadline: float | None, permit: list[int]) -> bool:
        """Handle what has arrived, or what arrives first. Return False if the time is up."""
        inbox, chunks = self._received
        if not inbox:
            if not self._unparsed:
                if deadline is None:
                    self._poll.poll()
                else:
                    left = deadline - time.monotonic()
                    if not self._poll.poll(min(max(left, 0), _LONGEST_POLL_S) * 1000):
                        return left > _LONGEST_POLL_S
                self._unparsed = True
                try:
                    chunks.extend(map(self._channel.recv, _READ_SIZE, permit))
                except BlockingIOError:
                    pass
                except OSError as error:
                    if not (self.ended or isinstance(error, ConnectionError)):
                        raise  # It came from a signal handler.
                    chunks.append(b"")
            if chunks and not chunks[-1]:
                self._end()
            elif chunks:
                messages, rest = _FRAMING.split(chunks)
                received = deque(messages), rest
                if not permit:
                    return True
                self._received = received
                inbox = received[0]
            self._unparsed = False
        handlers = self._handlers
        while inbox:
            try:
                message = inbox[0]
            except IndexError:  # A nested call has handled the rest.
                break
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
                        self._lead(self._enough_for_now(), None)
                    finally:
                        self._reading.release()
                else:
                    self._nudges.get()
                self._stand_by()
        finally:
            self._end()

    def _enough_for_now(self) -> Condition:
        """Holds once something has been read, nothing more has arrived, and nobody waits."""
        before = self._received
        return lambda: not (self._received is before or self._is_needed() or self._poll.poll(0))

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
