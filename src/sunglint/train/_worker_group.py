"""The workers of one attempt: placed together, started together and stopped together."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sunglint.core import objects
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.cluster import available_resources, cluster_resources
from sunglint.core.decorator import remote
from sunglint.core.placement_group import PlacementGroup, placement_group, remove_placement_group
from sunglint.core.refs import ObjectRef
from sunglint.core.resources import describe_resources
from sunglint.core.strategies import PlacementGroupSchedulingStrategy
from sunglint.exceptions import PlacementGroupUnschedulableError
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._context import TrainContext
from sunglint.train._errors import is_death, worker_group_error
from sunglint.train._policies import GroupShape
from sunglint.train._worker import CONTROL, Location, TrainingLoop, TrainWorker

logger = logging.getLogger("sunglint.train")

FIRST_WARNING_S = 30.0
_ROLL_CALL_S = 2.0
_DEATH_S = 10.0

_Worker: Any = remote(concurrency_groups={CONTROL: 4})(TrainWorker)


class WorkerGroup:
    def __init__(self, shape: GroupShape) -> None:
        self.shape = shape
        self.workers: list[ActorHandle[TrainWorker]] = []
        """In rank order, like `locations` and `loops`."""
        self.locations: list[Location] = []
        self.loops: list[ObjectRef[Any]] = []
        self._placement: PlacementGroup | None = None
        self._abandoned: list[ObjectRef[Any]] = []

    def __len__(self) -> int:
        return len(self.shape.selectors)

    def execute(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> list[Any]:
        """Run `fn` in every worker, and return the results in rank order."""
        return self.gather(self.execute_async(fn, *args, **kwargs))

    def execute_async(
        self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> list[ObjectRef[Any]]:
        return [self.execute_single_async(rank, fn, *args, **kwargs) for rank in range(len(self))]

    def execute_single(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return self._gather({self.execute_single_async(rank, fn, *args, **kwargs): rank})[0]

    def execute_single_async(
        self, rank: int, fn: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> ObjectRef[Any]:
        if not 0 <= rank < len(self):
            raise ValueError(f"There is no rank {rank} in a group of {len(self)}.")
        call = self.workers[rank].execute
        if self.loops and not objects.wait([self.loops[rank]], timeout=0)[0]:
            call = call.options(concurrency_group=CONTROL)  # The loop still occupies the default.
        ref: ObjectRef[Any] = call.remote(fn, *args, **kwargs)
        return ref

    def gather(self, refs: Sequence[ObjectRef[Any]]) -> list[Any]:
        """Take one call for each rank. Raise WorkerGroupError as soon as any fails."""
        return self._gather({ref: rank for rank, ref in enumerate(refs)})

    def start(self, options: Mapping[str, Any]) -> None:
        """Reserve the resources and start the actors, with these further actor options."""
        resources = dict(self.shape.resources)
        if resources:
            self._reserve()
        held = {
            "num_cpus": resources.pop("CPU", 0),
            "num_gpus": resources.pop("GPU", 0),
            "memory": resources.pop("memory", None),
            "resources": resources,
        }
        for index, selector in enumerate(self.shape.selectors):
            where: dict[str, Any] = (
                {"scheduling_strategy": PlacementGroupSchedulingStrategy(self._placement, index)}
                if self._placement
                else {"label_selector": selector}
            )
            self.workers.append(_Worker.options(**held, **where, **options).remote())
        self.locations = self.gather([worker.locate.remote() for worker in self.workers])
        if all(selector == self.shape.selectors[0] for selector in self.shape.selectors):
            self._give_each_node_consecutive_ranks()

    def join(self, run_name: str, folder: str, checkpoint: Checkpoint | None) -> None:
        """Tell each worker its place in the run."""
        nodes: dict[str, list[int]] = {}
        for rank, location in enumerate(self.locations):
            nodes.setdefault(location.node_id, []).append(rank)
        calls = {}
        for node_rank, ranks in enumerate(nodes.values()):
            gpus = list(dict.fromkeys(g for rank in ranks for g in self.locations[rank].gpu_ids))
            for local_rank, rank in enumerate(ranks):
                context = TrainContext(run_name, len(self), rank, len(ranks), local_rank, node_rank)
                calls[self.workers[rank].join.remote(context, folder, checkpoint, gpus)] = rank
        self._gather(calls)

    def begin_training(self, loop: ObjectRef[TrainingLoop]) -> None:
        self.loops = [worker.train.remote(loop) for worker in self.workers]

    def failure(self, rank: int, error: Exception) -> Exception:
        """The group's error, given the first that arrived.

        A dying rank's peers may raise before its death is known, so call the roll first.
        """
        failures: dict[int, BaseException] = {rank: error}
        pings = [] if is_death(error) else [worker.ping.remote() for worker in self.workers]
        if pings:
            objects.wait(pings, num_returns=len(pings), timeout=_ROLL_CALL_S)
        for refs in (self.loops, pings):
            for other in _ready_positions(refs):
                try:
                    objects.get(refs[other])
                except Exception as also:
                    failures.setdefault(other, also)
        return worker_group_error(failures)

    def stop(self) -> None:
        """End the workers and release their resources."""
        workers, self.workers = self.workers, []
        placement, self._placement = self._placement, None
        with contextlib.ExitStack() as cleanup:
            if placement is not None:
                cleanup.callback(remove_placement_group, placement)
            for worker in workers:
                kill(worker)
            # No old rank may still be writing when its successor starts.
            calls = [*self.loops, *self._abandoned]
            for ended in objects.wait(calls, num_returns=len(calls), timeout=_DEATH_S)[0]:
                # These errors follow from the first. Unread, the engine would print them.
                with contextlib.suppress(Exception):
                    objects.get(ended)

    def _reserve(self) -> None:
        shape, size = self.shape, len(self)
        total = {name: amount * size for name, amount in shape.resources.items()}
        need = f"{size} workers need" if size > 1 else "1 worker needs"
        need += f" {describe_resources(total.items())}"

        def share_of(amounts: dict[str, float]) -> str:
            return describe_resources((name, amounts.get(name, 0)) for name in total)

        try:
            self._placement = placement_group(
                [shape.resources] * size, shape.strategy, bundle_label_selector=shape.selectors
            )
            ready = self._placement.ready()
            _wait_aloud([ready], lambda: f"{need}; free are {share_of(available_resources())}", 5.0)
            objects.get(ready)
        except PlacementGroupUnschedulableError as error:
            raise PlacementGroupUnschedulableError(
                f"{need}; the session has {share_of(cluster_resources())}. Lower num_workers or "
                f"resources_per_worker, or loosen their placement.\n{error}"
            ) from None

    def _give_each_node_consecutive_ranks(self) -> None:
        nodes = list(dict.fromkeys(location.node_id for location in self.locations))
        order = sorted(range(len(self)), key=lambda i: nodes.index(self.locations[i].node_id))
        self.workers = [self.workers[i] for i in order]
        self.locations = [self.locations[i] for i in order]

    def _gather(self, ranks: dict[ObjectRef[Any], int]) -> list[Any]:
        pending, values = dict(ranks), {}
        while pending:
            ref = _wait_aloud(
                list(pending),
                lambda: f"a set-up or shutdown call is unfinished in ranks {[*pending.values()]}",
                FIRST_WARNING_S,
            )
            rank = pending.pop(ref)
            try:
                values[ref] = objects.get(ref)
            except Exception as error:
                self._abandoned += pending
                raise self.failure(rank, error) from None
        return [values[ref] for ref in ranks]


def _ready_positions(refs: list[ObjectRef[Any]]) -> list[int]:
    ready = set(objects.wait(refs, num_returns=len(refs), timeout=0)[0])
    return [position for position, ref in enumerate(refs) if ref in ready]


def _wait_aloud(
    refs: list[ObjectRef[Any]], explain: Callable[[], str], patience_s: float
) -> ObjectRef[Any]:
    """Return the first ref that is ready, and say at growing intervals why none is."""
    waited_s = 0.0
    while not (ready := objects.wait(refs, timeout=patience_s)[0]):
        waited_s += patience_s
        logger.warning("Training has waited %.0f s: %s.", waited_s, explain())
        patience_s = min(waited_s, 600)
    return ready[0]
