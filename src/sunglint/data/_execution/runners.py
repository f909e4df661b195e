"""The two ways in which an operator's work is run: as tasks, or on a pool of actors."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from sunglint.core import objects
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.core.resources import describe_resources
from sunglint.data._blocks.block import Block
from sunglint.data._execution.allocation import Allowance
from sunglint.data._execution.submitter import Submitter
from sunglint.data._execution.task import PoolWorker, Program, Work, run_task
from sunglint.data._plan.compute import ActorPoolStrategy, Request
from sunglint.exceptions import (
    ActorDiedError,
    NodeDiedError,
    OutOfMemoryError,
    RayActorError,
    WorkerCrashedError,
)

logger = logging.getLogger("sunglint.data")

Stream = ObjectRefGenerator[Any]

LOST_WORKER = (WorkerCrashedError, RayActorError, NodeDiedError, OutOfMemoryError)
_CALLS_PER_ACTOR = 2


class Runner(Protocol):
    @property
    def width(self) -> int:
        """The most calls that can be in flight."""

    @property
    def cpus_in_flight(self) -> float: ...
    def can_start(self, spare_cpus: float) -> bool: ...
    def grow(self) -> None:
        """There is work that could not be started."""

    def start(self, work: Work, blocks: Sequence[ObjectRef[Block]]) -> Stream: ...
    def ended(self, stream: Stream, lost: bool) -> bool:
        """Return whether the call was running, rather than queued behind one that was."""

    def handlers(self) -> dict[Waitable, Callable[[], None]]: ...
    def stop(self) -> list[Waitable]: ...


class Tasks:
    def __init__(
        self,
        name: str,
        submitter: Submitter,
        request: Request,
        allowance: Allowance,
        program: ObjectRef[Program],
    ) -> None:
        self.width = allowance.size
        self._submitter = submitter
        self._cpus = request.cpus
        self._program = program
        self._task = submitter.task(
            run_task, name, request, borrows=allowance.borrows, max_retries=0
        )
        self._running: list[Stream] = []

    @property
    def cpus_in_flight(self) -> float:
        return self._cpus * len(self._running)

    def can_start(self, spare_cpus: float) -> bool:
        return len(self._running) < self.width and self._cpus <= spare_cpus + 1e-9

    def grow(self) -> None:
        pass

    def start(self, work: Work, blocks: Sequence[ObjectRef[Block]]) -> Stream:
        stream: Any = self._task.remote(self._program, work, *blocks)
        self._running.append(stream)
        return self._running[-1]

    def ended(self, stream: Stream, lost: bool) -> bool:
        self._running.remove(stream)
        return True

    def handlers(self) -> dict[Waitable, Callable[[], None]]:
        return {}

    def stop(self) -> list[Waitable]:
        running, self._running = self._running, []
        for stream in running:
            self._submitter.cancel(stream)
        return [stream.completed() for stream in running if self._submitter.connected]


@dataclass(eq=False)
class _Actor:
    handle: ActorHandle[PoolWorker]
    starting: ObjectRef[Any] | None
    calls: list[Stream] = field(default_factory=list)


class ActorPool:
    """Grows by one actor whenever work is waiting, and replaces those that die."""

    cpus_in_flight = 0.0

    def __init__(
        self,
        name: str,
        submitter: Submitter,
        request: Request,
        allowance: Allowance,
        program: ObjectRef[Program],
        strategy: ActorPoolStrategy,
    ) -> None:
        self._name = name
        self._submitter = submitter
        self._request = request
        self._allowance = allowance
        self._program = program
        self._depth = strategy.max_tasks_in_flight_per_actor or _CALLS_PER_ACTOR
        self._actors: list[_Actor] = []
        self._failed_starts = 0
        self._suspects: list[Stream] = []
        """The calls that were running when their actors died."""
        self._cpus = 0 if allowance.borrows else allowance.size * request.cpus
        self.width = allowance.size * self._depth
        submitter.pool_cpus += self._cpus
        if allowance.size < strategy.min_size:
            logger.warning(
                "%s asks for %d actors with %s each. There is room for %d, so it runs on those.",
                name,
                strategy.min_size,
                describe_resources(request.amounts.items()),
                allowance.size,
            )
        for _ in range(min(strategy.initial_size, allowance.size)):
            self._add()

    def _add(self) -> None:
        handle = self._submitter.actor(
            PoolWorker, self._name, self._request, self._program, borrows=self._allowance.borrows
        )
        self._actors.append(_Actor(handle, handle.__ray_ready__.remote()))

    def _least_busy(self) -> _Actor | None:
        ready = [actor for actor in self._actors if actor.starting is None]
        return min(ready, key=lambda actor: len(actor.calls), default=None)

    def can_start(self, spare_cpus: float) -> bool:
        actor = self._least_busy()
        # A call queued behind another could not move to an actor that is about to join.
        complete = len(self._actors) == self._allowance.size and not self._is_starting()
        return actor is not None and len(actor.calls) < (self._depth if complete else 1)

    def _is_starting(self) -> bool:
        return any(actor.starting is not None for actor in self._actors)

    def grow(self) -> None:
        if len(self._actors) < self._allowance.size and not self._is_starting():
            self._add()

    def start(self, work: Work, blocks: Sequence[ObjectRef[Block]]) -> Stream:
        actor = self._least_busy()
        assert actor is not None
        actor.calls.append(actor.handle.run.options(name=self._name).remote(work, *blocks))
        return actor.calls[-1]

    def ended(self, stream: Stream, lost: bool) -> bool:
        actor = next((actor for actor in self._actors if stream in actor.calls), None)
        if actor is None:
            return stream in self._suspects
        if not lost:
            actor.calls.remove(stream)
            return True
        self._actors.remove(actor)
        self._submitter.kill(actor.handle)
        self._add()
        self._suspects.append(actor.calls[0])
        return stream is actor.calls[0]

    def handlers(self) -> dict[Waitable, Callable[[], None]]:
        return {
            actor.starting: functools.partial(self._started, actor, actor.starting)
            for actor in self._actors
            if actor.starting is not None
        }

    def _started(self, actor: _Actor, ready: ObjectRef[Any]) -> None:
        try:
            objects.get(ready)
            actor.starting, self._failed_starts = None, 0
        except LOST_WORKER as error:
            if isinstance(error, ActorDiedError) and error.cause is not None:
                raise ActorDiedError(
                    error.cause, error_msg=f"The constructor of {self._name} failed."
                ) from None
            self._failed_starts += 1
            if self._failed_starts > self._request.retries:
                raise WorkerCrashedError(
                    f"The actors of {self._name} keep dying as they start: {error}"
                ) from None
            self._actors.remove(actor)
            self._add()

    def stop(self) -> list[Waitable]:
        actors, self._actors = self._actors, []
        for actor in actors:
            self._submitter.kill(actor.handle)
        self._submitter.pool_cpus -= self._cpus
        self._cpus = 0
        return []
