"""Divides resources among a plan's operators so that each can always make progress. Pure.

Actors keep their CPUs while they wait for input, and training workers keep theirs while they wait
for batches. Work that feeds them would then never be scheduled. So it borrows: it asks the engine
for no CPU, and the executor runs no more of it at once than the lender's CPUs could. Where
more CPUs are idle than the consumer could lend, tasks take those instead.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sunglint.core.resources import describe_resources
from sunglint.data._plan.compute import ActorPoolStrategy, Compute, Request

_MOST_CREDIT_S = 2.0
_MOST_DEBT_S = 60.0


class Capacity(NamedTuple):
    """The nodes that a dataset may use, taken together."""

    total: Mapping[str, float]
    free_cpus: float
    limits: Mapping[str, float] = {}
    """The user's own caps, by resource."""
    lent_cpus: float = 0
    """Held by the consumer, which waits for this dataset."""
    can_grow: bool = False
    paused_tasks_keep_cpus: bool = False

    @property
    def cpus(self) -> float:
        return min(self.lent_cpus or self.total.get("CPU", 0), self.limits.get("CPU", math.inf))

    @property
    def idle_cpus(self) -> float:
        """Free beside the consumer's. A report of what is free may be older than the consumer."""
        unlent = self.total.get("CPU", 0) - self.lent_cpus
        return min(self.free_cpus, unlent, self.limits.get("CPU", math.inf) - self.lent_cpus)

    @property
    def parallelism(self) -> int:
        return max(1, int(self.cpus))

    def under(self, ceilings: Mapping[str, float]) -> Capacity:
        """While other datasets want the same nodes. A low ceiling slows, and refuses nothing."""
        if not ceilings:
            return self
        lowest = {name: min(c, self.limits.get(name, math.inf)) for name, c in ceilings.items()}
        return self._replace(limits={**self.limits, **lowest}, can_grow=True)


class Rounding:
    """Meets a share of one and a half tasks by running one and two in turn."""

    def __init__(self) -> None:
        self.used = 0.0
        """What has been in use since the last call."""
        self._credit = 0.0
        self._at: float | None = None

    def next(self, share: float, step: float, now: float) -> float:
        """A multiple of `step`."""
        down = share // step * step
        if self._at is not None and share > down:
            earned = self._credit + max(-step, min(share - self.used, step)) * (now - self._at)
            self._credit = max(-_MOST_DEBT_S * step, min(earned, _MOST_CREDIT_S * step))
        self._at = now
        return down + step if share > down and self._credit >= 0 else down


class Demand(NamedTuple):
    name: str
    compute: Compute
    request: Request


class Allowance(NamedTuple):
    size: int
    """The most tasks in flight, or the most actors."""
    borrows: bool


class Allocation(NamedTuple):
    allowances: list[Allowance]
    task_cpus: float
    """The most CPUs' worth of tasks in flight, over all operators."""


def allocate(demands: Sequence[Demand], capacity: Capacity) -> Allocation:
    room = dict(capacity.total)
    for name, limit in capacity.limits.items():
        room[name] = min(room.get(name, 0), limit)
    room["CPU"] = capacity.cpus

    pools = {i: d for i, d in enumerate(demands) if isinstance(d.compute, ActorPoolStrategy)}
    tasks = [demand for i, demand in enumerate(demands) if i not in pools]
    sizes = _pool_sizes(pools, tasks, room, capacity)
    pool_cpus = sum(sizes[i] * pool.request.cpus for i, pool in pools.items())
    first_actors = sum(pool.request.cpus for pool in pools.values())
    widest_task = max((task.request.cpus for task in tasks), default=0)

    lent = capacity.lent_cpus > 0
    spare = min(capacity.cpus, capacity.free_cpus) - pool_cpus
    idle = capacity.idle_cpus
    outgrows_loan = lent and idle > capacity.lent_cpus and idle >= widest_task
    tasks_borrow = not outgrows_loan and (lent or (pool_cpus > 0 and spare < widest_task))
    # With more pools than CPUs, one actor each is the least that can finish.
    pools_borrow = lent or (len(pools) > 1 and first_actors > capacity.free_cpus)
    if outgrows_loan:
        task_cpus = idle
    elif tasks_borrow or "CPU" in capacity.limits:
        task_cpus = max(capacity.cpus - pool_cpus, 1 if lent else min(pool_cpus, capacity.cpus))
    elif pool_cpus and capacity.paused_tasks_keep_cpus:
        # An excess could take an actor's CPU before the actor did, and be paused on it.
        task_cpus = max(spare, 1)
    else:
        # The engine queues the excess, so a worker's next task is there when it finishes one.
        task_cpus = 2 * max(capacity.cpus - pool_cpus, 1)

    allowances = []
    for i, demand in enumerate(demands):
        compute = demand.compute
        # What could never be scheduled must not slip through by asking for nothing.
        possible = demand.request.cpus <= capacity.total.get("CPU", 0)
        if isinstance(compute, ActorPoolStrategy):
            allowances.append(Allowance(sizes[i], pools_borrow and possible))
            continue
        amounts = demand.request.amounts
        fits = [task_cpus / (amounts.get("CPU") or 1)] if set(amounts) <= {"CPU"} else []
        for name, amount in amounts.items():
            queued = 1 if name in capacity.limits else 2
            fits.append((task_cpus if name == "CPU" else queued * room.get(name, 0)) / amount)
        size = min(compute.size or math.inf, *fits) if amounts else compute.size or fits[0]
        allowances.append(Allowance(max(1, int(size)), tasks_borrow and possible))
    return Allocation(allowances, task_cpus)


def _pool_sizes(
    pools: Mapping[int, Demand], tasks: Sequence[Demand], room: dict[str, float], capacity: Capacity
) -> dict[int, int]:
    """One actor for each pool, then one more each in turn while there is room."""
    left = dict(room)
    reserved: dict[str, float] = {}
    for task in tasks:
        for name, amount in task.request.amounts.items():
            if name != "CPU":
                reserved[name] = max(reserved.get(name, 0), amount)
    for amounts in (reserved, *(pool.request.amounts for pool in pools.values())):
        for name, amount in amounts.items():
            left[name] = left.get(name, 0) - amount
    for name, amount in left.items():
        users = [d.name for d in (*pools.values(), *tasks) if name in d.request.amounts]
        if amount < -1e-9 and name != "CPU" and users and not capacity.can_grow:
            have = room.get(name, 0)
            advice = ", or materialize() in between" if have and len(users) > 1 else ""
            raise ValueError(
                f"To run, {' and '.join(users)} would need "
                f"{describe_resources([(name, have - amount)])} at once, and this dataset may use "
                f"{describe_resources([(name, have)])}. Ask for less{advice}."
                + ("" if have else " None of its nodes has any to spare.")
            )

    sizes = dict.fromkeys(pools, 1)
    growing = dict(pools)
    while growing:
        for i, pool in list(growing.items()):
            assert isinstance(pool.compute, ActorPoolStrategy)
            amounts = pool.request.amounts
            most = pool.compute.max_size
            if not amounts and most == math.inf:
                most = max(pool.compute.initial_size, capacity.parallelism)
            fits = all(left[name] >= amount - 1e-9 for name, amount in amounts.items())
            awaited = capacity.can_grow and not capacity.lent_cpus and not capacity.limits
            if sizes[i] < most and (fits or (awaited and sizes[i] < pool.compute.initial_size)):
                sizes[i] += 1
                for name, amount in amounts.items():
                    left[name] -= amount
            else:
                del growing[i]
    return sizes
