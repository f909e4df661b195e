"""What a run's journal says. Each line is a JSON object with `kind`, `at` and `attempt`.

    run        a call of fit() began: run_id, name, path
    state      state, reason, fault
    attempt    the workers are up: workers, by rank
    report     rank 0's metrics, and the checkpoint's name or null
    failure    fault, and the whole text as error
    progress   goodput and step times

Readers pass over the kinds and keys that they don't know.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sunglint.train._faults import Fault, FaultKind
from sunglint.train._growing_file import parts
from sunglint.train._location import Location
from sunglint.train._lock import is_live
from sunglint.train._metrics import Metrics
from sunglint.train._states import State
from sunglint.train._storage import JOURNAL

Record = dict[str, Any]

_ENDS = frozenset(state.name for state in State if state.is_terminal)


@dataclass(frozen=True)
class TimelineEntry:
    """The run entered `state` at the Unix time `at`. Attempts count from 1."""

    at: float
    state: str
    attempt: int
    reason: str | None = None
    fault: Fault | None = None
    """Whose fault that was, if a failure or an abort led here."""

    def __str__(self) -> str:
        clock = f"{datetime.fromtimestamp(self.at):%H:%M:%S.%f}"[:-3]
        return f"{clock}  attempt {self.attempt}  {self.state:<13}  {self.reason or ''}".rstrip()


@dataclass
class Attempt:
    number: int
    started_at: float
    last_at: float
    workers: int | None = None
    reports: int = 0
    outcome: TimelineEntry | None = None
    """The state that ended its training, and why."""
    errors: list[str] = field(default_factory=list)


class Story:
    """A journal's summary, kept up to date one record at a time."""

    def __init__(self) -> None:
        self.timeline: list[TimelineEntry] = []
        self.attempts: list[Attempt] = []
        self.last_metrics: Metrics | None = None
        self.goodput: float | None = None

    @classmethod
    def read(cls, folder: Location) -> Story:
        """As the journal has it."""
        story = cls()
        for record in records(folder):
            with contextlib.suppress(KeyError, TypeError, ValueError):
                story.add(record)
        return story

    @classmethod
    def observe(cls, folder: Location) -> Story:
        """For a reader who does not hold the folder: a run that was killed ends as ABORTED."""
        was_live = is_live(folder)
        story = cls.read(folder)
        if not was_live and (ending := story.missing_end()) and not is_live(folder):
            story.add(ending)
        return story

    @property
    def report_count(self) -> int:
        return sum(attempt.reports for attempt in self.attempts)

    def missing_end(self) -> Record | None:
        """The last record of a run whose process was killed, which it could not write itself."""
        if not self.timeline or self.timeline[-1].state in _ENDS:
            return None
        return {
            "kind": "state",
            "at": self.attempts[-1].last_at,
            "attempt": self.attempts[-1].number,
            "state": State.ABORTED.name,
            "reason": "The process that ran fit() was killed.",
            "fault": Fault(FaultKind.ABORT, "killed").to_dict(),
        }

    def add(self, record: Record) -> None:
        at, number = float(record["at"]), int(record["attempt"])
        if not self.attempts or self.attempts[-1].number < number:
            self.attempts.append(Attempt(number, at, at))
        attempt = next((a for a in reversed(self.attempts) if a.number <= number), None)
        if attempt is None:
            return
        attempt.last_at = max(attempt.last_at, at)
        match record["kind"]:
            case "state":
                entry = TimelineEntry(at, record["state"], number, record["reason"], _fault(record))
                self.timeline.append(entry)
                self._note_outcome(entry)
            case "attempt":
                attempt.workers = len(record["workers"])
            case "report":
                self.last_metrics = dict(record["metrics"])
                attempt.reports += 1
            case "failure":
                attempt.errors.append(str(record["error"]))
            case "progress":
                self.goodput = float(record["goodput"])

    def _note_outcome(self, entry: TimelineEntry) -> None:
        if entry.state in _ENDS or entry.state in ("RESTARTING", "RESCHEDULING", "RESIZING"):
            self.attempts[-1].outcome = entry


def _fault(record: Record) -> Fault | None:
    try:
        return Fault.from_dict(record["fault"])
    except (KeyError, TypeError, ValueError):
        return None


def records(folder: Location) -> Iterator[Record]:
    for part in parts(folder / JOURNAL):
        for line in part.lines():
            try:
                record = json.loads(line)
            except ValueError:
                continue  # A kill or a full disk cut this line short.
            if isinstance(record, dict) and "kind" in record:
                yield record
