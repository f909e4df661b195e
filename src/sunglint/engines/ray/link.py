"""One process's connection to Ray, and the calls that block on it.

Ray ends the whole process if a thread is inside one of its calls when it disconnects, and starts a
new Ray if a thread calls it afterwards. So a driver's other threads wait in slices, and closing
waits for them to leave.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from sunglint.engines.ray import errors, internals
from sunglint.exceptions import RaySystemError

_SLICE_S = 0.25
_ENDED = "The session has ended, and its refs and actors with it."


class Link:
    """Thread-safe. Its methods take and return Ray's own refs, and raise Ray's own errors."""

    def __init__(self, can_close: bool) -> None:
        self.closed = False
        self._can_close = can_close
        self._waiting = 0
        self._changed = threading.Condition()
        self._futures: set[Future[Any]] = set()
        self._deliveries: queue.SimpleQueue[Callable[[], None] | None] | None = None
        self._ready: Any = None
        self._io_thread: int | None = None

    def check(self) -> None:
        if self.closed:
            raise RaySystemError(_ENDED)

    def close(self) -> None:
        with self._changed:
            self.closed = True
            self._changed.wait_for(lambda: not self._waiting, timeout=5)
        for future in list(self._futures):
            with contextlib.suppress(InvalidStateError):
                future.set_exception(RaySystemError(_ENDED))
        if self._deliveries is not None:
            self._deliveries.put(None)

    def get(self, refs: list[Any], timeout: float | None) -> list[Any]:
        if self._may_block():
            return ray.get(refs, timeout=timeout)
        with self._inside():
            left = _countdown(timeout)
            try:
                return ray.get(refs, timeout=min(left(), _SLICE_S))
            except GetTimeoutError as error:
                if type(error) is not GetTimeoutError or not left():
                    raise
            # More slices of `get` would start the transfer of a large value again and again.
            pending = refs = list(refs)
            while pending and left():
                self.check()
                unique = list(set(pending))
                ready, pending = _wait(unique, len(unique), min(left(), _SLICE_S))
                if failed := internals.failures(ready):
                    ray.get(next(iter(failed)))
            return ray.get(refs, timeout=None if timeout is None else left())

    def wait(self, refs: list[Any], count: int, timeout: float | None) -> list[Any]:
        if self._may_block():
            return _wait(refs, count, timeout)[0]
        with self._inside():
            left = _countdown(timeout)
            while True:
                ready = _wait(refs, count, min(left(), _SLICE_S))[0]
                if len(ready) == count or not left():
                    return ready
                self.check()

    def cancel(self, ref: Any, force: bool, recursive: bool) -> None:
        """Cancel on Ray's I/O thread, in turn with the call's submission and its reply.

        On any other, a cancellation that overtakes the one or interrupts the other fails a call
        that Ray goes on to use, and Ray then aborts the process.
        """
        outcome: Future[None] = Future()

        def cancel() -> None:
            self._io_thread = threading.get_ident()
            try:
                self.check()
                outcome.set_result(ray.cancel(ref, force=force, recursive=recursive))
            except Exception as error:
                outcome.set_exception(error)

        with self._inside():
            if threading.get_ident() == self._io_thread:  # A finalizer may run on any thread.
                cancel()
            else:
                if self._ready is None:
                    self._ready = ray.put(None)
                internals.when_ready(self._ready, cancel)
            outcome.result()

    def future(self, ref: Any, origin: errors.Origin) -> Future[Any]:
        future: Future[Any] = Future()
        with self._changed:
            self.check()
            self._futures.add(future)
            if self._deliveries is None:
                self._deliveries = queue.SimpleQueue()
                threading.Thread(target=self._deliver, name="sunglint-futures", daemon=True).start()
            deliveries = self._deliveries

        def hand_over(done: Future[Any]) -> None:
            # This is Ray's I/O thread. A callback that called Ray from it would wait for ever.
            deliveries.put(functools.partial(self._resolve, future, done, origin))

        ref.future().add_done_callback(hand_over)
        return future

    def _deliver(self) -> None:
        assert self._deliveries is not None
        while (delivery := self._deliveries.get()) is not None:
            delivery()
            del delivery  # It holds the value.

    def _resolve(self, future: Future[Any], done: Future[Any], origin: errors.Origin) -> None:
        with contextlib.suppress(InvalidStateError):
            if (error := done.exception()) is None:
                future.set_result(done.result())
            elif not self.closed:
                future.set_exception(errors.to_raise(error, origin))
        if future.done():
            self._futures.discard(future)

    def _may_block(self) -> bool:
        self.check()
        return not self._can_close or threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        with self._changed:
            self.check()
            self._waiting += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiting -= 1
                self._changed.notify_all()


def _wait(refs: list[Any], count: int, timeout: float | None) -> tuple[list[Any], list[Any]]:
    return ray.wait(refs, num_returns=count, timeout=timeout, fetch_local=False)


def _countdown(timeout: float | None) -> Callable[[], float]:
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    return lambda: max(0.0, deadline - time.monotonic())


current = Link(can_close=False)
"""A worker keeps this one for life. A driver gets a new one with each session."""
