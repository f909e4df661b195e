"""Starts the replicas that are missing, and decides what happens when they do not fit. Pure.

New replicas start before old ones stop. Where both do not fit, on the nodes or within
`max_surge_percent`, old ones make room in waves, of one replica unless the user says otherwise.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Set

from sunglint.serve._control import messages as m
from sunglint.serve._control.capacity import Room, no_room
from sunglint.serve._control.fleet import Fleet
from sunglint.serve._control.state import NOT_READY, App, Goal, Replica, State

PLACEMENT_PATIENCE_S = 10.0
"""How long a deploy waits for resources that tasks or other actors hold."""


def start_missing(fleet: Fleet, app: App) -> None:
    target, app.awaits = app.target, frozenset()
    for goal, crew in app.crews().items():
        missing = goal.size - sum([replica.leave_by is None for replica in crew])
        backing_off = goal.trouble is not None and goal.trouble.retry_at > fleet.now
        if goal.spec.max_replicas_per_node is not None:
            missing += _stop_misdirected(fleet, app, goal, crew)
        if missing <= 0 or backing_off:
            continue
        # No further than the first that must wait: a constructor may call the deployments before
        # its own, which could then find their room taken.
        if not _grow(fleet, app, goal, crew, missing) or app.target is not target:
            return


def on_stalled(fleet: Fleet, app: App, replica: Replica, stall: m.Stalled) -> None:
    goal, reason = replica.goal, stall.reason
    if replica.release is not app.target or _make_room(fleet, app, goal, _rivals(fleet, app, goal)):
        return
    if fleet.can_grow or fleet.now - replica.created_at - stall.loading_s < PLACEMENT_PATIENCE_S:
        goal.troubled(reason)
    else:
        _cannot_start(fleet, app, goal, reason)


def wave(goal: Goal, default: float = 0.0) -> int:
    """How many replicas may be changing at once."""
    share = goal.spec.rolling_update_percentage or default
    return max(int(share * goal.size), 1)


def _grow(fleet: Fleet, app: App, goal: Goal, crew: list[Replica], missing: int) -> bool:
    """Start what may start now. Return False if the deployment waits for room that is coming."""
    spec = goal.spec
    namesakes = app.namesakes(goal)
    starting = sum([replica.state in NOT_READY for replica in crew])
    if any(replica.release is not app.target for replica in namesakes):
        if spec.rolling_update_percentage is not None:
            missing = min(missing, max(wave(goal), _surge(goal)) - starting)
        if spec.max_surge_percent is not None:
            allowed = goal.size + _surge(goal) - len(namesakes)
            if allowed <= 0:
                return not (starting or _make_room(fleet, app, goal, namesakes))
            missing = min(missing, allowed)
    avoid = _full_nodes(goal, namesakes)
    if spec.max_replicas_per_node is not None:
        # One at a time, since the engine chooses the node, and only then can it be counted.
        missing = min(missing, 1 - any(replica.state is State.PENDING for replica in crew))
    room = None if fleet.can_grow or missing <= 0 else fleet.room_for(app)
    if room is not None and len(crew) + missing > goal.required:
        missing = _spare_for_siblings(fleet, app, goal, missing)
    for _ in range(missing):
        if room is not None and not room.take(app.name, spec):
            return _on_no_room(fleet, app, goal)
        fleet.start(app, goal, avoid)
    return True


def _spare_for_siblings(fleet: Fleet, app: App, goal: Goal, missing: int) -> int:
    """How many of `missing` may start, and leave room for what the other deployments require."""
    crews = app.crews()
    short = [g for g, crew in crews.items() if g is not goal for _ in range(g.required - len(crew))]
    if not short:
        return missing
    going = set(app.replicas.values()).difference(*crews.values())
    room, required = fleet.room_for(app, without=going), max(goal.required - len(crews[goal]), 0)
    for _ in range(required):
        room.take(app.name, goal.spec)
    if not sum([room.take(app.name, sibling.spec) for sibling in short]):
        return missing
    extra = sum([room.take(app.name, goal.spec) for _ in range(missing - required)])
    return min(required + extra, missing)


def _surge(goal: Goal) -> int:
    return math.ceil(goal.size * (goal.spec.max_surge_percent or 0) / 100)


def _full_nodes(goal: Goal, namesakes: list[Replica]) -> frozenset[str]:
    if (limit := goal.spec.max_replicas_per_node) is None:
        return frozenset()
    on_node = Counter(replica.node_id for replica in namesakes if replica.node_id is not None)
    return frozenset(node_id for node_id, count in on_node.items() if count >= limit)


def _stop_misdirected(fleet: Fleet, app: App, goal: Goal, crew: list[Replica]) -> int:
    """Stop a replica that waits while it avoids a node that has room again. Return how many."""
    full = _full_nodes(goal, app.namesakes(goal))
    stale = [each for each in crew if each.state is State.PENDING and each.avoid - full]
    for replica in stale:
        fleet.stop(replica, "A node has come free, so it is asked for again.")
    return len(stale)


def _on_no_room(fleet: Fleet, app: App, goal: Goal) -> bool:
    """Return False if room may be coming."""
    rivals = _rivals(fleet, app, goal)
    owners = {replica.release: fleet.apps[replica.release.spec.name] for replica in rivals}
    if any(owner is app and release is not app.target for release, owner in owners.items()):
        if not any(replica.state in NOT_READY for replica in app.replicas.values()):
            _make_room(fleet, app, goal, rivals)
        return False
    if any(replica.state in (State.STOPPING, State.PENDING) for replica in rivals):
        return False
    awaited = {o.name for release, o in owners.items() if release is not o.target or o.deleting}
    if fleet.room().take(app.name, goal.spec):  # The room is there, but reserved.
        awaited.update(each.name for each in fleet.apps.values() if each.deploying and each.live)
    if _can_move(fleet, awaited, {app.name}):
        app.awaits = frozenset(awaited)
        return False
    own = {replica for replica in app.replicas.values() if replica.goal is goal}
    left = fleet.room_for(app, without=own).left_for(goal.spec.placement)
    _cannot_start(fleet, app, goal, no_room(goal.spec, goal.size, fleet.nodes, left))
    return True


def _can_move(fleet: Fleet, names: Set[str], waiting: Set[str]) -> bool:
    """Whether any of these applications can get on without those that are `waiting` for them."""
    apps = [fleet.apps[name] for name in names - waiting if name in fleet.apps]
    if any(app.deleting or not app.awaits for app in apps):
        return True
    awaited = {name for app in apps for name in app.awaits}
    return bool(apps) and _can_move(fleet, awaited, waiting | names)


def _cannot_start(fleet: Fleet, app: App, goal: Goal, reason: str) -> None:
    """Fail the deploy if it needs more replicas. Otherwise hold what there is, and say why."""
    placed = sum([replica.node_id is not None for replica in app.crews()[goal]])
    if app.deploying and placed < max(goal.floor, min(goal.needed, 1)):
        fleet.abandon(app, reason)
        return
    goal.needed = min(goal.needed, max(placed, goal.floor, 1))
    goal.troubled(reason).blocked = True


def _rivals(fleet: Fleet, app: App, goal: Goal) -> list[Replica]:
    """The replicas whose going could make room for one of `goal`."""
    spec = goal.spec
    needs = dict(spec.placement.resources).keys()
    nodes = {None, *Room(fleet.nodes).matching(spec.placement)}
    goals = {replica.goal for replica in fleet.replicas()}
    competing = {each for each in goals if needs & dict(each.spec.placement.resources).keys()}
    if spec.max_replicas_per_node is not None:
        competing.update(replica.goal for replica in app.namesakes(goal))
    return [each for each in fleet.replicas() if each.goal in competing and each.node_id in nodes]


def _make_room(fleet: Fleet, app: App, goal: Goal, rivals: list[Replica]) -> bool:
    """Stop a wave of old replicas, unless one is stopping. Return whether room is coming."""
    if any(replica.state is State.STOPPING for replica in rivals):
        return True
    old = [r for r in rivals if r.release.spec.name == app.name and r.release is not app.target]
    if not old:
        return False
    app.in_place = True
    for replica in app.replicas.values():
        if replica.release is app.target and replica.state is State.STANDBY:
            fleet.move(replica, State.RUNNING)
    name, running = goal.spec.name, State.RUNNING
    old.sort(key=lambda replica: (replica.state is running, replica.goal.spec.name != name))
    missing = goal.size - sum([replica.node_id is not None for replica in app.crews()[goal]])
    # What has surged can go without leaving the deployment short.
    count = max(wave(goal), min(_surge(goal), len(app.namesakes(goal)) - goal.size))
    for replica in old[: max(min(count, missing), 1)]:
        fleet.stop(replica, "The new version needs its place.")
    return True
