"""Whether work can start beside a run's workers, which keep what they hold. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

from msgspec.structs import replace

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Requirement, Selector
from sunglint.core.resources import describe_resources
from sunglint.core.specs import Resources

_ROUNDING = 1e-6


class Room(Enum):
    SPARE = auto()
    """It fits beside the workers, now or when other work has ended."""
    ON_LOAN = auto()
    """It can start now if it asks for no CPU, and shares the workers'."""
    HELD = auto()
    """It fits only once the workers have stopped."""
    NONE = auto()


class Need(NamedTuple):
    resources: Resources
    selectors: tuple[Selector, ...]
    """Any of them will do."""
    copies: int = 1

    def without_cpus(self) -> Need:
        return self._replace(resources=tuple(each for each in self.resources if each[0] != "CPU"))

    def __str__(self) -> str:
        amounts = describe_resources((name, n * self.copies) for name, n in self.resources)
        wanted = " or ".join(str(each.to_dict()) for each in self.selectors)
        return (amounts if self.resources else "a node") + (
            f" with the labels {wanted}" if all(self.selectors) else ""
        )


class Holdings(NamedTuple):
    """What a worker group holds."""

    per_worker: Mapping[str, float]
    node_ids: Sequence[str]

    def spare(self, node: NodeInfo) -> dict[str, float]:
        count = self.node_ids.count(node.node_id)
        return {name: n - count * self.per_worker.get(name, 0) for name, n in node.total.items()}


NO_WORKERS = Holdings({}, ())


def find_room(need: Need, nodes: Sequence[NodeInfo], held: Holdings) -> Room:
    usable = _usable(need, nodes)
    if not _fits(need, [node.total for node in usable]):
        return Room.NONE
    # What is called available lags behind a group's start. And a spare CPU that is in use may be
    # held by the run's own ingest, which waits for the rank that waits for this.
    free = [
        {k: min(n, node.available.get(k, 0)) for k, n in held.spare(node).items()}
        for node in usable
    ]
    if _fits(need, free):
        return Room.SPARE
    if lenders(need, nodes, held):
        return Room.ON_LOAN
    return Room.SPARE if _fits(need, [held.spare(node) for node in usable]) else Room.HELD


def lenders(need: Need, nodes: Sequence[NodeInfo], held: Holdings) -> list[NodeInfo]:
    """The nodes where it lacks only CPUs, and the workers have some to share."""
    rest = need.without_cpus()._replace(copies=1)
    if rest.resources == need.resources or not held.per_worker.get("CPU"):
        return []
    theirs = (node for node in _usable(need, nodes) if node.node_id in held.node_ids)
    return [node for node in theirs if _fits(rest, [held.spare(node)])]


def obstacle(need: Need, nodes: Sequence[NodeInfo], held: Holdings) -> Room | None:
    """HELD or NONE, for work that was submitted as it is and cannot start."""
    # With all that the workers don't hold taken as free, no loan is offered for a mere wait.
    idle = [replace(node, available=node.total) for node in nodes]
    room = find_room(need, idle, held)
    return {Room.SPARE: None, Room.ON_LOAN: Room.HELD}.get(room, room)


def common_bounds(selectors: Sequence[Selector]) -> Selector:
    """What a selector and all its fallbacks agree on."""
    bounds = []
    for first in selectors[0].requirements:
        alike = [
            set(each.values)
            for selector in selectors
            for each in selector.requirements
            if (each.key, each.negated) == (first.key, first.negated)
        ]
        values = set.intersection(*alike) if first.negated else set.union(*alike)
        if values and len(alike) == len(selectors):
            bounds.append(Requirement(first.key, tuple(sorted(values)), first.negated))
    return Selector(tuple(bounds))


def _usable(need: Need, nodes: Sequence[NodeInfo]) -> list[NodeInfo]:
    return [n for n in nodes if n.alive and any(s.matches(n.labels) for s in need.selectors)]


def _fits(need: Need, amounts: Sequence[Mapping[str, float]]) -> bool:
    def copies(has: Mapping[str, float]) -> float:
        each = ((has.get(name, 0) + _ROUNDING) // n for name, n in need.resources)
        return max(0, min(each, default=need.copies))

    return sum(map(copies, amounts)) >= need.copies
