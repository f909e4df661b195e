"""Gathers one process's reports for one job, and sends them in batches from a thread."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError

from sunglint.engines.ray import errors, internals, relay, reports
from sunglint.engines.ray.errors import Origin
from sunglint.engines.ray.output import Readers
from sunglint.engines.ray.reports import (
    ActorCreated,
    Batch,
    Definition,
    Job,
    Ran,
    Settled,
    Submitted,
)
from sunglint.exceptions import RayTaskError, WorkerCrashedError
from sunglint.history.events import Event, WorkerState

T = TypeVar("T")

INTERVAL_S = 0.2
_BUSY_SHARE = 0.05
"""The most of its time that the thread spends looking at unfinished calls."""
_POST_TIMEOUT_S = 10
_EXIT_TIMEOUT_S = 1


class Reporter:
    """Thread-safe. Append to a queue, then call `wake`."""

    def __init__(self, job: Job, deliver: Callable[[Batch], None] | None = None) -> None:
        self.job = job
        self.active = job.has_relay
        """False once nobody is left to report to."""
        self.definitions: deque[Definition] = deque()
        self.submitted: deque[tuple[Submitted, Any, Origin, Readers | None]] = deque()
        """Each with Ray's ref to the call's result, if it has one."""
        self.ran: deque[Ran] = deque()
        self.actors: deque[ActorCreated] = deque()
        self.groups: deque[str] = deque()
        self.events: deque[Event] = deque()

        context = ray.get_runtime_context()
        self.worker_id: str = context.get_worker_id()
        now, node_id = time.time(), context.get_node_id()
        self._sender = WorkerState(self.worker_id, now, True, now, node_id, job.job_id, os.getpid())
        self._ip = internals.node_ip()
        self._deliver = deliver or self._post
        self._relay: Any = None
        self._unsettled: dict[Any, tuple[str, Origin, Readers]] = {}
        self._next_look = 0.0
        self._owes_introduction = False
        self._lock = threading.Lock()
        self._wanted = threading.Event()
        if self.active and deliver is None:
            atexit.register(self._leave_ray)
        if self.active:
            threading.Thread(target=self._run, name="sunglint-reporter", daemon=True).start()

    def wake(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()

    def introduce(self) -> None:
        """Have this worker recorded, with its node and pid, even if it has nothing to report."""
        self._owes_introduction = True
        self.wake()

    def flush(self) -> None:
        """Deliver all that this process knows now."""
        self._send(look=True)

    def stop(self) -> None:
        with self._lock:
            self._deactivate()

    def sync(self, timeout: float) -> bool:
        """In a worker: wait until the driver has stored what has happened."""
        self.flush()
        if not self.active or self._find_relay() is None:
            return True
        try:
            ray.get(self._relay.sync.remote(), timeout=timeout)
        except RayError:
            return False
        return True

    def _leave_ray(self) -> None:
        """Ray is taken apart at a worker's exit, which crashes a thread that is still inside it."""
        self.active = False
        if self._lock.acquire(timeout=_EXIT_TIMEOUT_S):
            self._lock.release()

    def _run(self) -> None:
        while self.active:
            if not self._unsettled:
                self._wanted.wait()
            self._wanted.clear()
            self._send(look=time.monotonic() >= self._next_look)
            time.sleep(INTERVAL_S)

    def _send(self, look: bool) -> None:
        with self._lock:
            if not self.active:
                return
            batch = Batch(self._sender, self._ip)
            for submitted, ref, origin, readers in _drain(self.submitted):
                batch.submitted.append(submitted)
                if readers is not None:
                    self._unsettled[ref] = submitted.task_id, origin, readers
            batch.settled = self._settle() if look and self._unsettled else []
            # An attempt's end says all that its start did.
            batch.ran = list({(run.task_id, run.attempt): run for run in _drain(self.ran)}.values())
            batch.actors, batch.groups = _drain(self.actors), _drain(self.groups)
            batch.definitions, batch.events = _drain(self.definitions), _drain(self.events)
            if self._owes_introduction or batch != Batch(self._sender, self._ip):
                self._owes_introduction = False
                self._deliver(batch)
        if self._unsettled:
            self.wake()

    def _settle(self) -> list[Settled]:
        # A callback on each ref would make Ray's I/O thread wait for the GIL once for every call.
        began = time.thread_time()
        ready = internals.finished(list(self._unsettled))
        self._next_look = time.monotonic() + (time.thread_time() - began) / _BUSY_SHARE
        failures, now = internals.failures(ready), time.time()
        settled = []
        for ref in ready:
            task_id, origin, readers = self._unsettled.pop(ref)
            if failures and ref in failures:
                error = errors.translate(failures[ref], origin)
                attempts = origin.max_retries + 1 if isinstance(error, WorkerCrashedError) else 1
                text = getattr(error, "traceback_str", None) or str(error)
                if isinstance(error, RayTaskError):
                    readers.error = str(error)
                settled.append(Settled(task_id, now, errors.error_type(error), text, attempts))
            else:
                settled.append(Settled(task_id, now))
        return settled

    def _post(self, batch: Batch) -> None:
        try:
            if self._find_relay() is not None:
                # Waiting keeps batches in order, and makes them larger when the relay is slow.
                ray.get(self._relay.post.remote(reports.encode(batch)), timeout=_POST_TIMEOUT_S)
                return
        except GetTimeoutError:
            return
        except RayError:
            pass
        self._deactivate()

    def _find_relay(self) -> Any:
        if self._relay is None:
            self._relay = relay.find(self.job.job_id)
        return self._relay

    def _deactivate(self) -> None:
        self.active = False
        self._unsettled.clear()
        self.submitted.clear()
        self._wanted.set()


def _drain(items: deque[T]) -> list[T]:
    return [items.popleft() for _ in range(len(items))]
