"""Everything that the reconciler keeps, and the few moves by which it changes. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence, Set

from msgspec import Struct, structs

from sunglint.core.engine import NodeInfo
from sunglint.serve._control.capacity import Need, Room
from sunglint.serve._control.messages import Command, Record, Start, Stop
from sunglint.serve._control.state import STATES, App, Goal, Replica, State

_OUTCOMES_KEPT = 1000


class Fleet(Struct, eq=False):
    nodes: Sequence[NodeInfo]
    can_grow: bool = False
    apps: dict[str, App] = {}
    outcomes: dict[str, str | None] = {}
    """The versions of the latest deploys that have ended, each with its error."""
    serial: int = 0
    now: float = 0.0
    commands: list[Command] = []

    def replicas(self) -> Iterator[Replica]:
        return (replica for app in self.apps.values() for replica in app.replicas.values())

    def room(self, *, without: Set[Replica] = frozenset()) -> Room:
        room, replicas = Room(self.nodes), [r for r in self.replicas() if r not in without]
        places = Counter([(r.release, r.goal, r.node_id) for r in replicas])
        for (release, goal, node_id), count in places.items():
            if node_id is not None:
                room.hold(release.spec.name, goal.spec, node_id, count)
        for replica in replicas:
            name, spec = replica.release.spec.name, replica.goal.spec
            if replica.node_id is None and not room.take(name, spec):
                # It has been asked for, so it gets resources even if it has no right to them now.
                room.take(name, structs.replace(spec, max_replicas_per_node=None))
        return room

    def room_for(self, app: App, *, without: Set[Replica] = frozenset()) -> Room:
        """What `app` may take. The others keep the room that their live releases need."""
        room = self.room(without=without)
        room.reserve(
            Need(
                other.name,
                goal.spec,
                max(goal.required, min(goal.size, len(other.namesakes(goal)))),
            )
            for other in self.apps.values()
            if other is not app and other.live is not None and not other.deleting
            for goal in other.live.goals.values()
        )
        return room

    def end_deploy(self, version: str, error: str | None) -> None:
        self.outcomes[version] = error
        if len(self.outcomes) > _OUTCOMES_KEPT:
            del self.outcomes[next(iter(self.outcomes))]

    def abandon(self, app: App, reason: str) -> None:
        """End the deploy that is under way, if there is one, and fall back to the live release."""
        if app.target is not None and app.deploying:
            self.end_deploy(app.target.spec.version, reason)
            app.target, app.failure = app.live, reason

    def start(self, app: App, goal: Goal, avoid: frozenset[str]) -> None:
        assert app.target is not None
        self.serial += 1
        replica = Replica(f"{goal.spec.name}#{self.serial}", app.target, goal, self.now, avoid)
        app.replicas[replica.replica_id] = replica
        self.commands.append(Start(replica.replica_id, app.name, goal.spec, avoid))
        self._record(replica)

    def stop(self, replica: Replica, reason: str, *, unhealthy: bool = False) -> None:
        replica.goal.ranked = False
        self.commands.append(stop_command(replica))
        self.move(replica, State.STOPPING, message=reason, unhealthy=unhealthy)

    def move(self, replica: Replica, state: State, **why: object) -> None:
        assert state in STATES[replica.state].next, (replica.replica_id, replica.state, state)
        replica.state = state
        self._record(replica, **why)

    def _record(self, replica: Replica, **why: object) -> None:
        fields = {
            "deployment": replica.goal.spec.name,
            "replica": replica.replica_id,
            "version": replica.release.spec.version,
            "state": replica.state.name,
            "node_id": replica.node_id,
            **why,
        }
        self.commands.append(Record("serve.replica", replica.release.spec.name, fields))


def stop_command(replica: Replica) -> Stop:
    drain_s = replica.goal.spec.graceful_shutdown_timeout_s
    return Stop(replica.replica_id, drain_s, replica.address)
