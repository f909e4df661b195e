"""The engine's own metrics, under Ray's names, worked out from its events. Pure."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sunglint.history.events import (
    ENDED_STATES,
    ActorState,
    Event,
    FeedCounters,
    GroupState,
    Id,
    NodeState,
    NodeUsage,
    TaskAttempt,
    TaskDefinition,
    hex_id,
)
from sunglint.history.wire import Dropped
from sunglint.metrics.definition import Definition
from sunglint.metrics.definitions import core as metric
from sunglint.metrics.samples import Family, Labels, family_of

_RECENT_ENDS = 50_000
"""How many ended attempts are remembered, to know a late or repeated snapshot for what it is."""

_Key = tuple[Id, int]
_Kind = tuple[Id, str, bool]
"""A definition, a state, and whether the attempt is a retry."""
_Measurement = tuple[Definition, dict[str, str], float]


class Builtin:
    """Owned by one thread."""

    def __init__(self) -> None:
        self._definitions: dict[Id, tuple[str, str]] = {}
        self._open: dict[_Key, _Kind] = {}
        self._ended: set[_Key] = set()
        self._ended_before: set[_Key] = set()
        self._tasks: Counter[_Kind] = Counter()
        self._actors: dict[Id, ActorState] = {}
        self._groups: dict[Id, GroupState] = {}
        self._nodes: dict[Id, NodeState] = {}
        self._usage: dict[Id, NodeUsage] = {}
        self._history = FeedCounters()

    def add(self, event: Event) -> None:
        if isinstance(event, TaskAttempt):
            self._add_attempt(event)
        elif isinstance(event, TaskDefinition):
            self._definitions[event.definition_id] = (event.name, hex_id(event.job_id))
        elif isinstance(event, ActorState):
            if event.at >= self._actors.get(event.actor_id, event).at:
                self._actors[event.actor_id] = event
        elif isinstance(event, GroupState):
            if event.at >= self._groups.get(event.placement_group_id, event).at:
                self._groups[event.placement_group_id] = event
        elif isinstance(event, NodeState):
            if event.at >= self._nodes.get(event.node_id, event).at:
                self._nodes[event.node_id] = event
        elif isinstance(event, NodeUsage):
            self._usage[event.node_id] = event
        elif isinstance(event, FeedCounters):
            self._history = event

    def add_dropped(self, dropped: Dropped) -> None:
        for key in dropped.stale:
            if kind := self._open.pop(key, None):
                self._tasks[kind] -= 1
        for definition_id, state, count in dropped.ended:
            self._tasks[definition_id, state, False] += count

    def families(self) -> Iterator[Family]:
        values: dict[Definition, dict[Labels, float]] = {
            gauge: defaultdict(float) for gauge in metric.GAUGES
        }
        for gauge, tags, value in self._measurements():
            values[gauge][tuple((key, tags[key]) for key in gauge.tag_keys)] += value
        values[metric.EVENTS_RECEIVED] = {(): self._history.received}
        values[metric.EVENTS_STORED] = {(): self._history.stored}
        values[metric.EVENTS_DROPPED] = {(): self._history.dropped}
        return (family_of(*each) for each in values.items())

    def _add_attempt(self, attempt: TaskAttempt) -> None:
        key = (attempt.task_id, attempt.attempt_number)
        if key in self._ended or key in self._ended_before:
            return
        if previous := self._open.pop(key, None):
            self._tasks[previous] -= 1
        kind = (attempt.definition_id, attempt.state, attempt.attempt_number > 0)
        self._tasks[kind] += 1
        if attempt.state not in ENDED_STATES:
            self._open[key] = kind
            return
        self._ended.add(key)
        if len(self._ended) >= _RECENT_ENDS:
            self._ended_before, self._ended = self._ended, set()

    def _measurements(self) -> Iterable[_Measurement]:
        for (definition_id, state, is_retry), count in self._tasks.items():
            # An attempt that has outrun its definition is shown once that arrives.
            if definition := self._definitions.get(definition_id):
                labels = {"Name": definition[0], "JobId": definition[1], "State": state}
                labels["IsRetry"] = str(int(is_retry))
                labels["Source"] = "executor" if state.startswith("RUNNING") else "owner"
                yield metric.TASKS, labels, count
        for actor in self._actors.values():
            labels = {"Name": actor.class_name, "JobId": hex_id(actor.job_id), "Source": "gcs"}
            yield metric.ACTORS, {**labels, "State": actor.state}, 1
        for group in self._groups.values():
            yield metric.PLACEMENT_GROUPS, {"State": group.state}, 1
        for node in self._nodes.values():
            yield metric.NODES, {}, node.state != "DEAD"
            if node.state != "DEAD" and (usage := self._usage.get(node.node_id)):
                yield from _node_measurements(node, usage)


def _node_measurements(node: NodeState, usage: NodeUsage) -> Iterator[_Measurement]:
    where = {"NodeId": hex_id(node.node_id), "NodeAddress": node.node_ip}
    for name, total in node.resources_total.items():
        free = usage.resources_available.get(name, 0.0)
        yield metric.RESOURCES, {**where, "Name": name, "State": "AVAILABLE"}, free
        yield metric.RESOURCES, {**where, "Name": name, "State": "USED"}, round(total - free, 4)
    used = usage.object_store_bytes
    yield metric.STORE_MEMORY, {**where, "Location": "MMAP_SHM"}, used
    yield metric.STORE_MEMORY, {**where, "Location": "SPILLED"}, usage.spilled_bytes
    yield metric.STORE_USED, where, used
    room = max(0, node.resources_total.get("object_store_memory", 0) - used)
    yield metric.STORE_AVAILABLE, where, room
    yield metric.STORE_OBJECTS, where, usage.object_count
