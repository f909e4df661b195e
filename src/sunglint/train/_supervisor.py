"""Serves a running worker group: sleeps until a rank reports, returns or dies."""

from __future__ import annotations

import contextlib
import logging
import pickle
import time
from collections.abc import Callable
from typing import Any

from sunglint.core import objects
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import RayError
from sunglint.train._barrier import Barrier, Message, Proceed, Reply, Report, Upload
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._errors import describe, name_ranks
from sunglint.train._metrics import Metrics
from sunglint.train._run_folder import RunFolder
from sunglint.train._worker import Activity
from sunglint.train._worker_group import FIRST_WARNING_S, WorkerGroup

logger = logging.getLogger("sunglint.train")

_FIRST_LOOK_S = 2.0
_ANSWER_S = 2.0


class Supervisor:
    def __init__(
        self,
        group: WorkerGroup,
        folder: RunFolder,
        on_report: Callable[[list[Metrics], Checkpoint | None], None],
        on_return: Callable[[int], None],
    ) -> None:
        self._group = group
        self._folder = folder
        self._on_report = on_report
        self._on_return = on_return
        self._barrier = Barrier(len(group))
        self._exchanges: dict[ObjectRef[Any], int] = {}
        self._uploading: tuple[list[Report], str] | None = None
        self._waiting_since: float | None = None
        self._next_look_s = _FIRST_LOOK_S
        self._collectives: list[int | None] | None = None

    def run(self) -> Any:
        """Return rank 0's value once every loop has returned, or raise WorkerGroupError."""
        loops = {ref: rank for rank, ref in enumerate(self._group.loops)}
        values = {}
        self._answer_all(None)
        while loops:
            ready, _ = objects.wait([*loops, *self._exchanges], timeout=self._until_next_look())
            if not ready:
                self._look_at_stragglers()
                continue
            ref = ready[0]
            is_loop = ref in loops
            rank = loops.pop(ref) if is_loop else self._exchanges.pop(ref)
            try:
                value = objects.get(ref)
            except Exception as error:
                raise self._group.failure(rank, error) from None
            if is_loop:
                values[rank] = value
                self._on_return(rank)
                self._barrier.leave(rank)
            elif value is not None:
                self._receive(rank, value)
        return _loaded(values[0])

    def _receive(self, rank: int, message: Message) -> None:
        messages = self._barrier.arrive(rank, message)
        if messages is None:
            self._waiting_since = self._waiting_since or time.monotonic()
            return
        self._waiting_since, self._next_look_s, self._collectives = None, _FIRST_LOOK_S, None
        checkpoint = None
        if self._uploading is None:
            reports = [each for each in messages if isinstance(each, Report)]
            if any(report.has_checkpoint for report in reports):
                self._uploading = reports, self._folder.new_upload()
                self._answer_all(Upload(self._uploading[1]))
                return
        else:
            (reports, upload), self._uploading = self._uploading, None
            metrics = dict(reports[0].metrics)  # A callback may change the one that it is given.
            checkpoint = self._folder.commit(upload, reports[0].folder_name, metrics)
        # The ranks train on while the callbacks run. The next report waits for them.
        self._answer_all(Proceed(checkpoint))
        self._on_report([report.metrics for report in reports], checkpoint)

    def _answer_all(self, reply: Reply | None) -> None:
        for rank, worker in enumerate(self._group.workers):
            self._exchanges[worker.exchange.remote(reply)] = rank

    def _until_next_look(self) -> float | None:
        if self._waiting_since is None:
            return None
        return max(0.0, self._waiting_since + self._next_look_s - time.monotonic())

    def _look_at_stragglers(self) -> None:
        """Some ranks wait in report(). Tell a deadlock from a rank that is merely slow."""
        waited_s = self._next_look_s
        self._next_look_s += min(waited_s, 600)
        activities = self._activities()
        waiting, absent = self._barrier.waiting, self._barrier.absent
        # Sends and receives are counted too, so healthy ranks' counts may differ. Only when no
        # absent rank is at work of its own can none of them come.
        blocked = all(activities[rank].in_collective for rank in absent)
        counts = [each.collectives for each in activities]
        # Seen twice, so that a collective on a side thread has had time to be matched.
        stuck = ranks_ahead(counts, waiting, absent)
        if blocked and stuck and counts == self._collectives:
            raise self._barrier.mismatch(
                stuck, "began a collective operation, which waits for the ranks in report()"
            )
        self._collectives = counts if blocked else None
        if waited_s >= FIRST_WARNING_S:
            logger.warning(
                "report() has waited %.0f s for %s.\n%s",
                waited_s,
                name_ranks(absent),
                "".join(f"Rank {rank} is at:\n{activities[rank].stack}" for rank in absent),
            )

    def _activities(self) -> list[Activity]:
        refs = [worker.activity.remote() for worker in self._group.workers]
        answered = set(objects.wait(refs, num_returns=len(refs), timeout=_ANSWER_S)[0])
        activities = [Activity("  (no answer)\n", None)] * len(refs)
        for rank, ref in enumerate(refs):
            if ref in answered:
                with contextlib.suppress(RayError):  # A death also fails the rank's loop.
                    activities[rank] = objects.get(ref)
        return activities


def _loaded(returned: bytes | str) -> Any:
    """The training is done, and is not thrown away because its value cannot travel."""
    try:
        if isinstance(returned, bytes):
            return pickle.loads(returned)
    except Exception as error:
        returned = describe(error)
    logger.warning(
        "Result.return_value is None, because what the training loop returned cannot be pickled "
        "or loaded. For a model, return its state_dict(). %s",
        returned,
    )
    return None


def ranks_ahead(counts: list[int | None], waiting: list[int], absent: list[int]) -> list[int]:
    """The absent ranks that have begun a collective which some waiting rank has not."""
    known = [count for rank in waiting if (count := counts[rank]) is not None]
    return [rank for rank in absent if known and (counts[rank] or 0) > min(known)]
