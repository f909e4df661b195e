"""Lends an idle link to a caller that makes quick calls one after another.

Waking the router's thread, and being woken by it, takes longer than the rest of such a call. The
borrower writes and reads the socket itself, for a short term. It takes from the socket only the
plain answer to its own call, and for anything else hands the link back with the bytes unread. The
router then adopts the call. It does so too when the term ends, so a borrower that blocks, closes
its loop or never waits delays its call by no more than that.

Ctrl-C can interrupt a borrower anywhere. So it notes a call after sending it, and takes a reply
out of the socket after using it: the worst outcome is a reply that the link does not know.

A signal handler or a finaliser can also suspend a borrower in mid-step, and itself wait for a call.
So nobody waits long for the lock: that call goes through the router, which connects anew.
"""

from __future__ import annotations

import asyncio
import contextlib
import select
import socket
import threading
from collections.abc import Callable
from time import monotonic

from sunglint.serve._routing import wire
from sunglint.serve._routing.link import Call, Link

QUICK_S = 0.002
"""The longest round trip for which a loan is worth while."""
TERM_S = 0.02
SUSPENDED_S = 0.1
"""How long the router waits for a borrower that is in mid-step."""

_STREAK = 4
_LARGEST_CALL = 2**12
"""An empty Unix socket takes this much whole."""
_LARGEST_REPLY = 2**16


class Loan:
    """`end` is the router's. Any thread may call the rest."""

    def __init__(self, link: Link, channel: socket.socket, recall: Callable[[Loan], None]) -> None:
        self.link = link
        self.calls: dict[int, Call] = {}
        self.routes: list[str] = []
        """Those of all the calls that it has carried."""
        self._channel = channel
        self._recall = recall
        self._lock = threading.Lock()
        self._is_open = True
        self._last_call_at = monotonic() + TERM_S
        self._watcher: asyncio.AbstractEventLoop | None = None

    def send(self, call: Call) -> bool:
        """Send the call now, or return False if it must go through the router."""
        if self._lock.locked() or not _fits(call):
            return False
        frame = wire.frame(call.request)
        with self._lock:
            if self.calls or not self._is_open or monotonic() > self._last_call_at:
                self._is_open = False  # The router will take the replies, so nobody should poll.
                return False
            try:
                if len(frame) > _LARGEST_CALL or not self._channel.send(frame):
                    return False
            except (BlockingIOError, ConnectionError):
                return False
            self.calls[call.request.call_id] = call
            self.routes.append(call.request.route)
        return True

    def wait(self, call_id: int, timeout_s: float | None) -> None:
        """Block for the reply for a moment, and then leave it to the router."""
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        patience_ms = 1000 * (QUICK_S if timeout_s is None else max(0, min(timeout_s, QUICK_S)))
        while call_id in self.calls:
            if not (self._is_open and poll.poll(patience_ms) and self._read()):
                return self._hand_back()
        return None

    def watch(self, loop: asyncio.AbstractEventLoop) -> None:
        """Have the running loop read the replies."""
        if self._watcher is loop:
            return
        if not self._lock.locked():
            with self._lock:
                if self._watcher is None and self._is_open:
                    self._watcher = loop
                    loop.add_reader(self._channel.fileno(), self._on_readable)
                    return
        self._hand_back()

    def end(self, patience_s: float) -> list[Call] | None:
        """Return the calls that have had no reply, or None if a borrower is still in mid-step."""
        self._is_open = False
        if not self._lock.acquire(timeout=patience_s):
            return None
        self._lock.release()
        if self._watcher is not None:
            with contextlib.suppress(RuntimeError):  # It has closed.
                self._watcher.call_soon_threadsafe(self._unwatch)
        return list(self.calls.values())

    def _hand_back(self) -> None:
        self._is_open = False
        self.link.loop.call_soon_threadsafe(self._recall, self)

    def _on_readable(self) -> None:
        if not self._read():
            self._unwatch()
            self._hand_back()

    def _unwatch(self) -> None:
        assert self._watcher is not None
        self._watcher.remove_reader(self._channel.fileno())

    def _read(self) -> bool:
        """Take what has arrived, or return False if that is for the router."""
        if self._lock.locked():
            return False
        with self._lock:
            if not self._is_open:
                return False
            try:
                data = self._channel.recv(_LARGEST_REPLY, socket.MSG_PEEK)
            except BlockingIOError:
                return True
            except ConnectionError:
                return False
            messages, calls = wire.unframe(data, self.link.decoder), self.calls
            if not messages:
                return False
            for message in messages:
                if type(message) is wire.Started and message.call_ids[0] in calls:
                    calls[message.call_ids[0]].started = True
                elif type(message) is wire.Result and message.call_id in calls:
                    calls[message.call_id].on_reply(message)
                    del calls[message.call_id]
                else:
                    return False
            self._channel.recv(len(data))
        return True


class Rhythm:
    """Notices a caller that would gain from a loan. Pure."""

    def __init__(self) -> None:
        self._streak = 0
        self._last_at = 0.0
        self._last_link: Link | None = None

    def note_call(self, call: Call, now: float) -> None:
        """The router has just sent the call, or queued it."""
        link, last = call.link, self._last_link
        alone = link is not None and len(link.calls) == 1 and (last is link or not _is_busy(last))
        in_step = alone and now - self._last_at < QUICK_S and _fits(call)
        self._streak = self._streak + 1 if in_step else 0
        self._last_at, self._last_link = now, link

    def note_loan(self, loan: Loan, now: float) -> None:
        """The loan has ended."""
        if len(loan.routes) >= _STREAK and not loan.calls:
            self._last_at = now
        elif loan.routes:
            self._streak = 0

    def deserves_loan(self, now: float) -> bool:
        is_steady = self._streak >= _STREAK and now - self._last_at < QUICK_S
        return is_steady and not _is_busy(self._last_link)


def _fits(call: Call) -> bool:
    has_preference = call.request.model_id or call.request.session_id
    return call.suits_loan and call.size <= _LARGEST_CALL and not has_preference


def _is_busy(link: Link | None) -> bool:
    return link is not None and bool(link.calls)
