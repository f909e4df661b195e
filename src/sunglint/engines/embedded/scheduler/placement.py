"""Chooses where a task, an actor or a group's bundles go."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from sunglint.core.specs import Placement
from sunglint.engines.embedded.scheduler.capacity import Grant, Pool, to_units
from sunglint.engines.embedded.scheduler.model import Group, Shape
from sunglint.engines.embedded.scheduler.state import State

_SEARCH_STEPS = 20_000
_SHAPES_CACHED = 1_000


class SearchTooLong(Exception):
    """Packing is NP-hard, and the scheduler must not stall on it."""


def acquire(state: State, shape: Shape) -> Grant | None:
    if (pools := state.pools_by_shape.get(shape)) is None:
        pools = allowed_pools(state, shape)
        if not shape.placement.spread:
            if len(state.pools_by_shape) >= _SHAPES_CACHED:
                state.pools_by_shape.clear()
            state.pools_by_shape[shape] = pools
    for pool in pools:
        if grant := pool.take(shape.needs):
            if shape.placement.spread:
                state.spread_turn = pool.node_id
            return grant
    return None


def allowed_pools(state: State, shape: Shape) -> list[Pool]:
    """The pools that a shape may use, best first. A fallback comes after all that precedes it."""
    placement = shape.placement
    if placement.group_id is not None:
        pools = _bundle_pools(state, placement)
    else:
        pools = [node.pool for node in state.nodes.values() if node.accepts_work]
        if placement.spread:
            pools.sort(key=lambda pool: pool.node_id <= state.spread_turn)
    if placement.selectors[0].requirements:
        pools = [
            pool
            for selector in placement.selectors
            for pool in pools
            if selector.matches(state.nodes[pool.node_id].labels)
        ]
    if placement.node_id is not None:
        wanted = int(placement.node_id, 16)
        chosen = [p for p in pools if p.node_id == wanted and p.could_hold(shape.needs)]
        if chosen or not placement.soft:
            return chosen
    return pools


def _bundle_pools(state: State, placement: Placement) -> list[Pool]:
    group = group_of(state, placement)
    if group is None:
        return []
    index = placement.bundle_index
    return [pool for pool in (group.pools if index < 0 else group.pools[index : index + 1]) if pool]


def group_of(state: State, placement: Placement) -> Group | None:
    return None if placement.group_id is None else state.groups.get(int(placement.group_id, 16))


def plan_bundles(state: State, group: Group, *, emptied: bool = False) -> dict[int, int] | None:
    """Find a node for each bundle that has none, in the order in which to reserve them.

    If `emptied`, plan as if the nodes held nothing but this group.
    """
    spec = group.spec
    pools = {n.id: n.pool.copy(emptied=emptied) for n in state.nodes.values() if n.accepts_work}
    load = Counter(grant.pool.node_id for grant in group.reserved if grant)
    if emptied:
        for kept in group.reserved:
            if kept and kept.pool.node_id in pools:
                pools[kept.pool.node_id].take(kept.needs)
    needs = {i: to_units(spec.bundles[i]) for i, kept in enumerate(group.reserved) if not kept}
    matching = {
        i: [n for n in pools if spec.selectors[i].matches(state.nodes[n].labels)] for i in needs
    }
    for name in {name for each in needs.values() for name, _ in each}:
        wanted = sum(dict(each).get(name, 0) for each in needs.values())
        if wanted > sum(max(pool.free.get(name, 0), 0) for pool in pools.values()):
            return None
    # The hardest first: fewest nodes to choose from, then largest.
    order = sorted(needs, key=lambda i: (len(matching[i]), -sum(n for _, n in needs[i])))

    selectors = set(spec.selectors)
    fits = {n: tuple(each.matches(state.nodes[n].labels) for each in selectors) for n in pools}

    def likeness(node: int) -> tuple[object, ...]:
        pool = pools[node]
        return fits[node], load[node], *pool.free.items(), *sorted(pool.free_gpus.values())

    def search(strategy: str) -> dict[int, int] | None:
        def choices(index: int) -> Iterator[int]:
            # Of nodes that are alike in every way, trying one is enough.
            nodes = list({likeness(node): node for node in reversed(matching[index])}.values())
            nodes.sort()
            if strategy == "STRICT_SPREAD":
                return iter([node for node in nodes if not load[node]])
            if strategy == "STRICT_PACK" and load.total():
                return iter([node for node in nodes if load[node]])
            return iter(sorted(nodes, key=load.__getitem__, reverse=strategy == "PACK"))

        taken: list[Grant] = []
        untried = [choices(order[0])]
        for _ in range(_SEARCH_STEPS + len(order)):
            bundle = needs[order[len(taken)]]
            if grant := next(filter(None, (pools[n].take(bundle) for n in untried[-1])), None):
                taken.append(grant)
                load[grant.pool.node_id] += 1
                if len(taken) == len(order):
                    return {i: each.pool.node_id for i, each in zip(order, taken, strict=True)}
                untried.append(choices(order[len(taken)]))
            elif taken:
                untried.pop()
                load[taken[-1].pool.node_id] -= 1
                taken.pop().release()
            else:
                return None
        raise SearchTooLong

    if spec.strategy == "STRICT_SPREAD" and len(order) > sum(not load[node] for node in pools):
        return None
    # PACK means on one node, if any node has the room.
    return (spec.strategy == "PACK" and search("STRICT_PACK")) or search(spec.strategy)
