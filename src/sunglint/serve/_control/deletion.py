"""Takes a deleted application down, callers first, so that what it has accepted finishes. Pure.

It takes no new requests from outside. Each deployment stays in the target, where it can still be
woken or mended, until nothing calls it and no request can be waiting for its first replica.
"""

from __future__ import annotations

from sunglint.serve._control.fleet import Fleet
from sunglint.serve._control.state import LEAVING, NOT_READY, App, Goal, State

_REPORT_S = 1.0
"""For a caller to say that it waits at zero replicas, even if that takes it a second try."""
_CONNECT_S = 0.5
"""For a caller to reach the replica that it has waited for."""


def wind_down(fleet: Fleet, app: App) -> bool:
    """Return whether any deployment has left the target."""
    if not app.deleting or (target := app.target) is None:
        return False
    before = len(target.goals)
    for name, goal in reversed(list(target.goals.items())):
        own = [replica for replica in app.replicas.values() if replica.release is target]
        callers = {*target.goals.values(), *(replica.goal for replica in own)}
        if any(name in each.spec.calls for each in callers) or awaited_until(app, goal) > fleet.now:
            continue
        del target.goals[name]
        for replica in own:
            if replica.goal is goal and replica.state in NOT_READY:
                fleet.stop(replica, "Its application was deleted.")
            elif replica.goal is goal and replica.state not in LEAVING:
                fleet.move(replica, State.RETIRED)
    if not target.goals:
        app.target = app.live = None
    return len(target.goals) < before


def awaited_until(app: App, goal: Goal) -> float:
    """Until when a request to a deleted application may be waiting to reach a replica."""
    assert app.deleted_at is not None
    if app.is_served(goal):
        until = goal.woke_at + _CONNECT_S if goal.woke_at is not None else 0.0
    elif goal.size == 0:
        until = app.deleted_at + _REPORT_S if goal.spec.autoscaling_config else 0.0
    else:
        until = 0.0 if goal.trouble and goal.trouble.blocked else float("inf")
    return min(until, app.deleted_at + goal.spec.graceful_shutdown_timeout_s)
