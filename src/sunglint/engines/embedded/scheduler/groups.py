"""Placement groups: reserving bundles, losing them with a node, and giving them back."""

from __future__ import annotations

import operator

from sunglint.core.engine import GroupInfo
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import (
    actors,
    diagnosis,
    journal,
    objects,
    placement,
    tasks,
    workers,
)
from sunglint.engines.embedded.scheduler.capacity import Pool, to_units
from sunglint.engines.embedded.scheduler.model import (
    CREATED,
    DEAD,
    GROUP_MOVES,
    REMOVED,
    RESCHEDULING,
    Client,
    Group,
    Job,
    move,
)
from sunglint.engines.embedded.scheduler.state import State

_REMOVED_KEPT = 1_000
_WAS_REMOVED = wire.Failure("TaskPlacementGroupRemoved", "its placement group was removed")
_NEVER_READY = wire.Failure("TaskPlacementGroupRemoved", "The placement group has been removed.")


def on_create(state: State, client: Client, request: wire.CreateGroup) -> None:
    assert client.job is not None
    spec, namespace = request.spec, client.job.context.namespace
    if spec.name and _named(state, namespace, spec.name):
        text = f"A placement group named {spec.name!r} already exists in this namespace."
        state.refuse(client, request, "RaySystemError", text)
        return
    scope = None if spec.detached else tasks.scope_of(client)
    if scope is not None and (scope.ended if isinstance(scope, Job) else scope.state == DEAD):
        text = "The job or detached actor that would own this placement group has ended."
        state.refuse(client, request, "OwnerDiedError", text)
        return
    size = len(spec.bundles)
    group = Group(
        request.id, spec, namespace, client.job, scope, state.now, [None] * size, [None] * size
    )
    if not state.can_grow and not diagnosis.group_can_fit(state, group):
        text = f"The placement group {diagnosis.group_misfit(state, group)}"
        state.refuse(client, request, "PlacementGroupUnschedulableError", text)
        return
    state.groups[group.id] = state.pending_groups[group.id] = group
    state.too_little_for_groups = None
    journal.group(state, group)
    state.should_dispatch = True
    state.reply(client, request)


def reserve_pending(state: State) -> bool:
    """Reserve what can be. Return whether a group still waits for running tasks to end."""
    failed_with, free = state.too_little_for_groups, _free_amounts(state)
    if failed_with is None or any(map(operator.gt, free, failed_with)):
        misfits = set()
        for group in list(state.pending_groups.values()):
            spec = group.spec
            # Groups that hold nothing yet and ask for the same would all fail alike.
            kind = (
                group.id if any(group.reserved) else (spec.bundles, spec.selectors, spec.strategy)
            )
            if kind not in misfits:
                try:
                    plan = placement.plan_bundles(state, group)
                except placement.SearchTooLong:
                    plan = None
                if plan is None:
                    misfits.add(kind)
                else:
                    _reserve(state, group, plan)
        state.too_little_for_groups = _free_amounts(state)
    return any(diagnosis.group_can_fit(state, group) for group in state.pending_groups.values())


def _free_amounts(state: State) -> list[int]:
    pools = [node.pool for node in state.nodes.values()]
    return [units for pool in pools for units in (*pool.free.values(), *pool.free_gpus.values())]


def _reserve(state: State, group: Group, plan: dict[int, int]) -> None:
    for index, node_id in plan.items():
        grant = state.nodes[node_id].pool.take(to_units(group.spec.bundles[index]))
        assert grant is not None
        group.reserved[index] = grant
        group.pools[index] = Pool(node_id, dict(grant.needs), dict(grant.gpus))
    move(group, GROUP_MOVES, CREATED)
    del state.pending_groups[group.id]
    state.layout_changed()
    journal.group(state, group)
    _answer_waiters(state, group)


def on_await(state: State, client: Client, message: wire.AwaitGroup) -> None:
    objects.create(state, client, message.id)
    group = state.groups.get(message.group)
    if group is None:
        objects.resolve(state, message.id, _NEVER_READY, client)
        return
    group.waiters = [each for each in group.waiters if each[1].id in state.entries]
    group.waiters.append((client, message))
    if group.id not in state.pending_groups:
        _answer_waiters(state, group)


def _answer_waiters(state: State, group: Group) -> None:
    for client, message in group.waiters:
        value = message.value if group.state == CREATED else _NEVER_READY
        objects.resolve(state, message.id, value, client)
    group.waiters.clear()


def on_remove(state: State, client: Client, request: wire.RemoveGroup) -> None:
    if group := state.groups.get(request.id):
        remove(state, group)
    state.reply(client, request)


def remove(state: State, group: Group) -> None:
    if group.state == REMOVED:
        return
    move(group, GROUP_MOVES, REMOVED)
    state.pending_groups.pop(group.id, None)
    for worker in state.workers.values():
        if worker.grant is not None and worker.grant.pool in group.pools:
            if worker.actor is not None and worker.actor.state != DEAD:
                actors.bury(state, worker.actor, actors.died(worker.actor, _WAS_REMOVED.text))
            else:
                workers.kill(state, worker, _WAS_REMOVED)
    for index in range(len(group.pools)):
        _release_bundle(group, index)
    journal.group(state, group)
    _answer_waiters(state, group)
    state.removed_groups.append(group.id)
    if len(state.removed_groups) > _REMOVED_KEPT:
        del state.groups[state.removed_groups.popleft()]
    state.layout_changed()
    state.should_dispatch = True


def _release_bundle(group: Group, index: int) -> None:
    if grant := group.reserved[index]:
        grant.release()
    group.reserved[index] = group.pools[index] = None


def on_node_lost(state: State, node_id: int) -> None:
    for group in state.groups.values():
        lost = [i for i, pool in enumerate(group.pools) if pool and pool.node_id == node_id]
        if lost:
            for index in lost:
                _release_bundle(group, index)
            move(group, GROUP_MOVES, RESCHEDULING)
            group.since, group.warned = state.now, False
            state.pending_groups[group.id] = group
            journal.group(state, group)


def on_list(state: State, client: Client, request: wire.ListGroups) -> None:
    found: list[Group | None] = list(state.groups.values())
    if request.id is not None:
        found = [state.groups.get(request.id)]
    elif request.name is not None:
        assert client.job is not None
        found = [_named(state, client.job.context.namespace, request.name)]
    state.reply(client, request, [_describe(group) for group in found if group])


def _describe(group: Group) -> GroupInfo:
    nodes = tuple(wire.hex_id(pool.node_id) if pool else None for pool in group.pools)
    return GroupInfo(wire.hex_id(group.id), group.spec, group.state, nodes)


def _named(state: State, namespace: str, name: str) -> Group | None:
    for group in state.groups.values():
        is_live = group.state != REMOVED
        if name and is_live and (group.namespace, group.spec.name) == (namespace, name):
            return group
    return None
