"""A handle's call, as its caller sees it: what has come back so far, and how to wait for more.

The router's thread, any waiter and a finaliser can all touch one at once. There is no lock: each
shared step is one append or one pop, and of two endings the first counts.
"""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sunglint.core.refs import ObjectRef
from sunglint.exceptions import RayTaskError
from sunglint.serve._routing import wire
from sunglint.serve._routing.client import Client
from sunglint.serve._routing.link import Call
from sunglint.serve._routing.request_context import RequestContext
from sunglint.serve._routing.table import Destination
from sunglint.serve.exceptions import RequestCancelledError

_SIGNALS = (StopIteration, StopAsyncIteration, asyncio.CancelledError)


class Value(NamedTuple):
    """Still pickled, since this process may only pass it on, and be unable to load it."""

    data: bytes
    counted: ObjectRef[Sequence[Any]] | None


class Failure(NamedTuple):
    error: Exception | bytes

    def load(self) -> BaseException:
        if isinstance(self.error, Exception):
            return self.error.with_traceback(None)
        error: BaseException = pickle.loads(self.error)
        # Under its own type, a signal would end the reader's loop or task without a word.
        if isinstance(error, RayTaskError) and not isinstance(error.cause, _SIGNALS):
            return error.as_instanceof_cause()
        return error


class PendingCall(Call):
    __slots__ = ("_parent", "_waiters", "client", "destination", "endings", "was_cancelled")
    request: wire.HandleCall

    def __init__(
        self,
        client: Client,
        destination: Destination,
        request: wire.HandleCall,
        size: int,
        parent: RequestContext | None,
    ) -> None:
        super().__init__(request, size)
        self.client = client
        self.destination = destination
        self.endings: list[Value | Failure] = []
        self.was_cancelled = False
        self._waiters: list[Callable[[], None]] = []
        self._parent = parent
        if parent is not None:
            parent.calls.add(self)

    def on_reply(self, reply: wire.Result) -> None:
        # A response may be kept for long, and should not keep the arguments.
        self.request.arguments, self.request.filled = b"", []
        self.end(self._received(reply))

    def on_error(self, error: Exception) -> None:
        self.end(Failure(error))

    def end(self, ending: Value | Failure) -> None:
        self.endings.append(ending)
        if self._parent is not None:
            self._parent.calls.discard(self)
        self._wake()

    def cancel(self) -> None:
        if not self.endings:
            self.end(ending := Failure(RequestCancelledError(self.request.request_id)))
            if self.endings[0] is ending:
                self.was_cancelled = True
                self.client.cancel(self.destination, self)

    def has_news(self) -> bool:
        return bool(self.endings)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until there is news, or else return False."""
        loan = self.client.loan(self.destination)
        if loan and self.request.call_id in loan.calls:
            loan.wait(self.request.call_id, timeout_s)
        del loan  # It holds a descriptor.
        if self.has_news():
            return True
        alarm = threading.Lock()
        alarm.acquire()
        self._waiters.append(alarm.release)
        limit_s = -1 if timeout_s is None else max(0, min(timeout_s, threading.TIMEOUT_MAX))
        if self.has_news() or alarm.acquire(timeout=limit_s):
            return True
        with contextlib.suppress(ValueError):
            self._waiters.remove(alarm.release)
        return self.has_news()

    def news(self) -> asyncio.Future[None]:
        """A future on the running loop, which is done once there is news."""
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        future = loop.create_future()

        def finish() -> None:
            if not future.done():
                future.set_result(None)

        def wake() -> None:
            try:
                if threading.get_ident() == thread:
                    finish()
                else:
                    loop.call_soon_threadsafe(finish)
            except RuntimeError:
                pass  # The loop has closed.

        loan = self.client.loan(self.destination)
        if loan and self.request.call_id in loan.calls:
            loan.watch(loop)
        self._waiters.append(wake)
        if self.has_news():
            finish()
        return future

    def _wake(self) -> None:
        while self._waiters:
            try:
                waiter = self._waiters.pop()
            except IndexError:
                return
            waiter()

    def _received(self, reply: wire.Result) -> Value | Failure:
        if isinstance(value := reply.value, bytes):
            return Failure(value) if reply.failed else Value(value, None)
        try:
            return Value(value.data, self.client.locker.take(value))
        except Exception as error:
            return Failure(error)


class PendingResult(PendingCall):
    __slots__ = ()

    @property
    def suits_loan(self) -> bool:
        return not self.request.filled


class PendingStream(PendingCall):
    __slots__ = ("_items", "_untold", "_untold_bytes")

    def __init__(self, *arguments: Any) -> None:
        self._items: deque[Value | Failure] = deque()
        self._untold = self._untold_bytes = 0
        super().__init__(*arguments)

    def on_reply(self, reply: wire.Result) -> None:
        if not reply.more:
            return super().on_reply(reply)
        item = self._received(reply)
        if not self.was_cancelled:
            self._items.append(item)
        return self._wake()

    def has_news(self) -> bool:
        return bool(self._items or self.endings)

    def cancel(self) -> None:
        super().cancel()
        if self._items and not self.was_cancelled:
            # The stream has all arrived, but its reader has not come to the end.
            self.endings.insert(0, Failure(RequestCancelledError(self.request.request_id)))
            self.was_cancelled = True
        self._items.clear()

    def take(self) -> Value | None:
        """The next item, or None if none has arrived. After the last, `END`."""
        ended = bool(self.endings)
        try:
            item = self._items.popleft()
        except IndexError:
            if not ended:
                return None
            if isinstance(ending := self.endings[0], Failure):
                raise ending.load() from None
            return END
        if isinstance(item, Failure):
            raise item.load()
        self._untold += 1
        self._untold_bytes += len(item.data)
        # Half a window, so that the producer need not stop for a reader that keeps up.
        if self._untold >= wire.WINDOW_PARTS // 2 or self._untold_bytes >= wire.WINDOW_BYTES // 2:
            taken = wire.Taken(self.request.call_id, self._untold, self._untold_bytes)
            self._untold = self._untold_bytes = 0
            self.client.loop.call_soon_threadsafe(self._tell, taken)
        return item

    def _tell(self, taken: wire.Taken) -> None:
        if self.link is not None:
            self.link.send_now(taken)


END = Value(b"", None)
"""What `take` returns after a stream's last item."""
