"""Waits for refs without holding a thread: for `await` and for `concurrent.futures`."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sunglint.core.refs import for_coroutine

if TYPE_CHECKING:
    from sunglint.engines.embedded.client.engine import EmbeddedEngine
    from sunglint.engines.embedded.client.refs import Ref


async def until(engine: EmbeddedEngine, object_id: int, condition: Callable[[], bool]) -> None:
    """Wait for a condition that news of `object_id` makes true."""
    loop = asyncio.get_running_loop()
    while not condition():
        if engine.connection.ended:
            engine.raise_ended()
        news = loop.create_future()

        def wake(news: asyncio.Future[None] = news) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_set_once, news)

        engine.table.listen(object_id, wake)
        try:
            if not (condition() or engine.connection.ended):
                with engine.blocked():
                    await news
        finally:
            engine.table.unlisten(object_id, wake)


def _set_once(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def concurrent_future(ref: Ref) -> concurrent.futures.Future[Any]:
    engine, object_id = ref._engine, ref._cell.id
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def resolve() -> None:
        engine.table.unlisten(object_id, hand_over)
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            try:
                if not ref._is_ready():
                    engine.raise_ended()
                value = for_coroutine(lambda: engine.load(ref))
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(value)

    def hand_over() -> None:
        # The future's callbacks are the user's code, which must not hold up the socket's reader.
        engine.run_in_background(resolve)

    if not ref._is_ready():
        engine.watch([ref])
        engine.table.listen(object_id, hand_over)
    if ref._is_ready() or engine.connection.ended:
        resolve()
    return future
