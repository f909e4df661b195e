"""Decides which replicas start and stop. Pure: events and a clock value in, commands out.

New replicas start before old ones stop. Where both do not fit, old ones make room one at a time.
If a version fails before it is wholly ready, the last one that was becomes the target again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from sunglint.core.engine import NodeInfo
from sunglint.serve._control.capacity import Room, no_room, shortfall
from sunglint.serve._control.state import NOT_READY, STATES, App, Replica, State, Trouble
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.table import Address

PLACEMENT_PATIENCE_S = 10.0
"""How long a deploy waits for resources that tasks or other actors hold."""
_SHORTEST_LIFE_S = 0.25
"""Keeps a replica that dies on arrival from being replaced in a busy loop."""
_LONGEST_BACKOFF_S = 30.0


class Deploy(Struct):
    spec: AppSpec


class Delete(Struct):
    app: str


class NodesChanged(Struct):
    nodes: Sequence[NodeInfo]


class Woken(Struct):
    """The time of a `Wake` has come."""


class ReplicaEvent(Struct):
    replica_id: str


class Stalled(ReplicaEvent):
    """It has no node yet, because others hold what it needs."""

    reason: str


class Placed(ReplicaEvent):
    node_id: str


class Ready(ReplicaEvent):
    address: Address


class Failed(ReplicaEvent):
    """Its constructor or health check raised, or its process died."""

    reason: str


class Stopped(ReplicaEvent):
    pass


Event = Deploy | Delete | NodesChanged | Woken | ReplicaEvent


class Start(Struct):
    replica_id: str
    app: AppSpec
    deployment: DeploymentSpec


class Stop(Struct):
    replica_id: str
    drain_s: float | None
    """How long it may take to finish its requests. None if it never got far enough to have any."""


class Wake(Struct):
    at: float


class DeployEnded(Struct):
    version: str
    error: str | None = None


class DeleteEnded(Struct):
    app: str


class Record(Struct):
    kind: str
    app: str
    fields: dict[str, Any]


Command = Start | Stop | Wake | DeployEnded | DeleteEnded | Record


class Reconciler:
    def __init__(self, nodes: Sequence[NodeInfo], can_grow: bool = False) -> None:
        self.apps: dict[str, App] = {}
        self._nodes = nodes
        self._can_grow = can_grow
        self._serials = itertools.count(1)
        self._recorded: dict[str, str] = {}
        self._commands: list[Command] = []
        self._now = 0.0

    def handle(self, event: Event, now: float) -> list[Command]:
        self._now, self._commands = now, []
        match event:
            case Deploy(spec):
                self._deploy(spec)
            case Delete(name):
                self._delete(name)
            case NodesChanged(nodes):
                self._nodes = nodes
            case ReplicaEvent(replica_id):
                for app in self.apps.values():
                    if replica := app.replicas.get(replica_id):
                        self._on_replica(app, replica, event)
        for app in list(self.apps.values()):
            self._reconcile(app)
        return self._commands

    def _deploy(self, spec: AppSpec) -> None:
        if refusal := self._refusal(spec):
            self._commands.append(DeployEnded(spec.version, refusal))
            return
        app = self.apps.setdefault(spec.name, App(spec.name, spec, self._now))
        self._abandon(app, "A later serve.run() replaced it.")
        if app.deleting:
            self._commands.append(DeleteEnded(app.name))
        app.asked, app.asked_at, app.target = spec, self._now, spec
        app.failure, app.deleting, app.in_place = None, False, False
        app.troubles.clear()

    def _refusal(self, spec: AppSpec) -> str | None:
        others = [app for app in self.apps.values() if app.name != spec.name]
        for app in others:
            prefixes = {each.route_prefix for each in (app.live, app.target) if each is not None}
            if spec.route_prefix is not None and spec.route_prefix in prefixes:
                return (
                    f"Application {app.name!r} already has the route_prefix "
                    f"{spec.route_prefix!r}. Choose another, or None for no HTTP route."
                )
        if self._can_grow:
            return None
        return shortfall(spec, [app.target for app in others if app.target], self._nodes)

    def _delete(self, name: str) -> None:
        if app := self.apps.get(name):
            self._abandon(app, "It was deleted meanwhile.")
            app.target, app.live, app.deleting = None, None, True
        else:
            self._commands.append(DeleteEnded(name))

    def _abandon(self, app: App, reason: str) -> None:
        """End the deploy that is under way, if there is one, and fall back to the live version."""
        if app.target is not None and app.deploying:
            self._commands.append(DeployEnded(app.target.version, reason))
            app.target, app.failure = app.live, reason
            app.troubles.clear()

    def _on_replica(self, app: App, replica: Replica, event: ReplicaEvent) -> None:
        if isinstance(event, Stopped):
            self._move(replica, State.STOPPED)
            del app.replicas[replica.replica_id]
            return
        if replica.state is State.STOPPING:
            return
        match event:
            case Placed(_, node_id):
                replica.node_id = node_id
                self._move(replica, State.STARTING)
            case Ready(_, address):
                replica.address = address
                self._move(replica, State.STANDBY)
                if replica.app is app.target:
                    app.troubles.pop(replica.deployment.name, None)
            case Failed(_, reason):
                self._on_failure(app, replica, reason)
            case Stalled(_, reason) if not self._make_room(app, replica.deployment):
                if self._can_grow or self._now - replica.created_at < PLACEMENT_PATIENCE_S:
                    self._trouble(app, replica.deployment, reason)
                else:
                    self._cannot_start(app, replica.deployment, reason)

    def _on_failure(self, app: App, replica: Replica, reason: str) -> None:
        was_ready = replica.state not in NOT_READY
        what = "failed" if was_ready else "failed to start"
        reason = f"A replica of {replica.deployment.name!r} {what}: {reason}"
        self._stop(replica, reason)
        if replica.app is not app.target:
            return
        if app.deploying:
            self._abandon(app, reason)
            return
        trouble = self._trouble(app, replica.deployment, reason)
        if was_ready:
            trouble.retry_at = replica.created_at + _SHORTEST_LIFE_S
        else:
            backoff = _SHORTEST_LIFE_S * 2 ** min(trouble.failed_starts, 10)
            trouble.retry_at = self._now + min(backoff, _LONGEST_BACKOFF_S)
            trouble.failed_starts += 1
            trouble.blocked = True
        if trouble.retry_at > self._now:
            self._commands.append(Wake(trouble.retry_at))

    def _trouble(self, app: App, deployment: DeploymentSpec, reason: str) -> Trouble:
        trouble = app.troubles.setdefault(deployment.name, Trouble(reason))
        trouble.reason = reason
        return trouble

    def _cannot_start(self, app: App, deployment: DeploymentSpec, reason: str) -> None:
        if app.deploying:
            self._abandon(app, reason)
        else:
            self._trouble(app, deployment, reason).blocked = True

    def _reconcile(self, app: App) -> None:
        while True:
            target = app.target
            self._hand_over(app)
            self._stop_unneeded(app)
            self._start_missing(app)
            if app.target is target:
                break
        status, message = app.status()
        gone = app.deleting and not app.replicas
        shown = "DELETED" if gone else status.value
        if self._recorded.get(app.name) != (key := f"{shown} {app.asked.version}"):
            self._recorded[app.name] = key
            fields = {"status": shown, "version": app.asked.version, "message": message}
            self._commands.append(Record("serve.application", app.name, fields))
        if gone:
            del self.apps[app.name], self._recorded[app.name]
            self._commands.append(DeleteEnded(app.name))

    def _hand_over(self, app: App) -> None:
        target = app.target
        whole = target is None or not any(map(app.is_short_of, target.deployments))
        for replica in app.replicas.values():
            if replica.app is target:
                no_wait = whole or app.in_place or app.live is None or app.live is target
                if replica.state is State.STANDBY and no_wait:
                    self._move(replica, State.RUNNING)
            elif replica.state in NOT_READY:
                self._stop(replica, "Its version is no longer wanted.")
            elif replica.state is State.STANDBY or (replica.state is State.RUNNING and whole):
                self._move(replica, State.RETIRED)
        if whole and target is not None and app.deploying:
            app.live = target
            self._commands.append(DeployEnded(target.version))

    def _stop_unneeded(self, app: App) -> None:
        called = {
            (replica.app.version, name)
            for replica in app.replicas.values()
            for name in replica.deployment.calls
        }
        for replica in app.replicas.values():
            key = replica.app.version, replica.deployment.name
            if replica.state is State.RETIRED and key not in called:
                self._stop(replica, "Its version is no longer wanted.")

    def _start_missing(self, app: App) -> None:
        if (target := app.target) is None:
            return
        # In order, and no further than the first that must wait: a constructor may call the
        # deployments before its own.
        for deployment in target.deployments:
            missing = deployment.num_replicas - len(app.current(deployment))
            trouble = app.troubles.get(deployment.name)
            if not missing or (trouble is not None and trouble.retry_at > self._now):
                continue
            room = self._room()
            for _ in range(missing):
                if not room.take(deployment.placement) and not self._can_grow:
                    self._on_no_room(app, deployment, room)
                    return
                replica_id = f"{deployment.name}#{next(self._serials)}"
                replica = Replica(replica_id, target, deployment, self._now)
                app.replicas[replica_id] = replica
                self._commands.append(Start(replica_id, target, deployment))
                self._record(replica)

    def _on_no_room(self, app: App, deployment: DeploymentSpec, room: Room) -> None:
        starting = any(replica.state in NOT_READY for replica in app.replicas.values())
        if starting or self._make_room(app, deployment):
            return
        # Another application's old replicas are on their way out.
        if all(each.app is self.apps[each.app.name].target for each in self._replicas()):
            reason = no_room(deployment, self._nodes, room.left_for(deployment.placement))
            self._cannot_start(app, deployment, reason)

    def _make_room(self, app: App, deployment: DeploymentSpec) -> bool:
        """Stop an old replica, unless one is stopping already. Return whether room is coming."""
        needs = dict(deployment.placement.resources).keys()
        nodes = Room(self._nodes).matching(deployment.placement)
        rivals = [
            replica
            for replica in self._replicas()
            if needs & dict(replica.deployment.placement.resources).keys()
            and replica.node_id in (None, *nodes)
        ]
        if any(replica.state is State.STOPPING for replica in rivals):
            return True
        old = [each for each in rivals if each.app.name == app.name and each.app is not app.target]
        if not old:
            return False
        app.in_place = True
        self._hand_over(app)
        victim = min(
            old, key=lambda r: (r.state is State.RUNNING, r.deployment.name != deployment.name)
        )
        self._stop(victim, "The new version needs its resources.")
        return True

    def _room(self) -> Room:
        room = Room(self._nodes)
        for replica in sorted(self._replicas(), key=lambda each: each.node_id is None):
            room.take(replica.deployment.placement, replica.node_id)
        return room

    def _replicas(self) -> Iterator[Replica]:
        return (replica for app in self.apps.values() for replica in app.replicas.values())

    def _stop(self, replica: Replica, reason: str) -> None:
        drain_s = replica.deployment.graceful_shutdown_timeout_s
        self._commands.append(Stop(replica.replica_id, drain_s if replica.address else None))
        self._move(replica, State.STOPPING, reason)

    def _move(self, replica: Replica, state: State, reason: str | None = None) -> None:
        assert state in STATES[replica.state].next, (replica.replica_id, replica.state, state)
        replica.state = state
        self._record(replica, reason)

    def _record(self, replica: Replica, reason: str | None = None) -> None:
        fields = {
            "deployment": replica.deployment.name,
            "replica": replica.replica_id,
            "version": replica.app.version,
            "state": replica.state.name,
            "node_id": replica.node_id,
            "message": reason,
        }
        self._commands.append(Record("serve.replica", replica.app.name, fields))
