"""Shares a replica's `max_ongoing_requests` among all of its callers. Pure.

A caller that finds no slot joins a line. A slot that comes free is held for the first in line,
or else a caller with a backlog would take every one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Caller = TypeVar("Caller", bound=Hashable)


class Slots(Generic[Caller]):
    def __init__(self, limit: int, offer: Callable[[Caller], None]) -> None:
        self._limit = limit
        self._free = limit
        """Below zero while more calls run than a lowered limit allows."""
        self._offer = offer
        self._line: dict[Caller, None] = {}
        self._held_for: set[Caller] = set()

    @property
    def has_spare(self) -> bool:
        """Whether a slot is free that nobody has asked for."""
        return self._free > len(self._line)

    def set_limit(self, limit: int) -> None:
        self._free += limit - self._limit
        self._limit = limit
        # An offer that is withdrawn ends in a refusal, which puts its caller back in line.
        while self._free < 0 and self._held_for:
            self._held_for.pop()
            self._free += 1
        self._serve_line()

    def acquire(self, caller: Caller) -> bool:
        """Take a slot, or join the line."""
        if caller in self._held_for:
            self._held_for.remove(caller)
        elif self._free > 0:
            self._free -= 1
        else:
            self._line[caller] = None
            return False
        return True

    def release(self) -> None:
        self._free += 1
        self._serve_line()

    def want(self, caller: Caller) -> None:
        if caller not in self._held_for:
            self._line[caller] = None
            self._serve_line()

    def decline(self, caller: Caller) -> None:
        """Give up the slot that is held for the caller, if one still is."""
        if caller in self._held_for:
            self._held_for.remove(caller)
            self.release()

    def leave(self, caller: Caller) -> None:
        self._line.pop(caller, None)
        self.decline(caller)

    def _serve_line(self) -> None:
        while self._free > 0 and self._line:
            caller = next(iter(self._line))
            del self._line[caller]
            self._free -= 1
            self._held_for.add(caller)
            self._offer(caller)
