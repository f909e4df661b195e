"""What the reconciler knows: applications, their replicas, and a replica's legal moves.

Every `serve.run` makes a new version of its application. That version's replicas wait in STANDBY
until all of them are ready, and then take over together. The old ones are RETIRED: they serve only
their own version's callers, and each stops once those have stopped.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import (
    Address,
    AppRoutes,
    Audience,
    DeploymentRoute,
    ReplicaRoute,
)
from sunglint.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
)


class State(Enum):
    PENDING = "waiting for a node"
    STARTING = "running its constructor"
    STANDBY = "waiting for the rest of its version"
    RUNNING = "serving"
    RETIRED = "serving what is left of its version"
    STOPPING = "finishing its requests"
    STOPPED = "gone"


class Row(NamedTuple):
    next: set[State]
    audience: Audience
    shown_as: str


STATES: dict[State, Row] = {
    State.PENDING: Row({State.STARTING, State.STOPPING}, Audience.NOBODY, "STARTING"),
    State.STARTING: Row({State.STANDBY, State.STOPPING}, Audience.NOBODY, "STARTING"),
    State.STANDBY: Row(
        {State.RUNNING, State.RETIRED, State.STOPPING}, Audience.OWN_VERSION, "STARTING"
    ),
    State.RUNNING: Row({State.RETIRED, State.STOPPING}, Audience.ANYONE, "RUNNING"),
    State.RETIRED: Row({State.STOPPING}, Audience.OWN_VERSION, "STOPPING"),
    State.STOPPING: Row({State.STOPPED}, Audience.NOBODY, "STOPPING"),
    State.STOPPED: Row(set(), Audience.NOBODY, "STOPPED"),
}

NOT_READY = (State.PENDING, State.STARTING)


@dataclass(eq=False)
class Replica:
    replica_id: str
    app: AppSpec
    deployment: DeploymentSpec
    created_at: float
    state: State = State.PENDING
    node_id: str | None = None
    address: Address | None = None


@dataclass
class Trouble:
    """Why a deployment of the live version is short of replicas."""

    reason: str
    retry_at: float = 0.0
    failed_starts: int = 0
    blocked: bool = False
    """Starting a replica has been tried and has not worked, so requests should not wait."""


@dataclass(eq=False)
class App:
    name: str
    asked: AppSpec
    """What the latest `serve.run` asked for, whatever came of it."""
    asked_at: float
    target: AppSpec | None = None
    live: AppSpec | None = None
    """The last version that was wholly ready, which a failed deploy falls back to."""
    in_place: bool = False
    """There was no room for both versions, so new replicas serve as soon as they are ready."""
    failure: str | None = None
    deleting: bool = False
    replicas: dict[str, Replica] = field(default_factory=dict)
    troubles: dict[str, Trouble] = field(default_factory=dict)

    @property
    def deploying(self) -> bool:
        return self.target is not None and self.target is not self.live

    def current(self, deployment: DeploymentSpec) -> list[Replica]:
        """The replicas that count towards a deployment of the target."""
        return [
            replica
            for replica in self.replicas.values()
            if replica.deployment is deployment and STATES[replica.state].shown_as != "STOPPING"
        ]

    def is_short_of(self, deployment: DeploymentSpec) -> bool:
        ready = sum(replica.state not in NOT_READY for replica in self.current(deployment))
        return ready < deployment.num_replicas

    def status(self) -> tuple[ApplicationStatus, str]:
        if self.deleting:
            return ApplicationStatus.DELETING, ""
        if self.failure is not None:
            return ApplicationStatus.DEPLOY_FAILED, self.failure
        assert self.target is not None
        short = [self._progress(d) for d in self.target.deployments if self.is_short_of(d)]
        if self.deploying:
            return ApplicationStatus.DEPLOYING, " ".join(short)
        return ApplicationStatus.UNHEALTHY if short else ApplicationStatus.RUNNING, " ".join(short)

    def overview(self) -> ApplicationStatusOverview:
        deployments = {}
        for deployment in (self.target or self.asked).deployments:
            if self.target is None and self.failure is not None:
                status, message = DeploymentStatus.DEPLOY_FAILED, self.failure
            elif self.target is None or self.deploying:
                status, message = DeploymentStatus.UPDATING, ""
            elif self.is_short_of(deployment):
                status, message = DeploymentStatus.UNHEALTHY, self._progress(deployment)
            else:
                status, message = DeploymentStatus.HEALTHY, ""
            states = Counter(
                STATES[replica.state].shown_as
                for replica in self.replicas.values()
                if replica.deployment.name == deployment.name
            )
            deployments[deployment.name] = DeploymentStatusOverview(status, dict(states), message)
        return ApplicationStatusOverview(*self.status(), self.asked_at, deployments)

    def routes(self) -> AppRoutes:
        shown = self.live or self.target
        blocked = {name: each.reason for name, each in self.troubles.items() if each.blocked}
        return AppRoutes(
            route_prefix=None if shown is None else shown.route_prefix,
            ingress=None if shown is None else shown.ingress,
            version=None if self.target is None else self.target.version,
            deployments={
                deployment.name: DeploymentRoute(
                    None if self.deploying else blocked.get(deployment.name),
                    deployment.max_queued_requests,
                    deployment.backpressure_config,
                    deployment.autoscaling_config is not None,
                    deployment.logging_config,
                )
                for spec in filter(None, (self.live, self.target))
                for deployment in spec.deployments
            },
            replicas=tuple(
                ReplicaRoute(
                    replica.replica_id,
                    replica.deployment.name,
                    replica.app.version,
                    replica.deployment.name == replica.app.ingress,
                    STATES[replica.state].audience,
                    replica.address,
                    replica.deployment.max_ongoing_requests,
                )
                for replica in self.replicas.values()
                if replica.address is not None
            ),
        )

    def _progress(self, deployment: DeploymentSpec) -> str:
        if trouble := self.troubles.get(deployment.name):
            return trouble.reason
        waiting = [each.state for each in self.current(deployment) if each.state in NOT_READY]
        doing = waiting[0].value if waiting else "waiting for room"
        return f"A replica of {deployment.name!r} is {doing}."
