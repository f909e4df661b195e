"""What a run's journal says. Each line is a JSON object with `kind`, `at` and `attempt`.

    run        a call of fit() began: run_id, name, path, and its caller's ids
    state      state, reason, fault
    attempt    the workers are up: workers, by rank
    report     rank 0's metrics, and the checkpoint's name or null
    failure    fault, and the whole text as error
    progress   goodput and step times
    ingest     dataset, and the dropped_rows that equal splitting left out in this attempt
    validation checkpoint and status: at its start, and at its end with metrics, reason, seconds
    annotation rank, message, severity, fields

Readers pass over the kinds and keys that they don't know.
"""

from __future__ import annotations

import json
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from sunglint.core.storage.location import Location
from sunglint.core.storage.lock import is_live
from sunglint.history.training_runs import ATTEMPT_ENDS, KILLED
from sunglint.train._controller.states import State
from sunglint.train._faults import Fault
from sunglint.train._storage.growing_file import parts
from sunglint.train._storage.index import LATEST_TIME
from sunglint.train._storage.layout import JOURNAL
from sunglint.train._storage.metric_values import Metrics

logger = logging.getLogger("sunglint.train")

Record = dict[str, Any]

ENDS = frozenset(state.name for state in State if state.is_terminal)
_NEEDED: dict[str, dict[str, Any]] = {
    "state": {"state": str, "reason": str | None},
    "progress": {"goodput": float | None},
    "attempt": {"workers": list},
    "report": {"metrics": dict},
    "failure": {"error": str},
    "validation": {"checkpoint": str, "status": str, "metrics": dict | None},
    "ingest": {"dataset": str, "dropped_rows": int},
}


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
        self.validations: list[Record] = []
        """The last record of each."""
        self.dropped_rows: Counter[str] = Counter()

    @classmethod
    def read(cls, folder: Location) -> Story:
        """As the journal has it."""
        story = cls()
        for record in records(folder):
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
        if not self.timeline or self.timeline[-1].state in ENDS:
            return None
        last = self.attempts[-1]
        return {"kind": "state", "at": last.last_at, "attempt": last.number, **KILLED}

    def add(self, record: Record) -> None:
        at, number = record["at"], record["attempt"]
        if not self.attempts or self.attempts[-1].number < number:
            self.attempts.append(Attempt(number, at, at))
        attempt = self.attempts[-1]
        attempt.last_at = max(attempt.last_at, at)
        match record["kind"]:
            case "state":
                state, reason = record["state"], record.get("reason")
                self.timeline.append(TimelineEntry(at, state, number, reason, _fault(record)))
                if state in ATTEMPT_ENDS:
                    attempt.outcome = self.timeline[-1]
            case "attempt":
                attempt.workers = len(record["workers"])
            case "report":
                self.last_metrics = record["metrics"]
                attempt.reports += 1
            case "failure":
                attempt.errors.append(record["error"])
            case "ingest":
                self.dropped_rows[record["dataset"]] += record["dropped_rows"]
            case "validation":
                self._add_validation(record)
            case "progress":
                self.goodput = record.get("goodput")

    def _add_validation(self, record: Record) -> None:
        # They run one at a time, and one that was cut short is the first to run again.
        last = self.validations[-1] if self.validations else {}
        if (
            last.get("status") == "PENDING_VALIDATION"
            and last["checkpoint"] == record["checkpoint"]
        ):
            self.validations.pop()
        self.validations.append(record)


def _fault(record: Record) -> Fault | None:
    try:
        return Fault._from_dict(record["fault"])
    except (KeyError, TypeError, ValueError):
        return None


def records(folder: Location) -> Iterator[Record]:
    unreadable = 0
    for part in parts(folder / JOURNAL):
        for line in part.lines():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                # A last line with no end may be one that a live run is writing.
                unreadable += line.endswith(b"\n") and not line.isspace()
                continue
            if _is_sound(record):
                yield record
            else:
                unreadable += 1
    if unreadable:
        logger.warning(
            "Skipped %d unreadable line(s) of %s. A kill or a full disk can cut a line short.",
            *(unreadable, folder / JOURNAL),
        )


def _is_sound(record: Any) -> bool:
    if not isinstance(record, dict) or not isinstance(record.get("kind"), str):
        return False
    needed = {"at": int | float, "attempt": int, **_NEEDED.get(record["kind"], {})}
    is_typed = all(isinstance(record.get(name), kind) for name, kind in needed.items())
    return is_typed and 0 <= record["at"] <= LATEST_TIME
