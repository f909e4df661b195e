"""The workers of one attempt: placed together, started together and stopped together."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from sunglint.core import objects, session
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import PlacementGroupSchedulingStrategy
from sunglint.train._errors import NODE_LOSS, is_death, name_ranks, worker_group_error
from sunglint.train._faults import FaultKind, blame
from sunglint.train._group.intercom import open_intercom
from sunglint.train._scaling.policy import GroupShape
from sunglint.train._scaling.reservation import Reservation, wait_aloud
from sunglint.train._worker.actor import Location, TrainWorker, WorkerSetup
from sunglint.train._worker.context import TrainContext

logger = logging.getLogger("sunglint.train")

T = TypeVar("T")

FIRST_WARNING_S = 30.0
_ROLL_CALL_S = 2.0
_GOODBYE_S = 5.0
_DEATH_S = 10.0


class ActorGroup:
    """Backends and callbacks see it through a `WorkerGroup`."""

    in_driver = False

    def __init__(self, shape: GroupShape, reservation: Reservation | None = None) -> None:
        self.shape = shape
        self.workers: list[ActorHandle[TrainWorker]] = []
        """In rank order, like `locations` and `loops`."""
        self.locations: list[Location] = []
        self.loops: list[ObjectRef[Any]] = []
        self.intercom = open_intercom()
        self.unanswered: dict[ObjectRef[Any], int] = {}
        """The calls of the last roll call that are still out, with their ranks."""
        self.exchanges: dict[ObjectRef[Any], int] = {}
        """The supervisor's calls that wait for the ranks' next messages, with their ranks."""
        self._reservation = reservation
        self._abandoned: list[ObjectRef[Any]] = []

    def __len__(self) -> int:
        return len(self.shape.selectors)

    def execute(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        ranks = range(len(self))
        return self.gather([self.execute_single_async(r, fn, *args, **kwargs) for r in ranks])

    def execute_single(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._gather({self.execute_single_async(rank, fn, *args, **kwargs): rank})[0]

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> ObjectRef[Any]:
        self._check_rank(rank)
        worker = self.workers[rank]
        if self.loops and not self.wait([self.loops[rank]], timeout=0):
            return self.intercom.call(worker, "execute", fn, *args, **kwargs)
        ref: ObjectRef[Any] = worker.execute.remote(fn, *args, **kwargs)
        return ref

    @property
    def actor_ids(self) -> list[str | None]:
        """Each rank's actor, if it has one."""
        return [worker._actor_id.hex() for worker in self.workers]

    def wait(
        self, refs: list[ObjectRef[Any]], count: int = 1, timeout: float | None = None
    ) -> list[ObjectRef[Any]]:
        """Return at most `count` of these calls to workers that have ended."""
        return objects.wait(refs, num_returns=count, timeout=timeout)[0]

    def get(self, ref: ObjectRef[Any]) -> Any:
        """Wait for one call to a worker, and return its result or raise its own error."""
        return objects.get(ref)

    def gather(self, refs: Sequence[ObjectRef[Any]]) -> list[Any]:
        """Take one call for each rank. Raise WorkerGroupError as soon as any fails."""
        return self._gather({ref: rank for rank, ref in enumerate(refs)})

    def start(self, options: Mapping[str, Any]) -> None:
        """Reserve the resources and start the actors, with these further actor options."""
        resources = dict(self.shape.resources)
        if resources and self._reservation is None:
            self._reservation = Reservation(self.shape)
            self._reservation.wait()
        placement = self._reservation.placement if self._reservation else None
        held = {
            "num_cpus": resources.pop("CPU", 0),
            "num_gpus": resources.pop("GPU", 0),
            "memory": resources.pop("memory", None),
            "resources": resources,
        }
        for index, selector in enumerate(self.shape.selectors):
            where: dict[str, Any] = (
                {"scheduling_strategy": PlacementGroupSchedulingStrategy(placement, index)}
                if placement
                else {"label_selector": selector}
            )
            self.workers.append(self.intercom.start_worker(**held, **where, **options))
        calls = [worker.locate.remote() for worker in self.workers]
        self._abandoned += calls
        if self._reservation is not None:
            self._reservation.await_actors(calls)
        self.locations = self.gather(calls)
        if all(selector == self.shape.selectors[0] for selector in self.shape.selectors):
            self._give_each_node_consecutive_ranks()
        self._share_gpus()

    def join(self, run_name: str, setup: WorkerSetup) -> None:
        """Tell each worker its place in the run."""
        nodes: dict[str, list[int]] = {}
        for rank, location in enumerate(self.locations):
            nodes.setdefault(location.node_id, []).append(rank)
        calls = {}
        for node_rank, ranks in enumerate(nodes.values()):
            for local_rank, rank in enumerate(ranks):
                context = TrainContext(run_name, len(self), rank, len(ranks), local_rank, node_rank)
                calls[self.workers[rank].join.remote(context, setup)] = rank
        self._gather(calls)

    def begin_training(self, loop: Any) -> None:
        """`loop` is a TrainingLoop, or a ref to one."""
        self.loops = [self.intercom.train(worker, loop) for worker in self.workers]

    def supervise(self, serve: Callable[[], T]) -> T:
        """Let the loops run while `serve` answers them."""
        return serve()

    def failure(self, rank: int, error: Exception) -> Exception:
        """The group's error, given the first that arrived.

        A dying rank's peers may raise before its death is known, so call the roll first.
        """
        failures: dict[int, BaseException] = {rank: error}
        pings = [] if is_death(error) else self._call_all("ping")
        answered = self.wait(pings, len(pings), _ROLL_CALL_S)
        self.unanswered = {ping: other for other, ping in enumerate(pings) if ping not in answered}
        for calls in (self.loops, pings):
            for other, also in self._errors_of(calls).items():
                failures.setdefault(other, also)
        self._mark_lost_nodes(failures)
        return worker_group_error(failures)

    def say_goodbye(self) -> None:
        """Give the live workers a moment for their callbacks' last hook."""
        calls = self._call_all("shutdown")
        ended = self.wait(calls, len(calls), _GOODBYE_S)
        if late := [rank for rank, call in enumerate(calls) if call not in ended]:
            self._abandoned += [calls[rank] for rank in late]
            logger.warning(
                "before_worker_shutdown did not return within %.0f s in %s.",
                _GOODBYE_S,
                name_ranks(late),
            )
        errors = self._errors_of(calls)
        if raised := {rank: error for rank, error in errors.items() if not is_death(error)}:
            raise worker_group_error(raised)

    def stop(self) -> None:
        """End the workers and release their resources."""
        workers, self.workers = self.workers, []
        with contextlib.ExitStack() as always:
            if self._reservation is not None:
                always.callback(self._reservation.release)
            if workers:
                # These may go through a relay, and then end only once it is closed.
                always.callback(self._see_out, [*self.exchanges])
            always.callback(self.intercom.close)
            for worker in workers:
                kill(worker)
            # No old rank may still be writing when its successor starts.
            self._see_out([*{*self.loops, *self._abandoned, *self.unanswered}] if workers else [])

    def _see_out(self, calls: list[ObjectRef[Any]]) -> None:
        self.wait(calls, len(calls), _DEATH_S)
        self._errors_of(calls)  # They follow from the first. Unread, they would be printed.

    def _check_rank(self, rank: int) -> None:
        if not 0 <= rank < len(self):
            raise ValueError(f"There is no rank {rank} in a group of {len(self)}.")

    def _call_all(self, method: str) -> list[ObjectRef[Any]]:
        return [self.intercom.call(worker, method) for worker in self.workers]

    def _errors_of(self, calls: list[ObjectRef[Any]]) -> dict[int, BaseException]:
        """What those of the calls that have ended raised, by position."""
        ended = set(self.wait(calls, len(calls), 0))
        errors: dict[int, BaseException] = {}
        for position, call in enumerate(calls):
            try:
                if call in ended:
                    self.get(call)
            except Exception as error:
                errors[position] = error
        return errors

    def _mark_lost_nodes(self, failures: Mapping[int, BaseException]) -> None:
        deaths = {rank: error for rank, error in failures.items() if is_death(error)}
        if deaths and self.locations:
            lost = {node.node_id for node in session.engine().nodes() if not node.alive}
            for rank, death in deaths.items():
                if self.locations[rank].node_id in lost:
                    blame(death, FaultKind.SYSTEM, NODE_LOSS)

    def _give_each_node_consecutive_ranks(self) -> None:
        nodes = list(dict.fromkeys(location.node_id for location in self.locations))
        order = sorted(range(len(self)), key=lambda i: nodes.index(self.locations[i].node_id))
        self.workers = [self.workers[i] for i in order]
        self.locations = [self.locations[i] for i in order]

    def _share_gpus(self) -> None:
        """In rank order, so that with a GPU each, a worker's device index is its local rank."""
        calls = {}
        for rank, at in enumerate(self.locations):
            if at.gpu_ids:
                near = (other for other in self.locations if other.node_id == at.node_id)
                gpus = list(dict.fromkeys(gpu for other in near for gpu in other.gpu_ids))
                calls[self.workers[rank].take_gpu.remote(gpus)] = rank
        self._gather(calls)

    def _gather(self, ranks: dict[ObjectRef[Any], int]) -> list[Any]:
        pending, values = dict(ranks), {}
        while pending:
            ref = wait_aloud(
                list(pending),
                lambda: f"a set-up or shutdown call is unfinished in ranks {[*pending.values()]}",
                FIRST_WARNING_S,
            )
            rank = pending.pop(ref)
            try:
                values[ref] = self.get(ref)
            except Exception as error:
                self._abandoned += pending
                raise self.failure(rank, error) from None
        return [values[ref] for ref in ranks]
