"""A pool of actors that grows while work waits, shrinks when it does not, and replaces its dead."""

from __future__ import annotations

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sunglint.core import objects
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef, Waitable
from sunglint.core.resources import describe_resources
from sunglint.data._blocks.block import Block
from sunglint.data._execution.allocation import Allowance
from sunglint.data._execution.budget import Room
from sunglint.data._execution.runners import LOST_WORKER, Assignment, Call, Runner, Stream
from sunglint.data._execution.task import PoolWorker, Work
from sunglint.data._plan.compute import ActorPoolStrategy, Request
from sunglint.exceptions import (
    ActorDiedError,
    ActorUnschedulableError,
    GetTimeoutError,
    WorkerCrashedError,
)

logger = logging.getLogger("sunglint.data")

IDLE_S = 10.0
"""How long an actor stays without work, at least. One that was slow to start stays longer."""
_IDLE_PER_START = 5


def threads_per_actor(strategy: ActorPoolStrategy, request: Request) -> int:
    return strategy.max_concurrent_calls_per_actor or request.options.get("max_concurrency", 1)


def calls_per_actor(strategy: ActorPoolStrategy, request: Request) -> int:
    return strategy.max_tasks_in_flight_per_actor or 2 * threads_per_actor(strategy, request)


@dataclass(eq=False)
class _Actor:
    handle: ActorHandle[PoolWorker]
    starting: ObjectRef[Any] | None
    since: float
    """When it was created, became ready or last finished a call."""
    calls: list[Stream] = field(default_factory=list)


