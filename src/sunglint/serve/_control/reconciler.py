"""Decides which replicas start, change and stop. Pure: events and a clock value in, commands out.

An event only notes what is wanted or what has happened. `rollout.py` then works out what follows,
once for a whole batch of events. If a release fails before it is wholly ready, the last one that
was becomes the target again.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from sunglint.core.engine import NodeInfo
from sunglint.serve._control import messages as m
from sunglint.serve._control import rollout, status
from sunglint.serve._control.capacity import Need, shortfall
from sunglint.serve._control.deletion import awaited_until
from sunglint.serve._control.fleet import Fleet, stop_command
from sunglint.serve._control.growth import on_stalled
from sunglint.serve._control.state import (
    LEAVING,
    NOT_READY,
    App,
    Change,
    Goal,
    Release,
    Replica,
    State,
    count_ready,
)
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec

_SHORTEST_LIFE_S = 0.25
"""Keeps a replica that dies on arrival from being replaced in a busy loop."""
_LONGEST_BACKOFF_S = 30.0
_LONGEST_BACKOFF_IN_A_DEPLOY_S = 2.0
_MOST_LOST_STARTS = 5
_STARTUPS_KEPT = 8


class Reconciler:
    def __init__(self, nodes: Sequence[NodeInfo], can_grow: bool = False) -> None:
        self._fleet = Fleet(nodes, can_grow)
        self.apps = self._fleet.apps
        self.outcomes = self._fleet.outcomes
        self._recorded: dict[str, dict[str | None, object]] = {}

    def handle(self, events: Iterable[m.Event], now: float) -> list[m.Command]:
        """With no events, this does what had to wait for `wake_at`."""
        fleet = self._fleet
        fleet.now = now
        for event in events:
            match event:
                case m.Deploy(specs, deleting):
                    self._deploy(specs, deleting)
                case m.Delete(name):
                    self._delete(name)
                case m.Scale(name, deployment, count):
                    self._scale(name, deployment, count)
                case m.NodesChanged(nodes):
                    fleet.nodes = nodes
                    self._note_drains(fleet.replicas())
                case m.ReplicaEvent(replica_id):
                    for app in self.apps.values():
                        if replica := app.replicas.get(replica_id):
                            self._on_replica(app, replica, event)
                            break
        # One application's step can end another's wait, and no event may follow to say so.
        before = None
        while before != (before := self._targets()):
            for app in self.apps.values():
                rollout.advance(fleet, app)
        for app in list(self.apps.values()):
            self._record(app)
        commands, fleet.commands = fleet.commands, []
        return commands

    def wake_at(self) -> float | None:
        """When to call `handle`, even if nothing has happened."""
        goals = [
            goal for app in self.apps.values() if app.target for goal in app.target.goals.values()
        ]
        times = [goal.trouble.retry_at for goal in goals if goal.trouble]
        times += [replica.leave_by for replica in self._fleet.replicas() if replica.leave_by]
        for app in self.apps.values():
            if app.deleting:
                times += [awaited_until(app, goal) for goal in app.crews()]
        return min((at for at in times if at > self._fleet.now), default=None)

    def outstanding(self) -> list[m.ReplicaCommand]:
        """The commands that are still in force, for a controller that has been restarted."""
        commands: list[m.ReplicaCommand] = []
        for replica in self._fleet.replicas():
            replica_id, app, told = replica.replica_id, replica.release.spec, replica.told
            if replica.state is State.STOPPING:
                commands.append(stop_command(replica))
            elif told is None:
                commands.append(m.Start(replica_id, app.name, replica.goal.spec, replica.avoid))
            elif replica.state is State.STARTING:
                commands.append(m.Build(replica_id, app, told))
            else:
                commands.append(m.Watch(replica_id, told.spec))
                if replica.updating:
                    commands.append(m.Update(replica_id, told))
        return commands

    def refusal(self, specs: Sequence[AppSpec], deleting: Sequence[str] = ()) -> str | None:
        """Why these cannot be deployed, even once the applications in `deleting` have gone."""
        going = {*deleting, *(spec.name for spec in specs)}
        others = [app for app in self.apps.values() if app.name not in going and not app.deleting]
        owners = {
            release.spec.route_prefix: app.name
            for app in others
            for release in (app.live, app.target)
            if release is not None
        }
        for spec in specs:
            owner = owners.setdefault(spec.route_prefix, spec.name)
            if spec.route_prefix is not None and owner != spec.name:
                return (
                    f"Application {owner!r} already has the route_prefix "
                    f"{spec.route_prefix!r}. Choose another, or None for no HTTP route."
                )
        if self._fleet.can_grow:
            return None
        wanted = [Need(app.name, d, d.num_replicas) for app in specs for d in app.deployments]
        held = [
            Need(app.name, goal.spec, max(goal.required, len(crew)))
            for app in others
            for goal, crew in app.crews().items()
        ]
        return shortfall(wanted, held, self._fleet.nodes)

    def _targets(self) -> list[tuple[Release | None, Release | None, list[int]]]:
        return [
            (
                app.target,
                app.live,
                [g.needed for g in app.target.goals.values()] if app.target else [],
            )
            for app in self.apps.values()
        ]

    def _deploy(self, specs: Sequence[AppSpec], deleting: Sequence[str]) -> None:
        known = {*self.outcomes, *(app.asked.version for app in self.apps.values())}
        if any(spec.version in known for spec in specs):
            return
        if refusal := self.refusal(specs, deleting):
            for spec in specs:
                self._fleet.end_deploy(spec.version, refusal)
            return
        for name in deleting:
            self._delete(name)
        for spec in specs:
            app = self.apps.setdefault(spec.name, App(spec.name, spec, self._fleet.now))
            self._fleet.abandon(app, "A later deploy replaced it.")
            if app.deleting:
                app.live = None
            goals = {each.name: _goal(app, spec, each) for each in spec.deployments}
            app.asked, app.asked_at, app.target = spec, self._fleet.now, Release(spec, goals)
            app.failure, app.deleted_at, app.in_place = None, None, False

    def _delete(self, name: str) -> None:
        if (app := self.apps.get(name)) and not app.deleting:
            self._fleet.abandon(app, "It was deleted meanwhile.")
            app.deleted_at = self._fleet.now

    def _scale(self, name: str, deployment: str, count: int) -> None:
        app = self.apps.get(name)
        goal = app.target.goals.get(deployment) if app and app.target else None
        if goal is not None and count != goal.size:
            goal.change = Change.UP if count > goal.size else Change.DOWN
            goal.size, goal.reached = count, False

    def _note_drains(self, replicas: Iterable[Replica]) -> None:
        now, nodes = self._fleet.now, self._fleet.nodes
        deadlines: dict[str | None, float | None] = {n.node_id: n.drain_deadline for n in nodes}
        for replica in replicas:
            if (
                replica.leave_by is None
                and (deadline := deadlines.get(replica.node_id)) is not None
            ):
                # A short notice is shared between waiting for a replacement and finishing requests.
                finishing_s = replica.goal.spec.graceful_shutdown_timeout_s
                replica.leave_by = max(deadline - finishing_s, (now + deadline) / 2)

    def _on_replica(self, app: App, replica: Replica, event: m.ReplicaEvent) -> None:
        fleet, goal = self._fleet, replica.goal
        if isinstance(event, m.Stopped):
            fleet.move(replica, State.STOPPED)
            del app.replicas[replica.replica_id]
            return
        if replica.state is State.STOPPING:
            return
        match event:
            case m.Placed(_, node_id):
                replica.node_id = node_id
                fleet.move(replica, State.STARTING)
                self._note_drains([replica])
            case m.Ready(_, address):
                replica.address, goal.trouble = address, None
                goal.startup_s = (*goal.startup_s, fleet.now - replica.created_at)[-_STARTUPS_KEPT:]
                if not app.deploying and not app.is_served(goal):
                    goal.woke_at = fleet.now
                fleet.move(replica, State.STANDBY)
                fleet.commands.append(m.Watch(replica.replica_id, goal.spec))
            case m.Updated(_, error):
                self._on_updated(app, replica, error)
            case m.Failed(_, reason, died):
                self._on_failure(app, replica, reason, died)
            case m.Stalled() if replica.state is State.PENDING:
                on_stalled(fleet, app, replica, event)

    def _on_updated(self, app: App, replica: Replica, error: str | None) -> None:
        assert replica.told is not None
        reconfigured = replica.reconfiguring
        replica.updating = replica.reconfiguring = False
        if error is None:
            self._fleet.commands.append(m.Watch(replica.replica_id, replica.told.spec))
        elif replica.release is app.target and replica.is_up_to_date:
            if app.deploying and reconfigured:
                name = replica.goal.spec.name
                self._fleet.abandon(app, f"A replica of {name!r} refused its user_config: {error}")
            else:
                self._on_failure(app, replica, error)

    def _on_failure(self, app: App, replica: Replica, reason: str, died: bool = False) -> None:
        fleet, goal = self._fleet, replica.goal
        was_ready = replica.state not in NOT_READY
        what = "failed" if was_ready else "failed to start"
        reason = f"A replica of {goal.spec.name!r} {what}: {reason}"
        fleet.stop(replica, reason, unhealthy=was_ready)
        if replica.release is not app.target:
            return
        trouble = goal.troubled(reason)
        if was_ready and (replica.inherited or not app.deploying):
            trouble.retry_at, trouble.died = replica.created_at + _SHORTEST_LIFE_S, True
            return
        if died and not app.deploying:
            # A kill or a lost node says nothing of the next replica, so requests go on waiting.
            if replica.created_at >= trouble.retry_at:
                backoff = _SHORTEST_LIFE_S * 2 ** min(trouble.lost_starts, 10)
                trouble.retry_at = fleet.now + min(backoff, _LONGEST_BACKOFF_S)
                trouble.lost_starts += 1
            trouble.died = True
            trouble.blocked |= trouble.lost_starts >= _MOST_LOST_STARTS
            return
        longest = _LONGEST_BACKOFF_IN_A_DEPLOY_S if app.deploying else _LONGEST_BACKOFF_S
        backoff = _SHORTEST_LIFE_S * 2 ** min(trouble.failed_starts, 10)
        trouble.retry_at, trouble.blocked = fleet.now + min(backoff, longest), True
        trouble.failed_starts += 1
        if trouble.failed_starts >= (goal.spec.max_constructor_retry_count or 1):
            fleet.abandon(app, reason)

    def _record(self, app: App) -> None:
        """Put into the history each status and size that has changed, and forget what has gone."""
        recorded, version = self._recorded.setdefault(app.name, {}), app.asked.version

        def note(kind: str, name: str | None, message: str, **fields: object) -> None:
            if recorded.get(name) != (fields := fields | {"version": version}):
                recorded[name] = fields
                self._fleet.commands.append(m.Record(kind, app.name, fields | {"message": message}))

        verdicts, kind = status.verdicts(app), "serve.deployment"
        for goal, (shown, _, message) in verdicts.items():
            name = goal.spec.name
            note(kind, name, message, deployment=name, status=shown.value, target=goal.size)
        for gone in recorded.keys() - {None, *(goal.spec.name for goal in verdicts)}:
            note(kind, gone, "", deployment=gone, status="DELETED", target=0)
            del recorded[gone]
        if app.deleting and app.target is None and not app.replicas:
            note("serve.application", None, "", status="DELETED")
            del self.apps[app.name], self._recorded[app.name]
        else:
            overall, message = status.of_application(app, verdicts)
            note("serve.application", None, message, status=overall.value)


def _goal(app: App, asked: AppSpec, spec: DeploymentSpec) -> Goal:
    """A deployment that scales keeps its size through a deploy, as far as its new bounds allow."""
    before = app.live.goals.get(spec.name) if app.live else None
    if before is None:
        return Goal(spec, spec.num_replicas, spec.num_replicas)
    size = needed = spec.num_replicas
    if (bounds := spec.autoscaling_config) is not None:
        ready = count_ready([each for each in app.namesakes(before) if each.state not in LEAVING])
        least = max(bounds.min_replicas, min(before.size, 1))
        size = max(min(before.size, bounds.max_replicas), bounds.min_replicas)
        needed = min(max(ready, least), size)
    elif asked.external_scaler_enabled and before.spec.num_replicas == spec.num_replicas:
        size = needed = before.size
    return Goal(spec, size, needed, startup_s=before.startup_s)
