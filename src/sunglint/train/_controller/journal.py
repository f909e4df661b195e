"""Writes the story of a run (`_storage/story.py`) to its folder, and the same to the history."""

from __future__ import annotations

import itertools
import json
import time
from typing import TYPE_CHECKING, Any

from sunglint.core import session
from sunglint.core.uris import scrub
from sunglint.history.events import LibraryEvent
from sunglint.train._controller.states import State, TrainControllerState
from sunglint.train._hooks.manager import BuiltInCallback
from sunglint.train._storage.metric_values import Metrics, storable
from sunglint.train._storage.story import Record, Story
from sunglint.train.callback import TrainRunContext, UserCallback, WorkerGroupCallback

if TYPE_CHECKING:
    from sunglint.train._checkpoint import Checkpoint
    from sunglint.train._errors import TrainingFailedError
    from sunglint.train._group.worker_group import WorkerGroup
    from sunglint.train._storage.run_folder import RunFolder

_LAST_RECORDS_S = 2.0


class Journal(BuiltInCallback, WorkerGroupCallback, UserCallback):
    def __init__(self, folder: RunFolder, run: TrainRunContext) -> None:
        self._place = folder.storage.folder
        self._file = folder.journal_file
        self._run = run
        self._sequence = itertools.count()
        self._has_begun = False
        self._caller = _caller()
        self.story = Story.read(self._place)
        if ending := self.story.missing_end():
            self._append(ending)
        self.attempt = self.story.attempts[-1].number + 1 if self.story.attempts else 1

    def record(self, kind: str, **fields: Any) -> None:
        """Add a record of another kind, with values that JSON holds."""
        self._record(kind, time.time(), **fields)

    def after_run_state(self, entered: TrainControllerState) -> None:
        self.attempt = entered.attempt
        if not self._has_begun:
            self._has_begun = True
            place = self._place
            # Without a URI, a path on the user's own filesystem object leads nowhere.
            address = place.path if place.is_local else place.uri
            fields = {"run_id": self._run.run_id, "name": place.name, "path": address}
            self._record("run", entered.at, **fields, **self._caller)
        self._record(
            "state",
            entered.at,
            state=entered.state.name,
            reason=entered.reason and scrub(entered.reason),
            fault=entered.fault and entered.fault.to_dict(),
        )
        if entered.state is not State.RUNNING:  # The workers are not kept waiting for a store.
            self._file.flush()
        if entered.is_terminal() and "job_id" not in self._caller and session.current is not None:
            # A worker may be killed once fit() has returned, and the run would read as killed.
            session.current.sync_history(_LAST_RECORDS_S)

    def after_worker_group_start(self, worker_group: WorkerGroup) -> None:
        actors = worker_group._actors
        workers = [
            {"actor_id": actor_id, "node_id": where.node_id, "pid": where.pid}
            for actor_id, where in zip(actors.actor_ids, actors.locations, strict=True)
        ]
        self.record("attempt", workers=workers)

    def after_report(
        self, run_context: TrainRunContext, metrics: list[Metrics], checkpoint: Checkpoint | None
    ) -> None:
        name = checkpoint and checkpoint.path.removeprefix(self._place.path).lstrip("/")
        self.record("report", metrics=storable(metrics[0]), checkpoint=name)
        self.story.last_metrics = dict(metrics[0])

    def after_failure(self, error: TrainingFailedError, text: str) -> None:
        self.record("failure", fault=error.fault.to_dict(), error=scrub(text))

    def _record(self, kind: str, at: float, **fields: Any) -> None:
        fields = {"attempt": self.attempt, **fields}
        event = LibraryEvent(f"train.{kind}", self._run.run_id, next(self._sequence), at, fields)
        self._append({"kind": kind, "at": at, **fields})
        if (engine := session.current) is not None:
            engine.record([event])

    def _append(self, record: Record) -> None:
        self._file.write(json.dumps(record).encode() + b"\n")
        self.story.add(record)


def _caller() -> dict[str, str]:
    """Who called `fit()`. If that ends first, the history ends the run (`training_runs.py`)."""
    identity = session.engine().identity()
    if identity.actor_id is not None:
        return {"worker_id": identity.worker_id, "actor_id": identity.actor_id}
    if identity.task_id is not None:
        return {"worker_id": identity.worker_id}
    return {"job_id": identity.job_id}
