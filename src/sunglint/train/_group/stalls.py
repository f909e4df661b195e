"""Decides when a wait has lasted long enough to be looked at, spoken of or ended. No I/O."""

from __future__ import annotations

import math

_LONGEST_INTERVAL_S = 3600.0


class Reminder:
    """Falls due `first_s` into a wait, and then at intervals that double."""

    def __init__(self, first_s: float) -> None:
        self.first_s = first_s
        self.since: float | None = None
        self.due_at = math.inf

    def follow(self, since: float | None) -> None:
        """Say when the present wait began, or with None that there is none."""
        if since != self.since:
            self.since = since
            self.due_at = math.inf if since is None else since + self.first_s

    def take(self, now: float) -> float | None:
        """If it is due, return how long the wait has lasted."""
        if self.since is None or now < self.due_at:
            return None
        waited_s = now - self.since
        self.due_at = now + min(waited_s, max(self.first_s, _LONGEST_INTERVAL_S))
        return waited_s


class StallClock:
    """Times the silence of a whole group. Any rank's call, upload or return is progress."""

    def __init__(self, warning_s: float | None, timeout_s: float | None, now: float) -> None:
        self.timeout_s = timeout_s or math.inf
        self._warning = Reminder(warning_s or math.inf)
        self._warning.follow(now)
        self._has_warned = False
        self._since = now

    @property
    def due_at(self) -> float:
        return min(self._warning.due_at, self._since + self.timeout_s)

    def progress(self, now: float) -> None:
        if self._has_warned:
            # That silence ended well, so a loop with long epochs is not warned about in each.
            self._warning.first_s = max(self._warning.first_s, 2 * (now - self._since))
        self._has_warned, self._since = False, now
        self._warning.follow(now)

    def has_timed_out(self, now: float) -> bool:
        return now >= self._since + self.timeout_s

    def take_warning(self, now: float) -> float | None:
        """If a warning is due, return how long the silence has lasted."""
        silent_s = self._warning.take(now)
        self._has_warned |= silent_s is not None
        return silent_s
