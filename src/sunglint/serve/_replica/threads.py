"""Runs sync user code off the replica's loop, with the request's context."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The replica's slots are the real limit, and they can change. A thread starts only if none is idle.
_pool = ThreadPoolExecutor(2**16, "serve-user-code")


async def in_thread(work: Callable[[], Any]) -> Any:
    future = _start(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await _outlast(future)
        raise


async def iterate_in_thread(
    generator: Generator[Any, None, Any], encode: Callable[[Any], Any], ahead: int
) -> AsyncGenerator[Any, None]:
    """The generator's encoded items, of which at most `ahead` wait or are being handled.

    It runs, and is closed, on one thread, as `torch.no_grad` and SQLite's connections need.
    """
    loop, arrived = asyncio.get_running_loop(), asyncio.Event()
    items: deque[Any] = deque()
    room = threading.Semaphore(ahead)
    is_wanted, is_awaited = True, False

    def produce() -> None:
        nonlocal is_awaited
        try:
            room.acquire()
            for item in generator if is_wanted else ():
                items.append(encode(item))
                if is_awaited:
                    is_awaited = False
                    loop.call_soon_threadsafe(arrived.set)
                room.acquire()
                if not is_wanted:
                    return
        finally:
            generator.close()

    future = _start(produce)
    future.add_done_callback(lambda _: arrived.set())
    try:
        while items or not future.done():
            if items:
                yield items.popleft()
                room.release()
                continue
            arrived.clear()
            is_awaited = True
            if not items:
                await arrived.wait()
        future.result()
    finally:
        is_wanted = False
        room.release()
        await _outlast(future)


def _start(work: Callable[[], Any]) -> asyncio.Future[Any]:
    return asyncio.wrap_future(_pool.submit(contextvars.copy_context().run, _guarded, work))


def _guarded(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except StopIteration as error:
        # An asyncio future cannot hold this error, and would never finish.
        raise RuntimeError("The method raised StopIteration.") from error


async def _outlast(future: asyncio.Future[Any]) -> None:
    """A thread cannot be stopped, so its call keeps its slot, however often it is cancelled."""
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if not future.cancelled():
        future.exception()
    if cancellation:
        raise cancellation
