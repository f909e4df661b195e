"""The ways in which an actor runs calls: in turn, on threads, or on an event loop.

An actor has one lane for its ungrouped methods and one for each concurrency group.
"""

from __future__ import annotations

import os
import threading
from queue import SimpleQueue
from typing import Protocol

from sunglint.engines.embedded.worker.engine import Call
from sunglint.engines.embedded.worker.execution import Executor


class Lane(Protocol):
    def submit(self, call: Call) -> None: ...


class Unstarted(dict[int, Call]):
    """Whoever removes a call from here owns it: a lane to run it, or a cancellation to drop it."""

    def claim(self, call: Call) -> bool:
        return self.pop(call.run.task, None) is not None


def exit_now(exit: SystemExit) -> None:
    """`sys.exit` in a method ends the actor, on whatever thread it ran."""
    os._exit(exit.code if isinstance(exit.code, int) else int(exit.code is not None))


class ThreadLane:
    """Unlike a ThreadPoolExecutor, it never holds up the exit of the process."""

    def __init__(self, executor: Executor, unstarted: Unstarted, size: int) -> None:
        self._executor = executor
        self._unstarted = unstarted
        self._unmade = size
        self._idle = threading.Semaphore(0)
        self._queue: SimpleQueue[Call] = SimpleQueue()

    def submit(self, call: Call) -> None:
        self._queue.put(call)
        if self._unmade and not self._idle.acquire(blocking=False):
            self._unmade -= 1
            threading.Thread(target=self._serve, name="sunglint-actor", daemon=True).start()

    def _serve(self) -> None:
        while True:
            call = self._queue.get()
            if self._unstarted.claim(call) and not self._executor.engine.exiting:
                try:
                    self._executor.run(call)
                except SystemExit as exit:
                    exit_now(exit)
            del call
            if self._unmade:
                self._idle.release()
