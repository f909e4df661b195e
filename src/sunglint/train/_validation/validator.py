"""Carries out the schedule of validations, on the thread that writes the run's folder.

Whoever serves the workers adds `task` and `due_at` to its own wait, and calls `advance` after it.
"""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from sunglint.core import labels, objects, session
from sunglint.core.decorator import remote
from sunglint.core.engine import NodeInfo
from sunglint.core.options import Kind, Options
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.core.uris import scrub
from sunglint.exceptions import RayTaskError
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._errors import describe
from sunglint.train._storage.index import Entry
from sunglint.train._storage.metric_values import Metrics, storable
from sunglint.train._storage.run_folder import RunFolder
from sunglint.train._validation.config import ValidationConfig
from sunglint.train._validation.room import (
    NO_WORKERS,
    Need,
    Room,
    common_bounds,
    find_room,
    lenders,
    obstacle,
)
from sunglint.train._validation.schedule import (
    GiveUp,
    Obstacle,
    Schedule,
    Start,
    Waiter,
    Warn,
    Withdraw,
)
from sunglint.train._validation.task import Task, validate
from sunglint.train._worker.report_types import ReportedCheckpointStatus as Status

logger = logging.getLogger("sunglint.train")

PATIENCE_S = 600.0
"""How long a cluster gets to add a node on which a validation fits."""
_MOST_REASON_CHARACTERS = 1000


class Validation(NamedTuple):
    config: ValidationConfig
    function: ObjectRef[Callable[..., Any]]
    """Its `fn`, with the default `fn_kwargs` bound."""


