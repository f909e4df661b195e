"""The story of a run: one JSON object a line in its folder, and the same in the history."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

from sunglint.core import session
from sunglint.history.events import LibraryEvent
from sunglint.train._callbacks import RunCallback, TrainRunContext
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._metrics import Metrics, storable
from sunglint.train._run_folder import JOURNAL
from sunglint.train._state_machine import Announce, State, is_terminal

if TYPE_CHECKING:
    from sunglint.train._worker_group import WorkerGroup


@dataclass(frozen=True)
class TimelineEntry:
    """The run entered `state` at the Unix time `at`. Attempts count from 1."""

    at: float
    state: str
    attempt: int
    reason: str | None = None

    def __str__(self) -> str:
        clock = f"{datetime.fromtimestamp(self.at):%H:%M:%S.%f}"[:-3]
        return f"{clock}  attempt {self.attempt}  {self.state:<13}  {self.reason or ''}".rstrip()


class Story:
    """What a journal says, kept up to date one record at a time."""

    def __init__(self) -> None:
        self.timeline: list[TimelineEntry] = []
        self.last_metrics: Metrics | None = None
        self.last_at = 0.0

    @classmethod
    def read(cls, folder: str) -> Story:
        story = cls()
        for record in _records(os.path.join(folder, JOURNAL)):
            story.add(record)
        return story

    def add(self, record: dict[str, Any]) -> None:
        self.last_at = record["at"]
        if record["kind"] == "state":
            fields = (record[name] for name in ("at", "state", "attempt", "reason"))
            self.timeline.append(TimelineEntry(*fields))
        elif record["kind"] == "report":
            self.last_metrics = record["metrics"]


def _records(path: str) -> Iterator[dict[str, Any]]:
    if not os.path.exists(path):
        return
    with open(path, "rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue  # A kill or a full disk cut this line short.


class Journal(RunCallback):
    def __init__(self, folder: str, run: TrainRunContext) -> None:
        self.story = Story.read(folder)
        self._folder = folder
        self._run = run
        self._sequence = itertools.count()
        self._may_be_torn = True
        self.attempt = self.story.timeline[-1].attempt + 1 if self.story.timeline else 1

    def after_controller_state_update(self, entered: Announce) -> None:
        if entered.state is State.INITIALIZING:
            self._close_killed_run()
            name = self._run.run_config.name
            self._record("run", entered.at, run_id=self._run.run_id, name=name, path=self._folder)
        self.attempt = entered.attempt
        self._record("state", entered.at, state=entered.state.name, reason=entered.reason)

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        workers = [
            {"actor_id": worker._actor_id.hex(), "node_id": where.node_id, "pid": where.pid}
            for worker, where in zip(worker_group.workers, worker_group.locations, strict=True)
        ]
        self._record("attempt", time.time(), workers=workers)

    def after_report(
        self, run_context: TrainRunContext, metrics: list[Metrics], checkpoint: Checkpoint | None
    ) -> None:
        name = None if checkpoint is None else os.path.basename(checkpoint.path)
        self._record("report", time.time(), metrics=storable(metrics[0]), checkpoint=name)
        self.story.last_metrics = dict(metrics[0])

    def record_failure(self, text: str) -> None:
        self._record("failure", time.time(), error=text)

    def _close_killed_run(self) -> None:
        timeline = self.story.timeline
        if timeline and not is_terminal(State[timeline[-1].state]):
            self._append(
                {"kind": "state", "at": self.story.last_at, "attempt": timeline[-1].attempt}
                | {"state": State.ABORTED.name, "reason": "The process that ran fit() was killed."}
            )

    def _record(self, kind: str, at: float, **fields: Any) -> None:
        fields = {"attempt": self.attempt, **fields}
        event = LibraryEvent(f"train.{kind}", self._run.run_id, next(self._sequence), at, fields)
        self._append({"kind": kind, "at": at, **fields})
        if (engine := session.current) is not None:
            engine.record([event])

    def _append(self, record: dict[str, Any]) -> None:
        self.story.add(record)
        with open(os.path.join(self._folder, JOURNAL), "a+b") as file:
            if self._may_be_torn and file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.write(b"\n")
            self._may_be_torn = True
            file.write(json.dumps(record).encode() + b"\n")
        self._may_be_torn = False
