"""What the autoscaler may know of a deployment. The reconciler makes these, and never reads one."""

from __future__ import annotations

from msgspec import Struct

from sunglint.serve._control.state import LEAVING, App, State
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec


class DeploymentView(Struct, frozen=True):
    """A deployment of the version that its application is moving to, or has reached."""

    app: AppSpec
    spec: DeploymentSpec
    """Neither spec has its `code`. Both are the same objects until the next deploy."""
    target: int
    ready: tuple[str, ...]
    """The replicas that take new requests from anyone, of whichever version."""
    starting: tuple[str, ...]
    leaving: tuple[str, ...]
    """Those that are finishing their requests. A replica in none of the three is dead."""
    startup_s: tuple[float, ...]
    """How long the last few replicas took from being asked for to being ready, oldest first."""


def views(app: App) -> list[DeploymentView]:
    if (target := app.target) is None:
        return []
    ids: dict[str, tuple[list[str], ...]] = {name: ([], [], []) for name in target.goals}
    running = State.RUNNING
    for replica in app.replicas.values():
        if lists := ids.get(replica.goal.spec.name):
            column = 0 if replica.state is running else 2 if replica.state in LEAVING else 1
            lists[column].append(replica.replica_id)
    result = []
    for name, goal in target.goals.items():
        ready, starting, leaving = map(tuple, ids[name])
        result.append(
            DeploymentView(
                target.spec, goal.spec, goal.size, ready, starting, leaving, goal.startup_s
            )
        )
    return result
