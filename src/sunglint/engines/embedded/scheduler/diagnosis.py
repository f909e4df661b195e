"""Says why work is waiting, and whether it can ever run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from sunglint.core import labels
from sunglint.core.resources import UNITS, describe_resources
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import placement
from sunglint.engines.embedded.scheduler.capacity import Grant, Pool, to_amounts
from sunglint.engines.embedded.scheduler.model import CREATED, REMOVED, Group, Node, Shape
from sunglint.engines.embedded.scheduler.state import State

_MOST_LISTED = 6


class Reason(NamedTuple):
    text: str
    """Follows the name of the task, actor or group."""
    stuck: bool
    """Waiting for running tasks to finish will not help."""


class Holder(NamedTuple):
    name: str
    grant: Grant
    lasting: bool


def can_run(state: State, shape: Shape) -> bool:
    return any(pool.could_hold(shape.needs) for pool in placement.allowed_pools(state, shape))


def hopeless(state: State, shape: Shape, name: str) -> wire.Failure | None:
    """For a shape that cannot run as things stand: the error, unless things may yet change."""
    who = "Actor" if shape.for_actor else "Task"
    wanted = shape.placement
    if wanted.group_id is not None:
        group = placement.group_of(state, wanted)
        if group is None or group.state == REMOVED:
            text = f"{name} cannot run: its placement group has been removed."
            return wire.Failure(f"{who}PlacementGroupRemoved", text)
        if group.state != CREATED:
            return None
    elif state.can_grow and (wanted.node_id is None or wanted.soft):
        return None
    return wire.Failure(f"{who}UnschedulableError", f"{name} {_no_place(state, shape)}")


def why_waiting(state: State, shape: Shape) -> Reason:
    group = placement.group_of(state, shape.placement)
    if group is not None and group.state != CREATED:
        return Reason(f"waits for its placement group, which is {group.state}.", stuck=False)
    pools = [p for p in placement.allowed_pools(state, shape) if p.could_hold(shape.needs)]
    if not pools:
        return Reason(f"{_no_place(state, shape)} It waits for such a node to join.", stuck=True)
    holders = _holders(state, pools, dict(shape.needs))
    if any(pool.copy().take(shape.needs) for pool in pools):
        return Reason("waits for a worker to start.", stuck=False)
    stuck = not any(_without_tasks(pool, holders).take(shape.needs) for pool in pools)
    needs = describe_resources(shape.placement.resources)
    return Reason(f"needs {needs}, and waits for: {_list_holders(holders)}.", stuck)


def group_can_fit(state: State, group: Group) -> bool:
    if group.checked != state.layout:
        group.checked = state.layout
        try:
            group.possible = placement.plan_bundles(state, group, emptied=True) is not None
        except placement.SearchTooLong:
            group.possible = True
    return group.possible


def _group_needs(group: Group) -> str:
    spec = group.spec
    kinds = Counter(
        describe_resources(bundle) + (f" on a node with {selector.to_dict()}" if selector else "")
        for bundle, selector in zip(spec.bundles, spec.selectors, strict=True)
    )
    bundles = _shortened([f"{count} x [{kind}]" for kind, count in kinds.items()])
    return f"needs {bundles} ({spec.strategy})"


def group_misfit(state: State, group: Group) -> str:
    names = {name for bundle in group.spec.bundles for name, _ in bundle}
    nodes = _list_nodes(state, names, with_labels=any(group.spec.selectors))
    return f"{_group_needs(group)}, but {nodes}."


def why_group_waiting(state: State, group: Group) -> Reason:
    if not group_can_fit(state, group):
        return Reason(f"{group_misfit(state, group)} It waits for nodes to join.", stuck=True)
    names = {name for bundle in group.spec.bundles for name, _ in bundle}
    holders = _holders(state, [node.pool for node in state.nodes.values()], names)
    text = f"{_group_needs(group)}, and waits for: {_list_holders(holders)}."
    return Reason(text, stuck=True)


def _no_place(state: State, shape: Shape) -> str:
    wanted = shape.placement
    need = f"needs {describe_resources(wanted.resources)}"
    if wanted.selectors[0]:
        need += " on a node with " + " or ".join(str(s.to_dict()) for s in wanted.selectors)
    if group := placement.group_of(state, wanted):
        bundles = _shortened([str(dict(bundle)) for bundle in group.spec.bundles])
        return f"{need}, and no bundle of its placement group offers that: {bundles}."
    if wanted.node_id is not None and not wanted.soft:
        node = state.nodes.get(int(wanted.node_id, 16))
        if node is None or not node.accepts_work:
            fate = "does not exist" if node is None else "is draining or gone"
            return f"is pinned to the node {wanted.node_id}, which {fate}."
        need += f" on the node {wanted.node_id}"
    names = [name for name, _ in wanted.resources]
    nodes = _list_nodes(state, names, with_labels=bool(wanted.selectors[0]))
    return f"{need}, but {nodes}. Ask for less, or give a node what is missing."


def _list_nodes(state: State, names: Iterable[str], with_labels: bool) -> str:
    shown = sorted(names) or ["CPU"]

    def describe(node: Node) -> str:
        total = to_amounts(node.pool.total)
        text = describe_resources((name, total.get(name, 0)) for name in shown)
        own = {key: value for key, value in node.labels.items() if key != labels.NODE_ID}
        return f"{text} and {f'the labels {own}' if own else 'no labels'}" if with_labels else text

    nodes = [describe(node) for node in state.nodes.values() if node.accepts_work]
    if len(state.nodes) == 1 and nodes:
        return f"this machine has {nodes[0]}"
    kinds = [f"{count} x [{kind}]" for kind, count in Counter(nodes).items()]
    return f"the nodes have {_shortened(kinds)}"


def _holders(state: State, pools: list[Pool], names: Iterable[str]) -> list[Holder]:
    holders = []
    for worker in state.workers.values():
        if worker.grant is not None:
            if worker.actor is not None:
                name = f"actor {worker.actor.spec.class_name}"
            else:
                name = f"{'blocked ' if worker.blocked else ''}task {worker.last_name}"
            holders.append(Holder(name, worker.grant, worker.blocked or worker.actor is not None))
    for group in state.groups.values():
        name = f"placement group {group.spec.name or wire.hex_id(group.id)}"
        holders += [Holder(name, grant, True) for grant in group.reserved if grant]
    wanted = set(names)
    return [h for h in holders if h.grant.pool in pools and wanted & _held(h.grant).keys()]


def _held(grant: Grant) -> dict[str, int]:
    return {name: units for name, units in grant.needs if name != "CPU" or not grant.lent_cpu}


def _without_tasks(pool: Pool, holders: list[Holder]) -> Pool:
    scratch = pool.copy()
    for holder in holders:
        if holder.grant.pool is pool and not holder.lasting:
            scratch.give_back(holder.grant)
    return scratch


def _list_holders(holders: list[Holder]) -> str:
    totals: dict[str, Counter[str]] = {}
    for holder in holders:
        totals.setdefault(holder.name, Counter()).update(_held(holder.grant))
    counts = Counter(h.name for h in holders if not h.name.startswith("placement group"))
    entries = []
    for name, units in totals.items():
        amounts = describe_resources((resource, n / UNITS) for resource, n in units.items())
        entries.append(f"{f'{counts[name]} x ' if counts[name] > 1 else ''}{name} ({amounts})")
    return _shortened(entries) or "room on the right nodes"


def _shortened(items: list[str]) -> str:
    extra = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {extra} more" if extra > 0 else "")
