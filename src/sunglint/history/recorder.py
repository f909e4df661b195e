"""What the writer holds between commits, and what it does when the store fails.

A failed commit loses nothing at first: its events wait for the next try. Once they fill the
buffer they are thinned by `Overflow`, exactly as in a feed.
"""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from sunglint.history.events import Event, FeedCounters, MetricReport, NodeUsage
from sunglint.history.home import history_dir
from sunglint.history.limits import Limits
from sunglint.history.overflow import Overflow
from sunglint.history.wire import Batch, Dropped, End

if TYPE_CHECKING:
    from sunglint.history.store import Store

METRICS_ONLY = (MetricReport, NodeUsage, FeedCounters)

_LONGEST_RETRY_S = 30.0
_DECODED_TO_ENCODED_SIZE = 4


class Recorder:
    """Owned by one thread."""

    def __init__(self, session_name: str, engine: str, limits: Limits) -> None:
        self.stored = 0
        self.dropped = 0
        self.waiting_bytes = 0
        self.retry_at: float | None = None
        """On the monotonic clock, after a failed commit."""
        self._folder = os.path.join(history_dir(), session_name)
        self._engine = engine
        self._limits = limits
        self._started_at = time.time()
        self._store: Store | None = None
        self._events: list[Event] = []
        self._drops: list[Dropped] = []
        self._overflow: Overflow | None = None
        self._received = 0
        self._retry_delay = 0.5
        self._has_warned = self._ended_cleanly = False

    @property
    def is_full(self) -> bool:
        return self.retry_at is None and len(self._events) >= self._limits.batch_size

    def add(self, message: Batch | Dropped | End) -> None:
        if isinstance(message, End):
            self._ended_cleanly = True
        elif isinstance(message, Dropped):
            self._drops.append(message)
            self._received += message.others.get("invalid", 0)
            self.dropped += message.others.get("invalid", 0)
        else:
            self._events += message.events
            self._received += len(message.events)
        size = self.waiting_bytes * _DECODED_TO_ENCODED_SIZE
        if self.retry_at is not None and size >= self._limits.buffer_bytes:
            self._thin()

    def commit(self, *, closing: bool = False) -> str | None:
        """Try to store what is waiting. Return a warning at the first failure."""
        # Imported here, so that a session's start does not wait for them.
        import sqlite3

        from sunglint.history.store import Store

        events, drops = self._events, self._drops
        if self._overflow is not None:
            kept, dropped = self._overflow.messages()
            events, drops = [*kept.events, *events], [dropped, *drops]
        try:
            if self._store is None:
                self._store = Store(self._folder, self._engine, self._started_at, self._limits)
            self._store.write(events, drops)
            self._events, self._drops, self._overflow, self.waiting_bytes = [], [], None, 0
            self.stored = self._received - self.dropped
            self._store.keep_within_limits()
            if closing:
                self._store.end_session(self._ended_cleanly)
        except (sqlite3.Error, OSError) as error:
            return self._fail(error)
        if self.retry_at is not None:
            self._store.mark_incomplete(False)
        self.retry_at, self._retry_delay = None, 0.5
        return None

    def close(self) -> str | None:
        warning = self.commit(closing=True)
        if self._store is not None:
            self._store.close()
        if warning and (lost := self._received - self.stored):
            return f"{warning} {lost:,} events were dropped."
        return warning

    def _thin(self) -> None:
        if self._overflow is None:
            since = 0.0 if self._store is None else time.time()
            self._overflow = Overflow(since, self._limits.buffer_bytes)
        self.dropped -= self._overflow.dropped
        self._overflow.add(each for each in self._events if not isinstance(each, METRICS_ONLY))
        self.dropped += self._overflow.dropped
        for dropped in self._drops:
            self._overflow.add_dropped(dropped)
        self._events, self._drops, self.waiting_bytes = [], [], 0

    def _fail(self, error: Exception) -> str | None:
        if self._store is not None:
            self._store.mark_incomplete(True)
        self.retry_at = time.monotonic() + self._retry_delay
        self._retry_delay = min(2 * self._retry_delay, _LONGEST_RETRY_S)
        if self._has_warned:
            return None
        self._has_warned = True
        return (
            f"The history cannot be written to {self._folder}: {error}. The program goes on "
            "without it until that is mended. SUNGLINT_HOME chooses another folder."
        )
