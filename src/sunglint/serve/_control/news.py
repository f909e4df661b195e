"""Waking the controller's pending calls when what they wait for has changed."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable

from sunglint.serve._routing.table import Table


class News:
    def __init__(self) -> None:
        self._next = asyncio.Event()

    def announce(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Return once `condition` holds, or the time is up."""
        if timeout_s is not None and not condition():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.until(condition), timeout_s)
            return
        while not condition():
            await self._next.wait()


class Publisher:
    """Holds the routing table. Callers learn of a change from a call that they leave pending."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._news = News()

    def publish(self, table: Table) -> None:
        self.table = table
        self._news.announce()

    async def after(self, revision: int) -> Table:
        await self._news.until(lambda: self.table.revision > revision)
        return self.table
