"""Bounds the memory of the bodies that are arriving for one application, or waiting for a slot.

Over the budget, uploads are left unread, which holds their clients back. One at a time may
overdraw it, or else a budget full of half-read bodies would never empty.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable

_SMALL_BYTES = 2**16
"""A connection buffers this much anyway, so small requests never wait behind large ones."""


class Uploads:
    def __init__(self, budget: int) -> None:
        self._free = budget
        self._held: dict[Hashable, int] = {}
        self._overdrawing: Hashable | None = None
        self._waiting = 0
        self._released = asyncio.Event()

    async def room(self, upload: Hashable) -> None:
        """Wait until `upload` may read more."""
        while self._free <= 0 and self._held.get(upload, 0) > _SMALL_BYTES:
            if self._overdrawing in (None, upload):
                self._overdrawing = upload
                return
            self._released.clear()
            self._waiting += 1
            try:
                await self._released.wait()
            finally:
                self._waiting -= 1

    def holds_others_up(self, upload: Hashable) -> bool:
        return self._overdrawing is upload and self._waiting > 0

    def hold(self, upload: Hashable, size: int) -> None:
        """Count `size` bytes in all for `upload`."""
        self._free -= size - self._held.get(upload, 0)
        self._held[upload] = size

    def release(self, upload: Hashable) -> None:
        self._free += self._held.pop(upload, 0)
        if self._overdrawing is upload:
            self._overdrawing = None
        if self._free > 0 or self._overdrawing is None:
            self._released.set()
