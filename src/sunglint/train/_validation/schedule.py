"""Decides which validation runs, and when one is spoken of or given up. No I/O.

They run one at a time, oldest first. The queue is the run's index, so it outlives any process.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sunglint.train._group.stalls import Reminder
from sunglint.train._storage.index import Entry
from sunglint.train._worker.report_types import ReportedCheckpointStatus as Status

FIRST_WARNING_S = 5.0
_UNAWAITED_S = 60.0
"""A look at what a validation has started holds up `report()`, so only long ones get it unasked."""


class Waiter(NamedTuple):
    """Who cannot go on until the validations have ended."""

    name: str
    holds_workers: bool
    """The workers keep their resources for as long as this lasts."""


class Obstacle(NamedTuple):
    """Why a validation cannot get on."""

    reason: str
    ends_with_training: bool


class Start(NamedTuple):
    entry: Entry
    timeout_s: float | None


class Withdraw(NamedTuple):
    """The checkpoint was replaced by another of its name, or was lost."""

    entry: Entry


class GiveUp(NamedTuple):
    entry: Entry
    status: Status
    reason: str


class Warn(NamedTuple):
    text: str


Step = Start | Withdraw | GiveUp | Warn


class Schedule:
    def __init__(self, default_timeout_s: float | None, patience_s: float) -> None:
        """`patience_s` is how long to wait for a node that may yet join."""
        self.running: Entry | None = None
        self._default_timeout_s = default_timeout_s
        self._patience_s = patience_s
        self._timeout_s = self._deadline = self._look_at = math.inf
        self._reminder = Reminder(FIRST_WARNING_S)
        self._checkup = Reminder(FIRST_WARNING_S)
        """When to look into a slow validation, whether or not anyone waits for it."""
        self._began = math.inf
        self._waiter: Waiter | None = None
        self._obstacle: Obstacle | None = None
        self._stuck_since = math.inf
        """It carries over, so that a long queue does not wait for the same node many times."""

    @property
    def due_at(self) -> float:
        if self.running is None:
            return math.inf
        return min(self._deadline, self._look_at, self._checkup.due_at, self._reminder.due_at)

    def timed_out(self) -> GiveUp:
        assert self.running is not None
        reason = f"It did not finish within timeout_s={self._timeout_s:g}."
        if self._obstacle is not None:
            reason += f" {self._obstacle.reason}"
        return GiveUp(self.running, Status.VALIDATION_TIMEOUT, reason)

    def ended(self) -> None:
        self.running = None
        if self._obstacle is None:
            self._stuck_since = math.inf

    def next(
        self,
        pending: Mapping[int, Entry],
        waiter: Waiter | None,
        look: Callable[[bool], Obstacle | None],
        now: float,
    ) -> Step | None:
        """Call it until it gives None. `look` finds what is in the running validation's way.

        It is told whether to look at the work that the validation started too, which costs more.
        """
        if waiter != self._waiter:
            self._waiter = waiter
            self._reminder.follow(None if waiter is None else now)
            if self._obstacle is not None:
                self._look_at = now
        if self.running is None:
            return self._start(next(iter(pending.values())), now) if pending else None
        if (listed := pending.get(self.running.number)) is None or listed.at != self.running.at:
            return Withdraw(self.running)
        if now >= self._deadline:
            self._obstacle = look(True)
            return self.timed_out()
        if self._checkup.take(now) or now >= min(self._look_at, self._reminder.due_at):
            is_slow = now >= self._began + (FIRST_WARNING_S if waiter else _UNAWAITED_S)
            if step := self._judge(look(is_slow), is_slow, now):
                return step
        if waiter is not None and (waited_s := self._reminder.take(now)):
            behind = f", and for {len(pending) - 1} more after it" * (len(pending) > 1)
            why = f" {self._obstacle.reason}" if self._obstacle else ""
            return Warn(
                f"{waiter.name} has waited {waited_s:.0f} s for the validation of "
                f"{self.running.name}{behind}.{why}"
            )
        return None

    def _start(self, entry: Entry, now: float) -> Start:
        timeout_s = (entry.validation and entry.validation.timeout_s) or self._default_timeout_s
        self.running, self._timeout_s = entry, timeout_s or math.inf
        self._deadline, self._look_at = now + self._timeout_s, now
        self._checkup = Reminder(FIRST_WARNING_S)
        self._checkup.follow(now)
        self._began = now
        return Start(entry, timeout_s)

    def _judge(self, obstacle: Obstacle | None, is_sure: bool, now: float) -> GiveUp | Warn | None:
        assert self.running is not None
        is_news, self._obstacle = obstacle != self._obstacle, obstacle
        is_deadlock = self._waiter is not None and self._waiter.holds_workers
        if obstacle is None and not is_sure:
            self._look_at = math.inf
        elif obstacle is None or (obstacle.ends_with_training and not is_deadlock):
            self._stuck_since = self._look_at = math.inf
        else:
            self._stuck_since = min(self._stuck_since, now)
            self._look_at = self._stuck_since + self._patience_s
            if now >= self._look_at:
                reason = obstacle.reason
                if self._waiter is not None and obstacle.ends_with_training:
                    reason += f" {self._waiter.name} was waiting for it, so they never would."
                return GiveUp(self.running, Status.VALIDATION_FAILED, reason)
        if obstacle is not None and is_news:
            return Warn(f"The validation of {self.running.name} is waiting. {obstacle.reason}")
        return None
