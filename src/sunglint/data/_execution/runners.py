"""What an operator asks of the tasks or the pool that run its work, and the tasks' side of it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.core.remote_function import RemoteFunction
from sunglint.data._blocks.block import Block
from sunglint.data._execution.allocation import Allowance
from sunglint.data._execution.budget import Room
from sunglint.data._execution.subcluster import Subcluster
from sunglint.data._execution.submitter import Submitter
from sunglint.data._execution.task import Program, Work, run_task
from sunglint.data._plan.compute import Request
from sunglint.exceptions import NodeDiedError, OutOfMemoryError, RayActorError, WorkerCrashedError

Stream = ObjectRefGenerator[Any]

LOST_WORKER = (WorkerCrashedError, RayActorError, NodeDiedError, OutOfMemoryError)


class Assignment(NamedTuple):
    """What an operator gives its runner."""

    name: str
    submitter: Submitter
    request: Request
    subcluster: Subcluster
    program: ObjectRef[Program]
    window: int
    """How many blocks a call stores, that nobody has taken, before it is paused."""
    beside_pool: bool
    """A pool may take the CPUs that a queued task waits for."""

    @property
    def pausing(self) -> dict[str, int]:
        # Each block is followed by its description, and the last one's need not be waited for.
        return {"_generator_backpressure_num_objects": 2 * self.window - 1}


class Call(NamedTuple):
    stream: Stream
    cpus: float = 0
    """What it works with, apart from what a pool has been allotted."""
    keeps: float = 0
    """The CPUs that the engine will not give to others while it is paused."""
    loan: float = 0
    """What it has borrowed of those."""
    announces: bool = False
    """It says when it begins, since it may be queued for CPUs that never come."""


class Runner(abc.ABC):
    actors = 0
    allowance: Allowance

    @abc.abstractmethod
    def can_start(self, room: Room) -> bool: ...

    @abc.abstractmethod
    def start(self, work: Work, blocks: Sequence[ObjectRef[Block]], room: Room) -> Call: ...

    @abc.abstractmethod
    def ended(self, call: Call, lost: bool) -> bool:
        """Return whether the call was running, rather than queued behind one that was."""

    @abc.abstractmethod
    def stop(self) -> list[Waitable]: ...

    def allot(self, allowance: Allowance) -> None:
        self.allowance = allowance

    def shed(self) -> None:
        """Give up what is held beyond the allowance, while no call's results are being read."""
        return

    def scale(self, backlog: int, more_to_come: bool) -> None:
        """No more can be started now. `backlog` jobs wait for nothing but a place to run."""
        return

    def handlers(self) -> dict[Waitable, Callable[[], None]]:
        return {}


class Tasks(Runner):
    def __init__(self, assignment: Assignment, allowance: Allowance) -> None:
        self.allowance = allowance
        self._assignment = assignment
        self._submitter = assignment.submitter
        self._cpus = assignment.request.cpus
        # A paused task keeps its other resources, and no other task could borrow those.
        self._pauses = set(assignment.request.amounts) <= {"CPU"}
        self._prepared: dict[bool, RemoteFunction[Any]] = {}
        self._running: set[Stream] = set()

    def can_start(self, room: Room) -> bool:
        width = self.allowance.size
        return len(self._running) < width and self._cpus <= room.cpus + 1e-9

    def start(self, work: Work, blocks: Sequence[ObjectRef[Block]], room: Room) -> Call:
        capacity = self._assignment.subcluster.capacity
        takes_cpus = 0 < self._cpus <= capacity.total.get("CPU", 0) and not self.allowance.borrows
        keeps_cpus = takes_cpus and capacity.paused_tasks_keep_cpus
        on_loan = keeps_cpus and room.loan > 0
        keeps = self._cpus if keeps_cpus and not on_loan else 0
        announces = keeps > 0 or (takes_cpus and not on_loan and self._assignment.beside_pool)
        task = self._task(borrows=on_loan or self.allowance.borrows)
        work = work._replace(announces=announces)
        stream: Any = task.remote(self._assignment.program, work, *blocks)
        self._running.add(stream)
        return Call(stream, self._cpus, keeps, self._cpus if on_loan else 0, announces)

    def _task(self, borrows: bool) -> RemoteFunction[Any]:
        job = self._assignment
        if borrows not in self._prepared or job.request.more_options:
            pausing: dict[str, Any] = job.pausing if self._pauses else {}
            self._prepared[borrows] = self._submitter.task(
                run_task, job.name, job.request, borrows=borrows, max_retries=0, **pausing
            )
        return self._prepared[borrows]

    def ended(self, call: Call, lost: bool) -> bool:
        self._running.remove(call.stream)
        return True

    def stop(self) -> list[Waitable]:
        running, self._running = self._running, set()
        for stream in running:
            self._submitter.cancel(stream)
        return [stream.completed() for stream in running if self._submitter.connected]
