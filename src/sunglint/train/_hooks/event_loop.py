"""The event loop on which a run's async hooks are awaited."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

_CLOSING_S = 5.0


class HookLoop:
    """One loop for the whole run, so that a hook may keep a client or a task for a later hook.

    It has a thread of its own, since the caller's may be running a loop already, as a notebook's
    is. Neither exists until a hook is async.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, threading.Thread] | None = None

    def settle(self, value: Any) -> Any:
        """Wait for the value if it is awaitable."""
        if value is None or not inspect.isawaitable(value):
            return value
        import asyncio

        future = asyncio.run_coroutine_threadsafe(_outcome(value), self._loop())
        try:
            result, error = future.result()
        finally:
            future.cancel()  # The wait may have been interrupted.
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """Cancel the tasks that hooks have left behind."""
        with self._lock:
            running, self._running = self._running, None
        if running is not None:
            loop, thread = running
            loop.call_soon_threadsafe(loop.stop)
            thread.join(_CLOSING_S)

    def _loop(self) -> asyncio.AbstractEventLoop:
        import asyncio

        with self._lock:
            if self._running is None:
                loop = asyncio.new_event_loop()
                thread = threading.Thread(
                    target=_serve, args=(loop,), name="sunglint-train-hooks", daemon=True
                )
                thread.start()
                self._running = loop, thread
            return self._running[0]


async def _outcome(awaitable: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    # An exit or a cancellation is for the caller to act on. Left alone, it would stop the loop.
    try:
        return await awaitable, None
    except BaseException as error:
        return None, error


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    import asyncio

    asyncio.set_event_loop(loop)
    try:
        loop.run_forever()
        tasks = asyncio.all_tasks(loop)
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))
        loop.run_until_complete(loop.shutdown_asyncgens())
    finally:
        loop.close()
