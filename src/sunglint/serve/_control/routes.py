"""What the routing table says of an application. Pure."""

from __future__ import annotations

from sunglint.serve._control.state import STATES, App, Goal
from sunglint.serve._routing.table import AppRoutes, DeploymentRoute, ReplicaRoute


def routes(app: App) -> AppRoutes:
    shown, target = app.live or app.target, app.target
    ingress = None if shown is None else shown.spec.ingress
    # Its predecessor may have had another name, and is being stopped to make room for it.
    early = target.goals.get(target.spec.ingress) if target is not None and app.in_place else None
    replicas = []
    for replica in app.replicas.values():
        if replica.address is not None and replica.told is not None:
            spec = replica.told.spec
            route = ReplicaRoute(
                replica.replica_id,
                spec.name,
                replica.release.code_version,
                spec.name == ingress or replica.goal is early,
                STATES[replica.state].audience,
                replica.address,
                spec.max_ongoing_requests,
            )
            replicas.append(route)
    return AppRoutes(
        route_prefix=None if shown is None or app.deleting else shown.spec.route_prefix,
        ingress=ingress,
        version=None if target is None else target.code_version,
        deployments={
            name: _deployment(goal, app.deploying)
            for release in (target, app.live)
            if release is not None
            for name, goal in release.goals.items()
        },
        replicas=tuple(replicas),
        closed=app.deleting,
    )


def _deployment(goal: Goal, deploying: bool) -> DeploymentRoute:
    spec, trouble = goal.spec, goal.trouble
    return DeploymentRoute(
        error=trouble.reason if trouble and trouble.blocked and not deploying else None,
        max_queued_requests=spec.max_queued_requests,
        backpressure=spec.backpressure_config,
        autoscales=spec.autoscaling_config is not None,
        logging_config=spec.logging_config,
    )
