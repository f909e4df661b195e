"""An event loop on a thread of its own, which the request path shares with no engine."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

logger = logging.getLogger("sunglint.serve")

_tasks: set[asyncio.Task[Any]] = set()


class LoopThread:
    def __init__(self, name: str) -> None:
        self.loop: asyncio.AbstractEventLoop = uvloop.new_event_loop()
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while True:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                # These escape a task and stop its loop, in a process that would still look healthy.
                logger.exception("A task tried to end the event loop, which goes on.")

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on this loop, and await it from another."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.loop))


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nobody need keep: a loop holds its tasks only weakly."""
    task = asyncio.get_running_loop().create_task(work)
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    return task
