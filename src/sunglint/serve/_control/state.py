"""What the reconciler knows: applications, their replicas, and a replica's legal moves.

Every deploy makes a new release of its application. A replica whose code is unchanged passes to
that release as it is. New replicas wait in STANDBY until the whole release is ready, and then take
over together. The old ones are RETIRED: they serve only their own release's callers, and each stops
once those have stopped. All of this is pickled, to outlive the controller's process.
"""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._ids import ReplicaRank
from sunglint.serve._routing.table import Address, Audience


class State(str, Enum):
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

NOT_READY = frozenset({State.PENDING, State.STARTING})
LEAVING = frozenset({State.RETIRED, State.STOPPING})


class Change(Enum):
    """What last moved a deployment's size."""

    DEPLOY = "deploy"
    UP = "up"
    DOWN = "down"


class Trouble(Struct):
    """Why a deployment is short of replicas."""

    reason: str
    retry_at: float = 0.0
    failed_starts: int = 0
    died: bool = False
    lost_starts: int = 0
    """How many times in a row replicas have died as they started. Those of one try count once."""
    blocked: bool = False
    """Starting a replica has been tried and has not worked, so requests should not wait."""


class Goal(Struct, eq=False):
    """One deployment of one release, and how many replicas it should have."""

    spec: DeploymentSpec
    size: int
    needed: int
    """How many a deploy waits for. The autoscaler may ask for more meanwhile."""
    change: Change = Change.DEPLOY
    reached: bool = False
    """It has had `size` replicas since the last change, so a lack of one is a fault."""
    ranked: bool = False
    """Its replicas' ranks have no gaps."""
    trouble: Trouble | None = None
    startup_s: tuple[float, ...] = ()
    woke_at: float | None = None
    """When a replica last became ready while requests had nowhere to go."""

    @property
    def required(self) -> int:
        """How many its release cannot take over without."""
        return min(self.size, self.needed)

    @property
    def floor(self) -> int:
        """The size that there must be room for."""
        autoscaling = self.spec.autoscaling_config
        return self.spec.num_replicas if autoscaling is None else autoscaling.min_replicas

    def troubled(self, reason: str) -> Trouble:
        self.trouble = self.trouble or Trouble(reason)
        self.trouble.reason = reason
        return self.trouble


class Release(Struct, eq=False):
    spec: AppSpec
    goals: dict[str, Goal]

    @property
    def code_version(self) -> str:
        return self.spec.code_version or self.spec.version


class Briefing(Struct, frozen=True):
    """What a replica is told when it starts, and again whenever any of it changes."""

    spec: DeploymentSpec
    rank: ReplicaRank
    world_size: int


class Replica(Struct, eq=False):
    replica_id: str
    release: Release
    goal: Goal
    created_at: float
    avoid: frozenset[str] = frozenset()
    """The nodes that were at `max_replicas_per_node` when it was asked for."""
    state: State = State.PENDING
    node_id: str | None = None
    address: Address | None = None
    rank: ReplicaRank | None = None
    told: Briefing | None = None
    updating: bool = False
    """It has yet to confirm `told`."""
    reconfiguring: bool = False
    """That update is to its `user_config`."""
    inherited: bool = False
    """An earlier release started it."""
    leave_by: float | None = None
    """Its node is draining. It serves until it has been replaced, or until this time."""

    @property
    def is_up_to_date(self) -> bool:
        return self.told is not None and self.told.spec is self.goal.spec and not self.updating


class App(Struct, eq=False):
    name: str
    asked: AppSpec
    """What the latest deploy asked for, whatever came of it."""
    asked_at: float
    target: Release | None = None
    live: Release | None = None
    """The last release that was wholly ready, which a failed deploy falls back to."""
    in_place: bool = False
    """There was no room for both releases, so new replicas serve as soon as they are ready."""
    failure: str | None = None
    deleted_at: float | None = None
    awaits: frozenset[str] = frozenset()
    """The applications that hold or reserve room that it needs, until their own change ends."""
    replicas: dict[str, Replica] = {}

    @property
    def deleting(self) -> bool:
        return self.deleted_at is not None

    @property
    def deploying(self) -> bool:
        return self.target is not None and self.target is not self.live

    @property
    def restoring(self) -> bool:
        """A deploy has failed, and a replica has yet to get its old `user_config` back."""
        return self.failure is not None and any(r.reconfiguring for r in self.replicas.values())

    def namesakes(self, goal: Goal) -> list[Replica]:
        """The deployment's replicas, of whichever release."""
        return [each for each in self.replicas.values() if each.goal.spec.name == goal.spec.name]

    def is_served(self, goal: Goal) -> bool:
        return any(replica.state is State.RUNNING for replica in self.namesakes(goal))

    def crews(self) -> dict[Goal, list[Replica]]:
        """The replicas that count towards each goal of the target, oldest first."""
        if self.target is None:
            return {}
        crews: dict[Goal, list[Replica]] = {goal: [] for goal in self.target.goals.values()}
        for replica in self.replicas.values():
            if replica.release is self.target and replica.state not in LEAVING:
                crews[replica.goal].append(replica)
        return crews


def count_ready(crew: list[Replica]) -> int:
    return sum([replica.state not in NOT_READY for replica in crew])
