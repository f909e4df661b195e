"""How applications and deployments stand, in Ray's terms. Pure."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from sunglint.serve._control.state import (
    LEAVING,
    NOT_READY,
    STATES,
    App,
    Change,
    Goal,
    Replica,
    count_ready,
)
from sunglint.serve.schema import (
    ApplicationStatus,
    ApplicationStatusOverview,
    DeploymentStatus,
    DeploymentStatusOverview,
    ReplicaState,
)
from sunglint.serve.schema import DeploymentStatusTrigger as Trigger

_COMPLETED = {
    Change.DEPLOY: Trigger.CONFIG_UPDATE_COMPLETED,
    Change.UP: Trigger.UPSCALE_COMPLETED,
    Change.DOWN: Trigger.DOWNSCALE_COMPLETED,
}
_SCALING = {Change.UP: DeploymentStatus.UPSCALING, Change.DOWN: DeploymentStatus.DOWNSCALING}


class Verdict(NamedTuple):
    status: DeploymentStatus
    trigger: Trigger
    message: str = ""


def verdicts(app: App) -> dict[Goal, Verdict]:
    """One for each deployment of the target."""
    return {goal: _verdict(app, goal, crew) for goal, crew in app.crews().items()}


def of_application(app: App, verdicts: dict[Goal, Verdict]) -> tuple[ApplicationStatus, str]:
    if app.deleting:
        return ApplicationStatus.DELETING, ""
    if app.failure is not None:
        return ApplicationStatus.DEPLOY_FAILED, app.failure
    if app.deploying:
        messages = [each.message for each in verdicts.values() if each.message]
        return ApplicationStatus.DEPLOYING, " ".join(messages)
    faults = [
        each.message for each in verdicts.values() if each.status is DeploymentStatus.UNHEALTHY
    ]
    return ApplicationStatus.UNHEALTHY if faults else ApplicationStatus.RUNNING, " ".join(faults)


def overview(app: App) -> ApplicationStatusOverview:
    of_goals = verdicts(app)
    shown = {goal.spec.name: verdict for goal, verdict in of_goals.items()}
    if app.target is None or app.deleting:
        verdict = Verdict(DeploymentStatus.UPDATING, Trigger.DELETING)
        if not app.deleting:
            failed = DeploymentStatus.DEPLOY_FAILED, Trigger.REPLICA_STARTUP_FAILED
            verdict = Verdict(*failed, app.failure or "")
        shown = {spec.name: verdict for spec in app.asked.deployments}
    states: dict[str, Counter[str]] = {name: Counter() for name in shown}
    for replica in app.replicas.values():
        if (counts := states.get(replica.goal.spec.name)) is not None:
            counts[_shown_as(replica)] += 1
    deployments = {
        name: DeploymentStatusOverview(status, trigger, dict(states[name]), message)
        for name, (status, trigger, message) in shown.items()
    }
    return ApplicationStatusOverview(*of_application(app, of_goals), app.asked_at, deployments)


def _shown_as(replica: Replica) -> str:
    if replica.state not in LEAVING:
        if replica.leave_by is not None:
            return ReplicaState.PENDING_MIGRATION.value
        if replica.reconfiguring:
            return ReplicaState.UPDATING.value
    return STATES[replica.state].shown_as


def _verdict(app: App, goal: Goal, crew: list[Replica]) -> Verdict:
    short, trouble = count_ready(crew) < goal.size, goal.trouble
    message = _progress(goal, crew, short)
    if app.deploying:
        return Verdict(DeploymentStatus.UPDATING, Trigger.CONFIG_UPDATE_STARTED, message)
    if short and trouble is not None and trouble.failed_starts:
        return Verdict(DeploymentStatus.UNHEALTHY, Trigger.REPLICA_STARTUP_FAILED, message)
    if short and (goal.reached or (trouble is not None and trouble.died)):
        return Verdict(DeploymentStatus.UNHEALTHY, Trigger.HEALTH_CHECK_FAILED, message)
    if not goal.reached:
        status = _SCALING.get(goal.change, DeploymentStatus.UPSCALING)
        return Verdict(status, Trigger.AUTOSCALING, message)
    return Verdict(DeploymentStatus.HEALTHY, _COMPLETED[goal.change], message)


def _progress(goal: Goal, crew: list[Replica], short: bool) -> str:
    if goal.trouble is not None:
        return goal.trouble.reason
    if short:
        doing = next((each.state.value for each in crew if each.state in NOT_READY), None)
        return f"A replica of {goal.spec.name!r} is {doing or 'waiting for room'}."
    if any(replica.reconfiguring for replica in crew):
        return f"A replica of {goal.spec.name!r} is running reconfigure()."
    return ""
