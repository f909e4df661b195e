"""Joins the two witnesses' reports of each call into the history's task attempts. It is pure.

Reports come in any order, and those of a process that died may never come. The caller has the last
word on a call's outcome. A call whose story is whole is written at once, and only once. Any other
is written as far as it is known when it is due, so that a short call costs one event.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import NamedTuple

from sunglint.engines.ray.reports import Ran, Settled, Submitted
from sunglint.history.events import TaskAttempt

SHOW_AFTER_S = 0.5
"""How long a call may be open before the history hears of it."""
GRACE_S = 3.0
"""How long to wait for the other witness."""
_REMEMBERED = 100_000
_RAISED = "TASK_EXECUTION_EXCEPTION"
_RAN_TO_ITS_END = (None, _RAISED)


class Loss(NamedTuple):
    at: float
    error_type: str | None
    message: str | None


class _Call:
    __slots__ = ("caller", "last", "runs", "settled", "submitted", "written")

    def __init__(self, written: int) -> None:
        self.submitted: Submitted | None = None
        self.caller: str | None = None
        self.runs: dict[int, Ran] = {}
        self.settled: Settled | None = None
        self.last = 0
        """The number of the latest attempt that is known of."""
        self.written = written
        """How many attempts have been written as ended."""

    def lacks_a_report(self) -> bool:
        """Whether something has happened that its other witness should also have seen."""
        last = self.last
        run = self.runs.get(last)
        has_ended = run is not None and run.ended_at is not None
        if self.submitted is None:
            return True
        for attempt in range(self.written, last):
            if attempt not in self.runs or self.runs[attempt].ended_at is None:
                return True
        if self.settled is not None:
            return self.settled.error_type in _RAN_TO_ITS_END and not has_ended
        is_constructor = self.submitted.actor_id == self.submitted.task_id
        return has_ended and self.written <= last and not is_constructor


class Ledger:
    """Owned by one thread."""

    def __init__(self) -> None:
        self._calls: dict[str, _Call] = {}
        self._changed: dict[str, None] = {}
        self._to_show: dict[str, float] = {}
        self._in_grace: dict[str, float] = {}
        self._dependants: dict[str, list[str]] = {}
        self._lost_workers: dict[str, Loss] = {}
        self._closed: OrderedDict[str, int] = OrderedDict()
        """The latest calls to end, with how many attempts were written: a report may be late."""
        self._raised: set[str] = set()
        """Those of `_closed` that ended with an exception."""

    @property
    def is_quiet(self) -> bool:
        """Whether `events` has nothing to give until something more is reported."""
        return not (self._changed or self._to_show or self._in_grace)

    @property
    def awaits_reports(self) -> bool:
        return bool(self._in_grace)

    def submitted(self, report: Submitted, caller: str) -> None:
        if report.task_id not in self._closed:
            call = self._open(report.task_id)
            call.submitted, call.caller = report, caller
            for awaited in report.awaits:
                if awaited in self._calls:
                    self._dependants.setdefault(awaited, []).append(report.task_id)

    def ran(self, report: Ran) -> None:
        if report.attempt >= self._closed.get(report.task_id, 0):
            call = self._open(report.task_id)
            call.last = max(call.last, report.attempt + report.is_retried)
            if report.ended_at is not None or report.attempt not in call.runs:
                call.runs[report.attempt] = report

    def settled(self, report: Settled) -> None:
        if report.task_id not in self._closed:
            call = self._open(report.task_id)
            call.settled, call.last = report, max(call.last, report.attempts - 1)

    def actor_died(self, actor_id: str, loss: Loss) -> None:
        """Nobody holds a ref to a constructor's result, so nobody else settles it."""
        if (call := self._calls.get(actor_id)) is not None:
            run = call.runs.get(call.last)
            if run is None or run.ended_at is None:
                self._abandon(actor_id, loss)
            else:
                self._abandon(actor_id, Loss(run.ended_at, run.error_type, run.error_message))

    def _abandon(self, task_id: str, loss: Loss) -> None:
        """Close the call, if it is open, for a reason that its caller will never report."""
        if task_id in self._calls and self._calls[task_id].settled is None:
            self._open(task_id).settled = Settled(task_id, *loss)

    def worker_lost(self, worker_id: str, loss: Loss) -> None:
        self._lost_workers[worker_id] = loss
        orphaned = Loss(loss.at, "OWNER_DIED", f"The process that started it died. {loss.message}")
        for task_id, call in self._calls.items():
            run = call.runs.get(call.last)
            if run is not None and run.ended_at is not None:
                self._changed[task_id] = None
            elif call.caller == worker_id and call.submitted and call.submitted.actor_id != task_id:
                self._abandon(task_id, orphaned)
            elif run is not None and run.worker_id == worker_id:
                self._changed[task_id] = None

    def unplaced(self) -> Counter[str]:
        """How many calls of each definition wait for a node."""
        return Counter(
            call.submitted.definition_id
            for call in self._calls.values()
            if call.submitted
            and not (call.runs or call.settled)
            and self._open_state(call.submitted) == "PENDING_NODE_ASSIGNMENT"
        )

    def events(self, now: float, *, everything: bool = False) -> list[TaskAttempt]:
        """The attempts that are due, or with `everything` all that are not yet written."""
        events: list[TaskAttempt] = []
        while self._changed:
            changed, self._changed = self._changed, {}
            for task_id in changed:
                if task_id in self._calls:
                    self._review(task_id, now, events)
        for due in (self._in_grace, self._to_show):
            # Each is in order of time, since its delay is constant.
            ripe = []
            for task_id, at in due.items():
                if at > now and not everything:
                    break
                ripe.append(task_id)
            for task_id in ripe:
                self._write(task_id, now, events)
        if everything and self._changed:
            events += self.events(now, everything=True)
        return events

    def _open(self, task_id: str) -> _Call:
        self._changed[task_id] = None
        call = self._calls.get(task_id)
        if call is None:
            call = self._calls[task_id] = _Call(self._closed.pop(task_id, 0))
        return call

    def _review(self, task_id: str, now: float, events: list[TaskAttempt]) -> None:
        call = self._calls[task_id]
        run = call.runs.get(call.last)
        is_cut_off = bool(run and run.ended_at is None and run.worker_id in self._lost_workers)
        if call.lacks_a_report() or (is_cut_off and call.settled is None):
            self._to_show.pop(task_id, None)
            self._in_grace.setdefault(task_id, now + GRACE_S)
        elif call.settled is not None or (run is not None and run.ended_at is not None):
            self._write(task_id, now, events)
        else:
            self._in_grace.pop(task_id, None)
            self._to_show.setdefault(task_id, now + SHOW_AFTER_S)

    def _write(self, task_id: str, now: float, events: list[TaskAttempt]) -> None:
        call, last = self._calls[task_id], self._calls[task_id].last
        self._to_show.pop(task_id, None)
        self._in_grace.pop(task_id, None)
        if call.submitted is None and not call.runs:
            del self._calls[task_id]
            return
        is_over = call.settled is not None
        self._inherit_failure(call)
        for attempt in range(call.written, last + 1):
            event = self._attempt(task_id, call, attempt, now)
            events.append(event)
            if event.ended_at is not None:
                call.written = attempt + 1
                is_over |= event.state == "FINISHED"
        if is_over:
            del self._calls[task_id]
            self._changed.update(dict.fromkeys(self._dependants.pop(task_id, ())))
            self._closed[task_id] = call.written
            witness = call.runs.get(last) or call.settled
            if witness is not None and witness.error_type == _RAISED:
                self._raised.add(task_id)
            if len(self._closed) > _REMEMBERED:
                self._raised.discard(self._closed.popitem(last=False)[0])

    def _inherit_failure(self, call: _Call) -> None:
        """A caller takes an error that is large enough for Ray's object store for a value."""
        settled = call.settled
        if call.runs or call.submitted is None or settled is None or settled.error_type:
            return
        for awaited in self._raised.intersection(call.submitted.awaits):
            message = f"The task {awaited}, whose result is one of its arguments, failed."
            call.settled = Settled(settled.task_id, settled.at, _RAISED, message)

    def _attempt(self, task_id: str, call: _Call, attempt: int, now: float) -> TaskAttempt:
        run, settled = call.runs.get(attempt), call.settled if attempt == call.last else None
        submitted = call.submitted
        if submitted is None:
            first = call.runs[min(call.runs)]
            submitted = Submitted(
                task_id, first.definition_id, first.started_at, None, first.actor_id
            )
        ended_at = error_type = message = None
        loss = None if run is None else self._lost_workers.get(run.worker_id)
        if run is not None and run.ended_at is not None:
            ended_at, error_type, message = run.ended_at, run.error_type, run.error_message
            if settled is not None and settled.error_type not in (None, error_type):
                error_type, message = settled.error_type, settled.error_message
        elif settled is not None:
            ended_at, error_type, message = settled.at, settled.error_type, settled.error_message
        elif loss is not None:
            ended_at, error_type, message = loss
        elif attempt < call.last:
            following = call.runs.get(attempt + 1)
            ended_at, error_type = following.started_at if following else now, "WORKER_DIED"
            message = "The worker died, and the task was tried again."
        if ended_at is not None:
            state = "FAILED" if error_type else "FINISHED"
        else:
            state = "RUNNING" if run else self._open_state(submitted)
        is_ready = state != "PENDING_ARGS_AVAIL"
        started_at = None if run is None else run.started_at
        return TaskAttempt(
            task_id=task_id,
            attempt_number=attempt,
            definition_id=submitted.definition_id,
            state=state,
            parent_task_id=submitted.parent_id,
            actor_id=submitted.actor_id,
            worker_id=None if run is None else run.worker_id,
            submitted_at=submitted.at,
            ready_at=(started_at if submitted.awaits else submitted.at) if is_ready else None,
            dispatched_at=started_at,
            started_at=started_at,
            ended_at=ended_at,
            error_type=error_type,
            error_message=message,
        )

    def _open_state(self, submitted: Submitted) -> str:
        if any(awaited in self._calls for awaited in submitted.awaits):
            return "PENDING_ARGS_AVAIL"
        is_method = submitted.actor_id not in (None, submitted.task_id)
        return "SUBMITTED_TO_WORKER" if is_method else "PENDING_NODE_ASSIGNMENT"
