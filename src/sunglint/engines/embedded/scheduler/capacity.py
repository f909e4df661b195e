"""Counts the resources of a node or a bundle, in whole units."""

from __future__ import annotations

from msgspec import Struct

from sunglint.core.resources import UNITS
from sunglint.core.specs import Resources

Needs = tuple[tuple[str, int], ...]
GpuShares = tuple[tuple[str, int], ...]


def to_units(resources: Resources) -> Needs:
    return tuple((name, round(amount * UNITS)) for name, amount in resources)


def to_amounts(units: dict[str, int]) -> dict[str, float]:
    return {name: amount / UNITS for name, amount in units.items() if amount > 0}


class Grant(Struct, eq=False, gc=False):
    """What was taken from a pool."""

    pool: Pool
    needs: Needs
    gpus: GpuShares
    lent_cpu: int = 0

    def lend_cpu(self) -> None:
        """Let others use the CPUs while the holder waits."""
        if not self.lent_cpu:
            self.lent_cpu = dict(self.needs).get("CPU", 0)
            if self.lent_cpu:
                self.pool.free["CPU"] += self.lent_cpu

    def reclaim_cpu(self) -> None:
        """This may overdraw the pool: making the holder wait for its CPUs could deadlock."""
        if self.lent_cpu:
            self.pool.free["CPU"] -= self.lent_cpu
            self.lent_cpu = 0

    def release(self) -> None:
        if self.lent_cpu:
            self.reclaim_cpu()
        self.pool.give_back(self)


class Pool:
    """GPUs are also counted one by one, since two halves of different GPUs are not a whole."""

    __slots__ = ("free", "free_gpus", "gpus", "node_id", "total")

    def __init__(self, node_id: int, total: dict[str, int], gpus: dict[str, int]) -> None:
        self.node_id = node_id
        self.total = total
        self.gpus = gpus
        self.free = dict(total)
        self.free_gpus = dict(gpus)

    def copy(self, *, emptied: bool = False) -> Pool:
        """A scratch pool to plan with. If `emptied`, as if nothing were held."""
        pool = Pool(self.node_id, self.total, self.gpus)
        if not emptied:
            pool.free, pool.free_gpus = dict(self.free), dict(self.free_gpus)
        return pool

    def take(self, needs: Needs) -> Grant | None:
        free = self.free
        gpus: GpuShares = ()
        for name, amount in needs:
            if free.get(name, 0) < amount:
                return None
            if name == "GPU" and not (gpus := self._choose_gpus(amount)):
                return None
        for name, amount in needs:
            free[name] -= amount
        for gpu, share in gpus:
            self.free_gpus[gpu] -= share
        return Grant(self, needs, gpus)

    def give_back(self, grant: Grant) -> None:
        for name, amount in grant.needs:
            self.free[name] += amount
        for gpu, share in grant.gpus:
            self.free_gpus[gpu] += share

    def could_hold(self, needs: Needs) -> bool:
        return self.copy(emptied=True).take(needs) is not None

    def _choose_gpus(self, amount: int) -> GpuShares:
        share = min(amount, UNITS)
        roomy = [gpu for gpu, free in self.free_gpus.items() if free >= share]
        # The fullest first, which keeps other GPUs whole.
        roomy.sort(key=self.free_gpus.__getitem__)
        count = amount // share
        return tuple((gpu, share) for gpu in roomy[:count]) if len(roomy) >= count else ()
