"""Brings an application's replicas towards its target: which stay, take over and stop. Pure.

Each step is linear in the number of replicas. `growth.py` has the step that starts them.
"""

from __future__ import annotations

from collections import Counter

from sunglint.serve._control.deletion import wind_down
from sunglint.serve._control.fleet import Fleet
from sunglint.serve._control.growth import start_missing, wave
from sunglint.serve._control.messages import Build, Update
from sunglint.serve._control.ranks import assign_ranks
from sunglint.serve._control.state import (
    LEAVING,
    NOT_READY,
    App,
    Briefing,
    Change,
    Goal,
    Replica,
    State,
    count_ready,
)

_UNWANTED = "Its version is no longer wanted."
_RECONFIGURED_AT_ONCE = 0.2
_STOPPED_FIRST = {State.PENDING: 0, State.STARTING: 1, State.STANDBY: 2, State.RUNNING: 3}


def advance(fleet: Fleet, app: App) -> None:
    while True:
        target = app.target
        _inherit(app)
        for goal, crew in app.crews().items():
            _shed(fleet, goal, crew)
        _hand_over(fleet, app)
        _stop_retired(fleet, app)
        start_missing(fleet, app)
        if app.target is target and not wind_down(fleet, app):
            break
    for goal, crew in app.crews().items():
        _brief(fleet, goal, crew)


def _inherit(app: App) -> None:
    """Pass to the target each replica that can become one of its own without a restart."""
    if (target := app.target) is None:
        return
    for replica in app.replicas.values():
        if replica.release is not target and replica.state not in LEAVING:
            goal = target.goals.get(replica.goal.spec.name)
            # A `reconfigure` that hangs must not hold up the deploy that would mend it.
            busy = app.deploying and replica.reconfiguring
            if goal is not None and not busy and _can_serve(replica, goal):
                replica.release, replica.goal, replica.inherited = target, goal, True
                goal.ranked = False


def _can_serve(replica: Replica, goal: Goal) -> bool:
    has, wanted = replica.told.spec if replica.told else replica.goal.spec, goal.spec
    if not wanted.code_version or has.code_version != wanted.code_version:
        return False
    if has.max_replicas_per_node != wanted.max_replicas_per_node:
        return False
    # A `user_config` can be replaced in a replica that is ready, but never taken back.
    can_replace = wanted.user_config is not None and replica.state not in NOT_READY
    return can_replace or has.user_config == wanted.user_config


def _shed(fleet: Fleet, goal: Goal, crew: list[Replica]) -> None:
    """Stop the replicas that are too many, and those on draining nodes whose time has come."""
    staying = [replica for replica in crew if replica.leave_by is None]
    if len(staying) > goal.size:
        # From the emptiest nodes, so that a cluster can shrink.
        on_node = Counter([replica.node_id for replica in staying])
        staying.reverse()
        staying.sort(key=lambda replica: (_STOPPED_FIRST[replica.state], on_node[replica.node_id]))
        surplus = len(staying) - goal.size
        for replica in staying[:surplus]:
            fleet.stop(replica, f"The deployment is shrinking to {goal.size}.")
        del staying[:surplus]
    still_needed = goal.size - count_ready(staying)
    for replica in crew:
        if replica.leave_by is not None:
            if still_needed > 0 and fleet.now < replica.leave_by and replica.state not in NOT_READY:
                still_needed -= 1
            else:
                fleet.stop(replica, "Its node is draining.")


def _hand_over(fleet: Fleet, app: App) -> None:
    target, crews = app.target, app.crews()
    whole = all(_is_whole(goal, crew) for goal, crew in crews.items())
    no_wait = whole or app.in_place or app.live is None or app.live is target
    standby = State.STANDBY
    for replica in app.replicas.values():
        if replica.release is target:
            if no_wait and replica.state is standby:
                fleet.move(replica, State.RUNNING)
        elif replica.state in NOT_READY:
            fleet.stop(replica, _UNWANTED)
        elif replica.state is standby or (whole and replica.state is State.RUNNING):
            fleet.move(replica, State.RETIRED)
    if whole and target is not None and app.deploying:
        app.live = target
        fleet.end_deploy(target.spec.version, None)
    for goal, crew in crews.items():
        if count_ready(crew) >= goal.size:
            goal.reached = goal.reached or not _is_shrinking(app, goal)
            if all(replica.leave_by is None for replica in crew):
                goal.trouble = None


def _is_whole(goal: Goal, crew: list[Replica]) -> bool:
    ready = [replica for replica in crew if replica.state not in NOT_READY]
    return len(ready) >= goal.required and all(r.is_up_to_date for r in ready)


def _is_shrinking(app: App, goal: Goal) -> bool:
    return goal.change is Change.DOWN and any(
        replica.goal is goal and replica.state in LEAVING for replica in app.replicas.values()
    )


def _stop_retired(fleet: Fleet, app: App) -> None:
    state = State.RETIRED
    if retired := [replica for replica in app.replicas.values() if replica.state is state]:
        callers = {(replica.release, replica.goal) for replica in app.replicas.values()}
        called = {(release, name) for release, goal in callers for name in goal.spec.calls}
        for replica in retired:
            if (replica.release, replica.goal.spec.name) not in called:
                fleet.stop(replica, _UNWANTED)


def _brief(fleet: Fleet, goal: Goal, crew: list[Replica]) -> None:
    """Build the replicas that have just been placed, and tell the others what has changed."""
    placed = [replica for replica in crew if replica.node_id is not None]
    settled = len(crew) == goal.size == count_ready(crew)
    if (settled and not goal.ranked) or any(replica.rank is None for replica in placed):
        assign_ranks(placed, close_gaps=settled)
        goal.ranked = settled
    spec, size = goal.spec, goal.size
    # In waves, so that a bad `user_config` reaches few replicas.
    may_reconfigure = wave(goal, _RECONFIGURED_AT_ONCE) - sum([r.reconfiguring for r in placed])
    for replica in placed:
        told, rank = replica.told, replica.rank
        assert rank is not None
        if told is None:
            replica.told = Briefing(spec, rank, size)
            fleet.commands.append(Build(replica.replica_id, replica.release.spec, replica.told))
        elif told.spec is not spec or told.world_size != size or told.rank is not rank:
            reconfigures = told.spec.user_config != spec.user_config
            if replica.updating or replica.state in NOT_READY:
                continue
            if reconfigures and may_reconfigure <= 0:
                continue
            may_reconfigure -= reconfigures
            replica.told = Briefing(spec, rank, size)
            replica.updating, replica.reconfiguring = True, reconfigures
            fleet.commands.append(Update(replica.replica_id, replica.told))