class ActorPool(Runner):
    def __init__(
        self,
        assignment: Assignment,
        allowance: Allowance,
        strategy: ActorPoolStrategy,
        modules: Sequence[str],
    ) -> None:
        self._assignment = assignment
        self._name, self._submitter, self._request, self._subcluster = assignment[:4]
        self._modules = modules
        self._threads = threads_per_actor(strategy, self._request)
        self._depth = calls_per_actor(strategy, self._request)
        self._one_at_a_time = not strategy.enable_true_multi_threading
        self._min_size = strategy.min_size
        self._actors: list[_Actor] = []
        self._owners: dict[Stream, _Actor] = {}
        self._suspects: set[Stream] = set()
        """The calls that were running when their actors died."""
        self._failed_starts = 0
        self._idle_s = IDLE_S
        self._patience_s = self._submitter.context.wait_for_min_actors_s
        self._due = time.monotonic() + self._patience_s if self._patience_s > 0 else math.inf
        self._cpus = 0.0
        self.allot(allowance)
        if self._most < strategy.min_size:
            logger.warning(
                "%s asks for %d actors with %s each. There is room for %d, so it runs on those.",
                self._name,
                strategy.min_size,
                describe_resources(self._request.amounts.items()),
                self._most,
            )
        for _ in range(min(strategy.initial_size, self._most)):
            self._add()

    def allot(self, allowance: Allowance) -> None:
        self.allowance, self._most = allowance, allowance.size
        self._least = min(self._min_size, self._most)
        self._count_cpus(0 if allowance.borrows else self._most * self._request.cpus)

    def _count_cpus(self, cpus: float) -> None:
        self._subcluster.pool_cpus += cpus - self._cpus
        self._cpus = cpus

    def shed(self) -> None:
        for actor in self._surplus():
            ends: list[Waitable] = [stream.completed() for stream in actor.calls]
            if not ends or not objects.wait(ends, num_returns=len(ends), timeout=0)[1]:
                self._remove(actor)

    def _surplus(self) -> list[_Actor]:
        """The actors beyond the allowance. They finish their calls, and get no more."""
        if self.actors <= self._most:
            return []
        return sorted(self._actors, key=lambda actor: actor.starting is not None)[self._most :]

    def _add(self) -> None:
        handle = self._submitter.actor(
            PoolWorker,
            self._name,
            self._request,
            self._assignment.program,
            self._one_at_a_time,
            borrows=self.allowance.borrows,
            modules=self._modules,
            max_concurrency=self._threads,
        )
        self._actors.append(_Actor(handle, handle.__ray_ready__.remote(), time.monotonic()))
        self.actors = len(self._actors)

    def _remove(self, actor: _Actor) -> None:
        self._actors.remove(actor)
        self.actors = len(self._actors)
        self._submitter.kill(actor.handle)
        if actor.starting is not None:
            self._submitter.disregard(actor.starting)

    def _ready(self) -> list[_Actor]:
        return [actor for actor in self._actors if actor.starting is None][: self._most]

    def _least_busy(self) -> _Actor | None:
        # Of those that are idle it is the last to have worked, so that spare ones stay idle.
        return min(
            self._ready(),
            key=lambda a: (len(a.calls), a.since * (1 if a.calls else -1)),
            default=None,
        )

    def can_start(self, room: Room) -> bool:
        actor = self._least_busy()
        # A call queued behind another could not move to an actor that is about to join.
        depth = self._depth if len(self._ready()) == self._most else min(self._threads, self._depth)
        return actor is not None and len(actor.calls) < depth

    def start(self, work: Work, blocks: Sequence[ObjectRef[Block]], room: Room) -> Call:
        actor = self._least_busy()
        assert actor is not None
        method = actor.handle.run.options(
            name=self._name, **self._assignment.pausing, **self._submitter.spilling
        )
        stream = method.remote(work, *blocks)
        actor.calls.append(stream)
        self._owners[stream] = actor
        return Call(stream)

    def ended(self, call: Call, lost: bool) -> bool:
        actor = self._owners.pop(call.stream)
        if lost and actor in self._actors:
            self._suspects.update(actor.calls[: self._threads])
            self._remove(actor)
            if self.actors < self._most:
                self._add()
        actor.calls.remove(call.stream)
        actor.since = time.monotonic()
        was_running = call.stream in self._suspects
        self._suspects.discard(call.stream)
        return was_running or not lost

    def scale(self, backlog: int, more_to_come: bool) -> None:
        for actor in self._surplus():
            if not actor.calls:
                self._remove(actor)
        now, ready = time.monotonic(), len(self._ready())
        if ready >= self._least:
            self._due = math.inf
        elif now > self._due:
            raise GetTimeoutError(
                f"Only {ready} of the {self._least} actors of {self._name} started within "
                f"DataContext.wait_for_min_actors_s, which is {self._patience_s:g}."
            )
        if backlog:
            if ready == self.actors:
                for _ in range(min(backlog, max(ready, 1), self._most - ready)):
                    self._add()
            return
        for actor in [actor for actor in self._actors if not actor.calls]:
            idle = actor.starting is None and now - actor.since >= self._idle_s
            if not more_to_come or (idle and self.actors > self._least):
                self._remove(actor)
                self._due = math.inf

    def handlers(self) -> dict[Waitable, Callable[[], None]]:
        return {
            actor.starting: functools.partial(self._started, actor, actor.starting)
            for actor in self._actors
            if actor.starting is not None
        }

    def _started(self, actor: _Actor, ready: ObjectRef[Any]) -> None:
        try:
            objects.get(ready)
        except ActorUnschedulableError as error:
            named = str(error).replace(f"The actor {PoolWorker.__name__}", self._name)
            raise ActorUnschedulableError(named) from None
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
            self._remove(actor)
            self._add()
            return
        now = time.monotonic()
        self._idle_s = max(IDLE_S, _IDLE_PER_START * (now - actor.since))
        actor.starting, actor.since, self._failed_starts = None, now, 0

    def stop(self) -> list[Waitable]:
        while self._actors:
            self._remove(self._actors[-1])
        while self._owners:
            self._submitter.disregard(self._owners.popitem()[0])
        self._count_cpus(0)
        return []
