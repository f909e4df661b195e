"""Runs an async actor's calls on an event loop."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from sunglint.core.specs import STREAMING
from sunglint.engines.embedded.client.refs import Ref
from sunglint.engines.embedded.worker.engine import ActorExit, Call, running
from sunglint.engines.embedded.worker.execution import Executor
from sunglint.engines.embedded.worker.lanes import Unstarted, exit_now


class LoopLane:
    """`submit` and `stop` may be called from any thread."""

    def __init__(self, executor: Executor, unstarted: Unstarted, size: int) -> None:
        self._executor = executor
        self._unstarted = unstarted
        self._size = size
        self._loop = asyncio.new_event_loop()
        self._queue: deque[Call] = deque()
        self._active: set[asyncio.Task[None]] = set()
        self._woken = False
        self._stopping = False

    def serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        while not self._stopping:
            with contextlib.suppress(ActorExit):  # From a task that the actor started itself.
                self._loop.run_forever()

    def stop(self) -> None:
        self._stopping = True
        self._loop.call_soon_threadsafe(self._loop.stop)

    def finish(self, hook: Callable[[], Any]) -> None:
        """After `serve` has returned: run a last hook, which may be async."""
        if inspect.isawaitable(result := hook()):
            self._loop.run_until_complete(result)

    def submit(self, call: Call) -> None:
        self._queue.append(call)
        if not self._woken:
            self._woken = True
            self._loop.call_soon_threadsafe(self._start_calls)

    def _start_calls(self) -> None:
        self._woken = False
        while self._queue and len(self._active) < self._size:
            call = self._queue.popleft()
            if self._unstarted.claim(call) and not self._executor.engine.exiting:
                self._active.add(self._loop.create_task(self._run(call)))

    async def _run(self, call: Call) -> None:
        executor, task = self._executor, asyncio.current_task()
        assert task is not None
        started_at = time.time()
        keep: list[Ref] = []
        running.set(call)
        try:
            call.interrupt = lambda: self._from_any_thread(task.cancel)
            executor.report(executor.succeeded(call, await self._invoke(call), started_at, keep))
        except ActorExit:
            pass
        except SystemExit as exit:
            exit_now(exit)
        except GeneratorExit:
            raise
        except BaseException as error:
            executor.report(executor.failed(call, error, started_at, keep))
        finally:
            call.interrupt = call.on_consumed = None
            self._active.discard(task)
        self._start_calls()

    async def _invoke(self, call: Call) -> Any:
        if call.cancelled:
            raise asyncio.CancelledError
        function, args, kwargs = self._executor.prepare(call)
        result = function(*args, **kwargs)
        if inspect.iscoroutine(result):
            result = await result
        count = call.definition.spec.num_returns
        if count == STREAMING:
            return await self._stream(call, result)
        if count > 1 and inspect.isasyncgen(result):
            return [item async for item in result]
        return list(result) if count > 1 and inspect.isgenerator(result) else result

    async def _stream(self, call: Call, source: Any) -> None:
        executor, progress = self._executor, asyncio.Event()
        call.on_consumed = lambda: self._from_any_thread(progress.set)
        items = source if hasattr(source, "__aiter__") else _as_async(source)
        try:
            index = 0
            async for item in items:
                executor.emit(call, index, item)
                del item
                index += 1
                while not executor.has_room(call, index):
                    await progress.wait()
                    progress.clear()
                if call.cancelled:
                    break
        finally:
            if inspect.isasyncgen(items):
                await items.aclose()

    def _from_any_thread(self, callback: Callable[[], object]) -> None:
        self._loop.call_soon_threadsafe(callback)


async def _as_async(items: Iterator[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
        await asyncio.sleep(0)
