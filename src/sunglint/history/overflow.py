"""What is kept of events while they cannot be stored. Pure.

Successes shrink to counts, and logs go. Failures and library events are kept up to an allowance.
Whatever else has an id keeps its latest snapshot, so the size follows the engine's own state and
not the length of the outage.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

import msgspec

from sunglint.history.events import (
    ENDED_STATES,
    Event,
    FeedCounters,
    Id,
    LibraryEvent,
    LogChunk,
    MetricReport,
    TaskAttempt,
)
from sunglint.history.wire import Batch, Dropped

_EVENT_BYTES = 400


class Overflow:
    """Owned by one thread."""

    def __init__(self, since: float, allowance_bytes: int) -> None:
        """No attempt submitted after `since` has been passed on."""
        self.dropped = 0
        self._since = since
        self._room = allowance_bytes
        self._open: dict[tuple[Id, int], TaskAttempt] = {}
        self._latest: dict[Hashable, Event] = {}
        self._kept: list[Event] = []
        self._ended: Counter[tuple[Id, str]] = Counter()
        self._stale: list[tuple[Id, int]] = []
        self._others: Counter[str] = Counter()

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if isinstance(event, TaskAttempt):
                self._add_attempt(event)
            elif isinstance(event, LogChunk):
                self._drop("logs")
            elif isinstance(event, LibraryEvent):
                if not self._keep(event, len(repr(event.fields))):
                    self._drop("library_events")
            elif isinstance(event, MetricReport):
                if not self._keep(event, _EVENT_BYTES * len(event.series)):
                    self._drop("metrics")
            else:
                self._add_snapshot(event)

    def add_dropped(self, dropped: Dropped) -> None:
        """Take over what an earlier buffer has dropped, and counted as such."""
        for definition_id, state, count in dropped.ended:
            self._ended[definition_id, state] += count
        for key in dropped.stale:
            self._open.pop(key, None)
        self._stale += dropped.stale
        self._others.update(dropped.others)

    def messages(self) -> tuple[Batch, Dropped]:
        ended = [(*key, count) for key, count in self._ended.items()]
        return (
            Batch([*self._latest.values(), *self._open.values(), *self._kept]),
            Dropped(ended, self._stale, dict(self._others)),
        )

    def _add_attempt(self, attempt: TaskAttempt) -> None:
        key = (attempt.task_id, attempt.attempt_number)
        if attempt.state not in ENDED_STATES:
            self._open[key] = attempt
            return
        self._open.pop(key, None)
        if attempt.state == "FAILED" and self._keep(attempt, len(attempt.error_message or "")):
            return
        self.dropped += 1
        self._ended[attempt.definition_id, attempt.state] += 1
        if attempt.submitted_at <= self._since:
            self._stale.append(key)

    def _add_snapshot(self, event: Event) -> None:
        # The first field of each of these is its id.
        identifier = None if isinstance(event, FeedCounters) else msgspec.structs.astuple(event)[0]
        key = (type(event), identifier)
        if getattr(event, "at", 0) >= getattr(self._latest.get(key), "at", 0):
            self._latest[key] = event

    def _keep(self, event: Event, size: int) -> bool:
        if self._room < size + _EVENT_BYTES:
            return False
        self._room -= size + _EVENT_BYTES
        self._kept.append(event)
        return True

    def _drop(self, kind: str) -> None:
        self.dropped += 1
        self._others[kind] += 1
