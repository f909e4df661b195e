"""How many workers a run should have, given the nodes. No I/O.

A fixed run is an elastic one whose least and greatest sizes are the same. `held` is always the
nodes on which the run has, or has just had, a worker's resources: one id for each worker.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import NODE_ID, Selector
from sunglint.core.resources import UNITS
from sunglint.train._config import ScalingConfig


class GroupShape(NamedTuple):
    """The workers that one attempt asks for."""

    resources: dict[str, float]
    selectors: list[dict[str, str]]
    """One for each worker."""
    strategy: str


@dataclass(frozen=True)
class NoopDecision:
    """Keep the workers as they are."""


@dataclass(frozen=True)
class ResizeDecision:
    """Start a group of this size, in place of any that is running."""

    num_workers: int
    resources_per_worker: dict[str, float]
    reason: str | None = None


class ScalingPolicy:
    def __init__(self, config: ScalingConfig) -> None:
        self.elastic = config.elasticity_enabled
        self.least = max(config.min_workers, 1) if self.elastic else config.min_workers
        self.most = config.max_workers
        self.interval_s = config.elastic_resize_monitor_interval_s
        self._resources = config._resources()
        self._selectors = config._selectors()
        self._strategy = config.placement_strategy

    def shape(self, size: int) -> GroupShape:
        return GroupShape(self._resources, self._selectors[:size], self._strategy)

    def resize(self, size: int, reason: str | None = None) -> ResizeDecision:
        return ResizeDecision(size, dict(self._resources), reason)

    def first_size(self, nodes: Sequence[NodeInfo], held: Sequence[str] = ()) -> int:
        """The size to ask for when no group is running. If too few fit, it is the least."""
        return max(self.least, self.room(nodes, held))

    def reconsider(
        self, size: int, nodes: Sequence[NodeInfo], held: Sequence[str]
    ) -> ResizeDecision | NoopDecision:
        """A running group is replaced only by a larger one. It shrinks by losing a node."""
        room = self.room(nodes, held)
        if room <= size:
            return NoopDecision()
        return self.resize(room, f"There is room to grow from {size} to {room} workers.")

    def one_more(self, nodes: Sequence[NodeInfo], held: Sequence[str]) -> GroupShape | None:
        """A request that is granted when a group has room for its next rank, if there is one.

        It leaves out the nodes that the group has filled, where it would wait for the group.
        """
        if len(held) >= self.most or not self._resources:
            return None
        selector, own = self._selectors[len(held)], Counter(held)
        full = {n.node_id for n in nodes if 0 < own[n.node_id] >= self._slots(n.total)}
        if self._strategy == "STRICT_PACK" or NODE_ID in selector:
            allowed = _matching(selector, nodes) - full
            if self._strategy == "STRICT_PACK":
                allowed &= own.keys()
            if not allowed:
                return None
            selector = selector | {NODE_ID: f"in({','.join(sorted(allowed))})"}
        elif full:
            selector = selector | {NODE_ID: f"!in({','.join(sorted(full))})"}
        return GroupShape(self._resources, [selector], "PACK")

    def room(self, nodes: Sequence[NodeInfo], held: Sequence[str] = ()) -> int:
        """How many ranks, counted from 0, fit in what is free or held."""
        own = Counter(held)
        nodes = [node for node in nodes if node.alive and node.drain_deadline is None]
        slots = {
            node.node_id: min(
                self._slots(node.available) + own[node.node_id], self._slots(node.total)
            )
            for node in nodes
        }
        if self._strategy == "STRICT_PACK":
            return max((self._seat([node], slots) for node in nodes), default=0)
        return self._seat(nodes, slots)

    def _seat(self, nodes: Sequence[NodeInfo], slots: dict[str, int]) -> int:
        if self._selectors.count(self._selectors[0]) == self.most:
            return min(self.most, sum(slots[node] for node in _matching(self._selectors[0], nodes)))
        choices = [_matching(selector, nodes) for selector in self._selectors]
        seated: dict[str, list[int]] = {node: [] for node in slots}

        def seat(rank: int, tried: set[str]) -> bool:
            """Find the rank a node, by moving others if need be: an augmenting path."""
            untried = sorted(choices[rank] - tried, key=lambda n: len(seated[n]) - slots[n])
            tried.update(untried)
            for node in untried:
                if len(seated[node]) == slots[node]:
                    moved = next((other for other in seated[node] if seat(other, tried)), None)
                    if moved is None:
                        continue
                    seated[node].remove(moved)
                seated[node].append(rank)
                return True
            return False

        return next((rank for rank in range(self.most) if not seat(rank, set())), self.most)

    def _slots(self, amounts: dict[str, float]) -> int:
        counts = [1 if self._strategy == "STRICT_SPREAD" and self._resources else self.most]
        for name, amount in self._resources.items():
            have, need = max(0, round(amounts.get(name, 0) * UNITS)), round(amount * UNITS)
            if name == "GPU" and need < UNITS:  # A share of a GPU cannot span two of them.
                counts.append(have // UNITS * (UNITS // need) + have % UNITS // need)
            else:
                counts.append(have // need)
        return min(counts)


def _matching(selector: dict[str, str], nodes: Sequence[NodeInfo]) -> set[str]:
    parsed = Selector.parse(selector)
    return {node.node_id for node in nodes if parsed.matches(node.labels)}