class Validator:
    """One for each `fit()` that has a ValidationConfig. It outlasts the worker groups."""

    def __init__(
        self,
        validation: Validation,
        folder: RunFolder,
        record: Callable[..., None],
        preload: tuple[str, ...],
    ) -> None:
        self.task: Task | None = None
        self.holdings = NO_WORKERS
        config, self._function = validation
        self._folder = folder
        self._record = record
        self._engine = session.engine()
        given = config.ray_remote_kwargs
        checked = Options().updated(Kind.TASK, given)
        placement = checked.placed(default_cpus=1)["placement"]
        selectors = placement.selectors
        self._is_pinned = placement.node_id is not None and not placement.soft
        if self._is_pinned:
            pin = {labels.NODE_ID: placement.node_id}
            selectors = tuple(labels.Selector.parse(each.to_dict() | pin) for each in selectors)
        self._need = Need(placement.resources, selectors)
        self._is_in_group = placement.group_id is not None
        self.bounds = common_bounds([checked["label_selector"], *checked["fallback_strategy"]])
        options = {"name": "validation", "_preload": preload, "_within": self.bounds.to_dict()}
        if "placement_group" not in given:
            options["scheduling_strategy"] = "DEFAULT"
        self._remote: Any = remote(**options | given)(validate)
        patience_s = PATIENCE_S if self._engine.capabilities.can_grow else 0.0
        self._schedule = Schedule(config.task_config.timeout_s, patience_s)

    @property
    def due_at(self) -> float:
        return self._schedule.due_at

    def advance(self, waiter: Waiter | None = None, *, has_ended: bool = False) -> None:
        """Do all that is due. `has_ended` says that `task` is ready."""
        if has_ended:
            self._collect()
        folder, schedule = self._folder, self._schedule
        while step := schedule.next(
            folder.pending_validation, waiter, self._look, time.monotonic()
        ):
            match step:
                case Start(entry, timeout_s):
                    self._start(entry, timeout_s)
                case Warn(text):
                    logger.warning("%s", text)
                case Withdraw(entry):
                    self.close()
                    self._note(entry, "WITHDRAWN", reason="Its checkpoint was replaced or lost.")
                case GiveUp() if self.task and objects.wait([self.task.ref], timeout=0)[0]:
                    self._collect()  # It ended while the controller was busy.
                case GiveUp(entry, status, reason):
                    self._fail(entry, status, reason)

    def finish(self) -> None:
        """With the workers gone, wait for every validation that is left."""
        waiter = Waiter("fit()", holds_workers=False)
        if count := len(self._folder.pending_validation):
            logger.info("Training has ended. Waiting for %d validation(s).", count)
        self.advance(waiter)
        while self.task is not None:
            left_s = max(0.0, self.due_at - time.monotonic())
            ready, _ = objects.wait([self.task.ref], timeout=None if left_s == math.inf else left_s)
            self.advance(waiter, has_ended=bool(ready))

    def close(self) -> None:
        """End the validation that is running. The index still lists it, for a resumed run."""
        task, self.task = self.task, None
        self._schedule.ended()
        if task is not None:
            task.kill()

    def _start(self, entry: Entry, timeout_s: float | None) -> None:
        need, function, on_loan = self._need, self._remote, 0.0
        nodes = self._engine.nodes()
        if not self._is_in_group and find_room(need, nodes, self.holdings) is Room.ON_LOAN:
            on_loan, function = dict(need.resources)["CPU"], self._borrower(nodes)
            need = need.without_cpus()
        self._note(entry, Status.PENDING_VALIDATION.name, borrowed_cpus=on_loan)
        checkpoint = Checkpoint._at(self._folder.storage.folder / entry.name)
        kwargs = entry.validation.fn_kwargs if entry.validation else {}
        try:
            ref = function.remote(self._function, checkpoint, kwargs, on_loan)
        except (TypeError, ValueError) as error:
            self._fail(entry, Status.VALIDATION_FAILED, describe(error))
        else:
            self.task = Task(ref, need, timeout_s)

    def _borrower(self, nodes: list[NodeInfo]) -> Any:
        """Asking for no CPU, it would fit anywhere, even on a head that was given none."""
        lender = lenders(self._need, nodes, self.holdings)[-1]
        there = NodeAffinitySchedulingStrategy(lender.node_id, soft=not self._is_pinned)
        return self._remote.options(num_cpus=0, scheduling_strategy=there)

    def _collect(self) -> None:
        entry, task = self._schedule.running, self.task
        assert entry is not None
        assert task is not None
        try:
            metrics, node_id = task.result()
        except Exception as error:
            if task.was_late:
                self._fail(*self._schedule.timed_out())
            else:
                frames = error.traceback_str if isinstance(error, RayTaskError) else None
                self._fail(entry, Status.VALIDATION_FAILED, describe(error), frames)
        else:
            self._conclude(entry, Status.VALIDATED, metrics, node_id=node_id)

    def _fail(self, entry: Entry, status: Status, reason: str, frames: str | None = None) -> None:
        reason, frames = scrub(reason)[:_MOST_REASON_CHARACTERS], frames and scrub(frames).rstrip()
        if self.task is not None:
            self.task.kill()
        logger.warning(
            "The validation of %s %s, and the run goes on. %s",
            entry.name,
            "timed out" if status is Status.VALIDATION_TIMEOUT else "failed",
            f"{reason}\n{frames}" if frames else reason,
        )
        self._conclude(entry, status, {}, reason, error=frames)

    def _conclude(
        self, entry: Entry, status: Status, found: Metrics, reason: str | None = None, **more: Any
    ) -> None:
        task, self.task = self.task, None
        self._schedule.ended()
        self._folder.conclude_validation(entry.number, status.name, found, reason)
        seconds = time.monotonic() - task.began if task else 0.0
        self._note(
            entry, status.name, metrics=storable(found), reason=reason, seconds=seconds, **more
        )

    def _note(self, entry: Entry, status: str, **fields: Any) -> None:
        self._record("validation", checkpoint=entry.name, status=status, **fields)

    def _look(self, at_children: bool) -> Obstacle | None:
        task, nodes = self.task, self._engine.nodes()
        if task is None or self._is_in_group:
            return None
        found = self._obstacle_to("It", nodes, task.need)
        if found is None and at_children:
            of_child = functools.partial(self._obstacle_to, "Work that it started", nodes)
            found = next(filter(None, map(of_child, task.unplaced_work(self.bounds))), None)
        return found

    def _obstacle_to(self, who: str, nodes: list[NodeInfo], need: Need) -> Obstacle | None:
        match obstacle(need, nodes, self.holdings):
            case Room.HELD:
                reason = f"{who} needs {need}, which the training workers hold until they stop."
                return Obstacle(reason, ends_with_training=True)
            case Room.NONE:
                found = labels.describe_labels([n.labels for n in nodes if n.alive], need.selectors)
                reason = f"{who} needs {need}, which no node has. {found}"
                return Obstacle(reason, ends_with_training=False)
        return None
