"""Serves a running worker group: sleeps until a rank calls, returns or dies, or a node changes."""

from __future__ import annotations

import logging
import math
import pickle
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from sunglint.core.refs import ObjectRef
from sunglint.train._errors import describe, is_death
from sunglint.train._group.meetings import Meetings, OnReport
from sunglint.train._group.watchdog import Watchdog
from sunglint.train._worker.messages import Line, Reply

if TYPE_CHECKING:
    from sunglint.train._config import FailureConfig
    from sunglint.train._group.actor_group import ActorGroup
    from sunglint.train._scaling.node_watch import Watch
    from sunglint.train._scaling.policy import ResizeDecision
    from sunglint.train._scaling.preemption import PreemptionInfo
    from sunglint.train._storage.run_folder import RunFolder
    from sunglint.train._validation.validator import Validator

logger = logging.getLogger("sunglint.train")


class Finished(NamedTuple):
    value: Any
    """What rank 0's loop returned."""


class Supervisor:
    """One for each attempt."""

    def __init__(
        self,
        group: ActorGroup,
        folder: RunFolder,
        on_report: OnReport,
        on_return: Callable[[int], None],
        watch: Watch,
        failure_config: FailureConfig,
        on_annotation: Callable[[dict[str, Any]], None],
        validator: Validator | None,
    ) -> None:
        self._validator = validator
        self._group = group
        self._watch = watch
        self._on_return = on_return
        self._meetings = Meetings(
            len(group),
            folder,
            self._send,
            on_report,
            on_annotation,
            lambda: watch.preemption,
            validator is not None,
        )
        self._watchdog = Watchdog(group, self._meetings, failure_config)
        self._loops = {ref: rank for rank, ref in enumerate(group.loops)}
        self._exchanges = group.exchanges
        self._preempted: dict[int, Exception] = {}
        """The dead ranks that the others go on without."""
        self._returned: bytes | str = ""
        for rank in range(len(group)):
            for line in Line:
                self._send(rank, line, None)

    def run(self) -> Finished | ResizeDecision | PreemptionInfo:
        """Serve until every loop has returned, or the watch has news. After news, call it again.

        Raises WorkerGroupError when a rank fails, or the ranks can never meet.
        """
        self._validate(has_ended=False)
        while self._loops:
            watched, validating = self._watch.refs(), self._validation()
            calls = [*watched, *validating, *self._loops, *self._exchanges]
            ready = self._group.wait(calls, 1, self._timeout())
            is_watched = bool(ready) and ready[0] in watched
            is_validated = bool(ready) and ready[0] in validating
            if ready and not is_watched and not is_validated:
                self._take(ready[0])
            if not self._loops:
                break
            if (is_watched or self._watch.timeout() == 0) and (news := self._watch.check()):
                return news
            self._validate(has_ended=is_validated)
            self._meetings.settle()
            self._watchdog.look(self._loops.values(), is_idle=not ready)
        if self._preempted:  # Their share of the work was not done.
            raise self._first_preemption()
        return Finished(_loaded(self._returned))

    def _validation(self) -> list[Any]:
        """The one that is running, in the form that the group waits for."""
        if self._validator is None or (task := self._validator.task) is None:
            return []
        return [task.future if self._group.in_driver else task.ref]

    def _validate(self, has_ended: bool) -> None:
        if self._validator is not None:
            waiter = self._meetings.waiter
            self._validator.advance(waiter, has_ended=has_ended)
            if has_ended and waiter is not None:
                self._watchdog.progress()

    def _take(self, ref: ObjectRef[Any]) -> None:
        is_loop = ref in self._loops
        rank = self._loops.pop(ref) if is_loop else self._exchanges.pop(ref)
        try:
            value = self._group.get(ref)
        except Exception as error:
            if not self._can_do_without(rank, error):
                raise self._group.failure(rank, error) from None
            self._drop(rank, error)
        else:
            if is_loop:
                self._returned = value if rank == 0 else self._returned
                self._on_return(rank)
                self._meetings.barrier.leave(rank)
            elif value is not None:
                self._meetings.receive(rank, value)
        if self._meetings.barrier.can_never_meet():
            raise self._first_preemption()
        self._watchdog.progress()

    def _send(self, rank: int, line: Line, reply: Reply | None) -> None:
        if rank not in self._preempted:
            worker = self._group.workers[rank]
            self._exchanges[self._group.intercom.call(worker, "exchange", line, reply)] = rank

    def _timeout(self) -> float | None:
        due_at = math.inf if self._validator is None else self._validator.due_at
        timeout = min(due_at, self._watchdog.due_at, self._meetings.due_at) - time.monotonic()
        if (watch_s := self._watch.timeout()) is not None:
            timeout = min(timeout, watch_s)
        return None if timeout == math.inf else max(0.0, timeout)

    def _can_do_without(self, rank: int, error: Exception) -> bool:
        # A checkpoint that lacks one rank's files must never be committed.
        owes_files = self._meetings.reports.awaits(rank)
        return is_death(error) and rank in self._watch.expendable and not owes_files

    def _drop(self, rank: int, death: Exception) -> None:
        logger.warning("Rank %d was preempted. The others go on without it.", rank)
        self._preempted[rank] = death
        self._loops = {ref: each for ref, each in self._loops.items() if each != rank}
        for ref in [ref for ref, each in self._exchanges.items() if each == rank]:
            del self._exchanges[ref]
        self._on_return(rank)
        self._meetings.drop(rank)

    def _first_preemption(self) -> Exception:
        return self._group.failure(*next(iter(self._preempted.items())))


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
