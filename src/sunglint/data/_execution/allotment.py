"""Keeps a running plan's operators within their subclusters, and within the coordinator's grant."""

from __future__ import annotations

import time
from collections.abc import Sequence

from sunglint.data._execution.allocation import Demand, Rounding, allocate
from sunglint.data._execution.map_operator import MapOperator
from sunglint.data._execution.subcluster import STORE, Subcluster
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import ActorPoolStrategy, Request
from sunglint.data._sharing.claims import Amounts, Claim, Grant
from sunglint.data._sharing.membership import AWAY_S


class Allotment:
    def __init__(self, operators: Sequence[MapOperator], submitter: Submitter) -> None:
        """`operators` come after their inputs."""
        self.task_cpus: dict[Subcluster, float] = {}
        """The most CPUs' worth of tasks in flight."""
        self.memory_budget = submitter.memory_budget
        self._operators = operators
        self._submitter = submitter
        self._store = submitter.subcluster.store_selectors
        self._places: dict[Subcluster, list[MapOperator]] = {}
        for operator in operators:
            self._places.setdefault(operator.subcluster, []).append(operator)
        self._roundings = {place: Rounding() for place in self._places}
        self._ceilings: dict[Subcluster, Amounts] = {place: {} for place in self._places}
        self._paused_cpus = dict.fromkeys(self._places, 0.0)
        self._node_ids: frozenset[str] | None = None
        self._allot()

    def claims(self, away_s: float) -> list[Claim]:
        """`away_s` is how long the reader has been away."""
        claims = [Claim(self._store, {STORE: 2 * self._whole_budget})]
        for place, own in self._places.items():
            if live := [each for each in own if not each.finished]:
                work = [(each.demand.request.amounts, each.appetite(away_s)) for each in live]
                if away_s >= AWAY_S:
                    # It never falls, or two datasets read in turns would stall at every turn.
                    kept = sum(each.kept_cpus for each in live)
                    self._paused_cpus[place] = max(self._paused_cpus[place], kept)
                claim = place.claim(work, all(each.allowance.borrows for each in live))
                claims.append(claim._replace(paused_cpus=self._paused_cpus[place]))
        return claims

    def follow(self, grant: Grant | None) -> None:
        """Cheap unless a ceiling or a node has changed."""
        if grant is None and self._node_ids is None:
            return
        moved = grant is not None and grant.node_ids != self._node_ids
        if grant is not None and moved:
            self._node_ids = grant.node_ids
            for place in {self._submitter.subcluster, *self._places}:
                place.follow_nodes()
        granted = grant.ceilings if grant else {}
        ceilings = {p: self._rounded(p, granted.get(p.selectors, {})) for p in self._places}
        if moved or ceilings != self._ceilings:
            self._ceilings = ceilings
            self._allot()
        self.memory_budget = self._whole_budget
        if store := granted.get(self._store, {}).get(STORE):
            self.memory_budget = min(self.memory_budget, int(store / 2))

    def note_use(self) -> None:
        """Tasks have been started."""
        for place, ceilings in self._ceilings.items():
            if ceilings:
                self._roundings[place].used = sum(each.load.working for each in self._places[place])

    @property
    def _whole_budget(self) -> int:
        return self._submitter.memory_budget

    def _rounded(self, place: Subcluster, ceilings: Amounts) -> Amounts:
        rounded = {name: amount for name, amount in ceilings.items() if name != STORE}
        own = self._places[place]
        # A pool would start and end an actor at every turn.
        if "CPU" in rounded and not any(_is_pool(each) for each in own):
            step = max(each.demand.request.cpus for each in own) or 1
            rounded["CPU"] = self._roundings[place].next(rounded["CPU"], step, time.monotonic())
        return rounded

    def _allot(self) -> None:
        sizes: dict[MapOperator, int] = {}
        # The narrowest go first, so that the wider ones know how large their pools are.
        for place in sorted(self._places, key=lambda each: len(each.nodes)):
            demands = {
                each: each.demand if each.subcluster is place else _cpus_of(each, sizes.get(each))
                for each in self._operators
                if place.overlaps(each.subcluster)
            }
            capacity = place.capacity.under(self._ceilings[place])
            allocation = allocate(list(demands.values()), capacity)
            allowances = dict(zip(demands, allocation.allowances, strict=True))
            for operator in self._places[place]:
                operator.allot(allowances[operator], beside_pool=any(map(_is_pool, demands)))
                sizes[operator] = allowances[operator].size
            self.task_cpus[place] = allocation.task_cpus


def _is_pool(operator: MapOperator) -> bool:
    return isinstance(operator.demand.compute, ActorPoolStrategy)


def _cpus_of(operator: MapOperator, size: int | None) -> Demand:
    """An operator with another placement may still compete for the CPUs of the same nodes."""
    demand = operator.demand._replace(request=Request({"num_cpus": operator.demand.request.cpus}))
    if size and _is_pool(operator):
        return demand._replace(compute=ActorPoolStrategy(size=size))
    return demand
