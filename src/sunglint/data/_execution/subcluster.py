"""The nodes that some of a dataset's work may run on, and the budgets that follow from them."""

from __future__ import annotations

import functools
import math
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sunglint.core import loan as core_loan
from sunglint.core import session
from sunglint.core.engine import Engine, NodeInfo
from sunglint.core.labels import ANY_NODE, Selector
from sunglint.core.options import Kind, Options
from sunglint.data._execution.allocation import Capacity
from sunglint.data._plan.compute import Request
from sunglint.data._sharing.claims import ANYWHERE, Amounts, Claim, Lent, Loan
from sunglint.data.context import DataContext

STORE = "object_store_memory"

_LIMITED = {"cpu": "CPU", "gpu": "GPU", "memory": "memory"}
_SELECTING = ("label_selector", "fallback_strategy", "accelerator_type")
_DEFAULT_STORE = 2**30
_GROWTH = 2
"""A dataset asks for nodes for this many times the work that it can run now."""

_live: weakref.WeakSet[Subcluster] = weakref.WeakSet()
_live_lock = threading.Lock()


class Grain(NamedTuple):
    """What decides how rows are cut into blocks. It never follows a share, or what is free."""

    parallelism: int
    memory_budget: int


def selectors_of(bounds: Selector, name: str, request: Request) -> tuple[Selector, ...]:
    """An operator's selector and its fallbacks, within its dataset's."""
    if not (given := {key: request.options[key] for key in _SELECTING if key in request.options}):
        return (bounds,)
    placement = Options().updated(Kind.TASK, given).placed(0)["placement"]
    return tuple(bounds.narrowed(each, name, "its dataset") for each in placement.selectors)


class Subcluster:
    """The nodes that match any of `selectors`, as one execution sees them."""

    def __init__(
        self, engine: Engine, context: DataContext, selectors: tuple[Selector, ...], lent: Lent
    ) -> None:
        self.selectors = selectors
        self.pool_cpus = 0.0
        """What this execution's pools may hold, which other datasets in this process borrow."""
        self.paused_cpus = 0.0
        """The same for its tasks while its reader is away, where paused tasks keep their CPUs."""
        self._engine = engine
        self._context = context
        self._lent = lent
        self._lent_by_caller = 0.0

    def survey(self) -> list[NodeInfo]:
        """The nodes as they are at this moment."""
        return [
            node
            for node in self._engine.nodes()
            if node.alive and any(selector.matches(node.labels) for selector in self.selectors)
        ]

    @functools.cached_property
    def nodes(self) -> dict[str, NodeInfo]:
        return {node.node_id: node for node in self.survey()}

    def overlaps(self, other: Subcluster) -> bool:
        return other is self or not self.nodes.keys().isdisjoint(other.nodes)

    def follow_nodes(self) -> None:
        """Take in the nodes that have come and gone."""
        # What is free is not read again: this dataset's own work has taken it since.
        known, now = self.nodes, self.survey()
        self.nodes = {n.node_id: known.get(n.node_id) or replace(n, available=n.total) for n in now}
        if self.nodes.keys() != known.keys():
            capacity, total = self.capacity, self._sum("total")
            joined = [node for node in now if node.node_id not in known]
            free = capacity.free_cpus + sum(node.total.get("CPU", 0) for node in joined)
            self.capacity = capacity._replace(
                total=total,
                free_cpus=min(free, total.get("CPU", 0)),
                limits=self._limits(total),
                lent_cpus=min(capacity.lent_cpus, total.get("CPU", 0)),
            )

    @functools.cached_property
    def capacity(self) -> Capacity:
        total = self._sum("total")
        cpus = total.get("CPU", 0)
        with _live_lock:
            holders = [each for each in _live if each._engine is session.current]
            _live.add(self)
        pooled = sum(each.pool_cpus + each.paused_cpus for each in holders if self.overlaps(each))
        free = min(self._sum("available").get("CPU", 0), cpus - pooled)
        lent = self._inside(self._lent)
        if not lent and free < 1:
            # The caller, or a dataset that it has paused, holds what this one would wait for.
            self._lent_by_caller = self._callers_cpus()
            lent = pooled + self._lent_by_caller
        can = self._engine.capabilities
        limits = self._limits(total)
        return Capacity(
            total, free, limits, min(lent, cpus), can.can_grow, can.paused_tasks_keep_cpus
        )

    @property
    def memory_budget(self) -> int:
        """How many bytes of blocks may be on their way between operators."""
        store = self.capacity.total.get(STORE) or self._common_store or _DEFAULT_STORE
        left = max(0, store - self._context._excluded.get(STORE, 0))
        return int(self._context._limits.get(STORE, left / 2))

    @property
    def store_selectors(self) -> tuple[Selector, ...]:
        """The nodes whose object store holds this work's blocks."""
        return (ANY_NODE,) if self._common_store else self.selectors

    @functools.cached_property
    def _common_store(self) -> float:
        """Nodes that have no store of their own use the one that another node stands for."""
        if not self.nodes or STORE in self.capacity.total:
            return 0
        return sum(node.total.get(STORE, 0) for node in self._engine.nodes() if node.alive)

    @property
    def grain(self) -> Grain:
        steady = self.capacity._replace(lent_cpus=self._inside(self._lent))
        return Grain(steady.parallelism, self.memory_budget)

    def claim(self, work: Sequence[tuple[Amounts, int]], borrows: bool) -> Claim:
        """`work` is the tasks and actors that could be busy now, by shape and number."""
        total, limits = self.capacity.total, self.capacity.limits
        only_borrows = borrows and self._loan is not None
        wants: Counter[str] = Counter()
        bundles = []
        for shape, count in work:
            wants.update({name: count * amount for name, amount in shape.items()})
            if shape and count and self.capacity.can_grow:
                fits = min(total.get(name, 0) // amount for name, amount in shape.items())
                allowed = min(limits.get(name, math.inf) / each for name, each in shape.items())
                bundles.append((shape, max(1, int(min(count, allowed, _GROWTH * fits)))))
        capped = {
            name: min(want, limits.get(name, math.inf), total.get(name, 0))
            for name, want in wants.items()
        }
        return Claim(self.selectors, capped, self._loan, only_borrows, tuple(bundles))

    @functools.cached_property
    def _loan(self) -> Loan | None:
        lent = self._lent_by_caller or self._lent
        if not self._inside(lent):
            return None
        return lent if isinstance(lent, Loan) else Loan(uuid.uuid4().hex, {ANYWHERE: lent})

    def _inside(self, lent: Lent) -> float:
        """CPUs on other nodes cannot be borrowed: the work would run here, and hold nothing."""
        if isinstance(lent, Loan):
            return sum(cpus for node_id, cpus in lent.cpus.items() if node_id in self.nodes)
        return lent

    def _callers_cpus(self) -> float:
        caller = self._engine.identity()
        own = dict(caller.placement.resources).get("CPU", 0) if caller.placement else 0
        return core_loan.borrowed_cpus() + (own if caller.node_id in self.nodes else 0)

    def _sum(self, field: str) -> dict[str, float]:
        amounts: Counter[str] = Counter()
        for node in self.nodes.values():
            amounts.update(getattr(node, field))
        return dict(amounts)

    def _limits(self, total: Amounts) -> dict[str, float]:
        limits = {_LIMITED[k]: v for k, v in self._context._limits.items() if k in _LIMITED}
        for key, amount in self._context._excluded.items():
            if name := _LIMITED.get(key):
                limits[name] = min(limits.get(name, math.inf), max(0, total.get(name, 0) - amount))
        return limits
