"""Keeps measuring off the request path: a request leaves a note, and notes are read together."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

PAUSE_S = 0.1


class Deferred:
    """Runs `work` on the loop a moment after `arm`, and again for as long as it returns true."""

    __slots__ = ("_pause_s", "_work", "is_armed")

    def __init__(self, work: Callable[[], bool], pause_s: float = PAUSE_S) -> None:
        self._work = work
        self._pause_s = pause_s
        self.is_armed = False

    def arm(self) -> None:
        if not self.is_armed:
            self.is_armed = True
            asyncio.get_running_loop().call_later(self._pause_s, self._run)

    def _run(self) -> None:
        self.is_armed = False
        if self._work():
            self.arm()
