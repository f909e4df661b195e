"""Reads the state of a job's nodes, workers, actors and groups from Ray, and says why work waits.

Ray has no public notice of any of these changes, so the collector asks now and then.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from sunglint.core.engine import NodeInfo
from sunglint.core.resources import describe_resources
from sunglint.engines.ray import internals, placement, reports
from sunglint.engines.ray.ledger import Ledger, Loss
from sunglint.engines.ray.reports import ActorCreated, Batch, Definition, Job
from sunglint.history.events import (
    ActorState,
    Event,
    GroupState,
    NodeState,
    NodeUsage,
    PendingReason,
    WorkerState,
)

_STARVED_AFTER_S = 5


class Survey:
    """Owned by one thread."""

    def __init__(self, job: Job, ledger: Ledger, warn: Callable[[str], None]) -> None:
        self.usage: list[NodeUsage] = []
        self._job = job
        self._ledger = ledger
        self._warn = warn
        self._definitions: dict[str, Definition] = {}
        self._workers: dict[str, WorkerState] = {}
        self._dead_workers: set[str] = set()
        self._actors: dict[str, ActorCreated] = {}
        self._holders: dict[str, ActorCreated] = {}
        self._groups: set[str] = set()
        self._told: dict[str, object] = {}
        """The last state that the history was given for each id."""
        self._starved_since: dict[str, float] = {}
        self._warned: set[str] = set()

    def note(self, batch: Batch) -> list[Event]:
        """Begin to follow what `batch` introduces."""
        events: list[Event] = []
        worker_id = str(batch.sender.worker_id)
        if worker_id not in self._workers and worker_id not in self._dead_workers:
            self._workers[worker_id] = batch.sender
            events.append(batch.sender)
        for definition in batch.definitions:
            if (definition_id := str(definition.event.definition_id)) not in self._definitions:
                self._definitions[definition_id] = definition
                events.append(definition.event)
        self._actors.update((actor.actor_id, actor) for actor in batch.actors)
        self._groups.update(batch.groups)
        return events

    def take(self) -> list[Event]:
        """What has changed since the last time."""
        events: list[Event] = []
        now = time.time()
        nodes = self._look_at_nodes(now, events)
        self._look_at_workers(nodes, now, events)
        self._look_at_actors(now, events)
        self._look_at_groups(nodes, now, events)
        self._explain_waiting(nodes, now, events)
        return events

    def _is_news(self, identifier: str, state: object) -> bool:
        is_news = self._told.get(identifier) != state
        self._told[identifier] = state
        return is_news

    def _look_at_nodes(self, now: float, events: list[Event]) -> list[NodeInfo]:
        records = internals.node_records()
        for node, is_head, started_at, death in records:
            state: Literal["ALIVE", "DRAINING", "DEAD"] = "DEAD"
            if node.alive:
                state = "ALIVE" if node.drain_deadline is None else "DRAINING"
            if self._is_news(node.node_id, state):
                fields = started_at, node.address, is_head, node.total, node.labels, death
                events.append(NodeState(node.node_id, now, state, *fields))
        nodes = [record.info for record in records]
        self.usage = [_usage(node) for node in nodes if node.alive]
        return nodes

    def _look_at_workers(self, nodes: list[NodeInfo], now: float, events: list[Event]) -> None:
        lost_nodes = {node.node_id for node in nodes if not node.alive}
        for worker_id, worker in list(self._workers.items()):
            if worker.node_id in lost_nodes:
                loss = Loss(now, "NODE_DIED", f"The node {worker.node_id} was lost.")
            elif ending := internals.worker_exit(worker_id):
                kind = "OUT_OF_MEMORY" if ending.out_of_memory else "WORKER_DIED"
                loss = Loss(ending.at or now, kind, ending.detail)
            else:
                continue
            del self._workers[worker_id]
            self._dead_workers.add(worker_id)
            self._ledger.worker_lost(worker_id, loss)
            events.append(replace(worker, at=now, is_alive=False, exit_detail=loss.message))

    def _look_at_actors(self, now: float, events: list[Event]) -> None:
        self._holders = {}
        for actor_id, actor in list(self._actors.items()):
            record = internals.actor_record(actor_id)
            if record is None:
                continue
            if self._is_news(actor_id, record):
                events.append(
                    ActorState(
                        actor_id=actor_id,
                        at=now,
                        state=record.state,
                        class_name=actor.class_name,
                        job_id=self._job.job_id,
                        definition_id=actor.definition_id,
                        name=actor.name,
                        namespace=record.namespace,
                        is_detached=actor.detached,
                        num_restarts=record.restarts,
                        worker_id=record.worker_id,
                        death_cause=record.death if record.state == "DEAD" else None,
                    )
                )
            if record.state == "ALIVE":
                self._holders[actor_id] = actor
            elif record.state == "DEAD":
                del self._actors[actor_id], self._told[actor_id]
                self._ledger.actor_died(actor_id, Loss(now, "ACTOR_DIED", record.death or ""))
                if actor.name is not None:
                    internals.forget(reports.interface_key(actor_id))

    def _look_at_groups(self, nodes: list[NodeInfo], now: float, events: list[Event]) -> None:
        for group in [each for group_id in self._groups for each in internals.groups(group_id)]:
            spec, reason = group.spec, None
            if group.state in ("PENDING", "RESCHEDULING"):
                if reason := placement.why_no_group(spec, nodes):
                    reason = f"{reason} It waits for nodes to join."
                    self._warn_once(group.group_id, f"A placement group is pending. {reason}")
                else:
                    reason = "Its bundles do not fit beside what is running."
            if self._is_news(group.group_id, (group.state, group.node_ids, reason)):
                events.append(
                    GroupState(
                        placement_group_id=group.group_id,
                        at=now,
                        state=group.state,
                        name=spec.name,
                        job_id=self._job.job_id,
                        strategy=spec.strategy,
                        is_detached=spec.detached,
                        bundles=[dict(bundle) for bundle in spec.bundles],
                        label_selectors=[selector.to_dict() for selector in spec.selectors],
                        node_ids=list(group.node_ids),
                        pending_reason=reason,
                    )
                )
            if group.state == "REMOVED":
                self._groups.discard(group.group_id)
                del self._told[group.group_id]

    def _explain_waiting(self, nodes: list[NodeInfo], now: float, events: list[Event]) -> None:
        starved_since, self._starved_since = self._starved_since, {}
        for definition_id in self._ledger.unplaced().keys() & self._definitions.keys():
            definition = self._definitions[definition_id]
            name, where = definition.event.name.removesuffix(".__init__"), definition.placement
            need = placement.describe_need(where.resources, where.selectors)
            if reason := placement.why_no_node(name, where, nodes):
                if not self._job.can_grow:
                    continue
                reason = f"{reason} It waits for a node to join."
                self._warn_once(definition_id, reason)
            elif where.group_id is not None:
                reason = f"{name} waits for {need} in the placement group {where.group_id}."
            elif placement.why_no_node(name, where, self._without_actors(nodes)):
                reason = (
                    f"{name} needs {need}, and actors hold the rest: {self._describe_holders()}."
                )
                since = self._starved_since[definition_id] = starved_since.get(definition_id, now)
                if now - since >= _STARVED_AFTER_S:
                    self._warn_once(definition_id, reason)
            else:
                reason = f"{name} waits for {need} to be free, or for a worker to start."
            if self._is_news(definition_id, reason):
                events.append(PendingReason(definition_id, now, reason))

    def _without_actors(self, nodes: list[NodeInfo]) -> list[NodeInfo]:
        """The nodes, less what this job's actors hold on each."""
        totals = {node.node_id: dict(node.total) for node in nodes}
        for actor_id, actor in self._holders.items():
            worker = self._workers.get(getattr(self._told[actor_id], "worker_id", ""))
            definition = self._definitions.get(actor.definition_id)
            if worker and definition and (total := totals.get(str(worker.node_id))):
                for name, amount in definition.placement.resources:
                    total[name] = total.get(name, 0) - amount
        return [replace(node, total=totals[node.node_id]) for node in nodes]

    def _describe_holders(self) -> str:
        holders = Counter(
            (actor.class_name, resources)
            for actor in self._holders.values()
            if (definition := self._definitions.get(actor.definition_id))
            and (resources := definition.placement.resources)
        )
        return ", ".join(
            f"{count} of {name} with {describe_resources(resources)} each"
            for (name, resources), count in holders.most_common(5)
        )

    def _warn_once(self, identifier: str, text: str) -> None:
        if identifier not in self._warned:
            self._warned.add(identifier)
            self._warn(text)


def _usage(node: NodeInfo) -> NodeUsage:
    store = "object_store_memory"
    used = node.total.get(store, 0) - node.available.get(store, 0)
    return NodeUsage(node.node_id, node.available, object_store_bytes=int(used))
