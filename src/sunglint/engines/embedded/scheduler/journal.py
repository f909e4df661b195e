"""Turns the scheduler's records into history events.

An open attempt is written only after it has been open for a while, so a short task costs one
event.
"""

from __future__ import annotations

from collections import Counter
from itertools import islice
from typing import Literal

from sunglint.core.environment import as_dict
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler.capacity import to_amounts
from sunglint.engines.embedded.scheduler.model import (
    CREATING,
    FINISHED,
    SENT,
    WAITING,
    Actor,
    Definition,
    Group,
    Job,
    Node,
    Task,
    Worker,
)
from sunglint.engines.embedded.scheduler.state import State
from sunglint.history import events

INTERVAL_S = 0.25

_ERROR_TYPES = {
    "RayTaskError": "TASK_EXECUTION_EXCEPTION",
    "TaskCancelledError": "TASK_CANCELLED",
    "WorkerCrashedError": "WORKER_DIED",
    "OutOfMemoryError": "OUT_OF_MEMORY",
    "NodeDiedError": "NODE_DIED",
    "OwnerDiedError": "OWNER_DIED",
    "ActorDiedError": "ACTOR_DIED",
    "ActorUnavailableError": "ACTOR_UNAVAILABLE",
    "TaskUnschedulableError": "TASK_UNSCHEDULABLE_ERROR",
    "ActorUnschedulableError": "ACTOR_UNSCHEDULABLE_ERROR",
    "TaskPlacementGroupRemoved": "TASK_PLACEMENT_GROUP_REMOVED",
    "ActorPlacementGroupRemoved": "ACTOR_PLACEMENT_GROUP_REMOVED",
    "RuntimeEnvSetupError": "RUNTIME_ENV_SETUP_FAILED",
    "JobEnded": "JOB_ENDED",
    "SessionEnded": "JOB_ENDED",
}


def error_text(error: wire.Error) -> str:
    if isinstance(error, wire.Failure) and error.cause is not None:
        return f"{error.text}\n{error_text(error.cause)}"
    return error.text


def attempt(
    state: State, task: Task, shown: str, ended_at: float | None, error: wire.Error | None = None
) -> None:
    definition = task.definition
    if not definition.message.spec.record:
        return
    if not definition.recorded:
        _definition(state, definition, task)
    event = events.TaskAttempt(
        task.id,
        task.attempt,
        definition.id,
        shown,
        task.parent_id or None,
        task.actor.id if task.actor else None,
        task.worker.id if task.worker else None,
        task.submitted_at,
        task.ready_at,
        task.sent_at,
        task.started_at,
        ended_at,
    )
    if error is not None:
        kind = error.kind if isinstance(error, wire.Failure) else "RayTaskError"
        event.error_type = _ERROR_TYPES.get(kind, "TASK_EXECUTION_EXCEPTION")
        event.error_message = error_text(error)
    state.history.append(event)


def successes(state: State) -> None:
    for task in state.succeeded:
        attempt(state, task, FINISHED, task.ended_at)
    state.succeeded.clear()


def open_attempts(state: State, *, everything: bool) -> None:
    """Write the open attempts that have changed. Unless `everything`, the young ones wait."""
    successes(state)
    for worker in state.workers.values():
        if worker.tasks and worker.started:
            note_running(state, worker)
    young = {}
    newest = state.wall if everything else state.wall - INTERVAL_S
    for task in state.unrecorded.values():
        if newest < task.submitted_at <= state.wall:
            young[task.id] = task
        else:
            running = task.state == SENT and task.started_at is not None
            attempt(state, task, "RUNNING" if running else task.state, None)
    state.unrecorded = young


def note_running(state: State, worker: Worker) -> None:
    """Workers do not report a start. They take tasks in order, so it can be inferred."""
    limits: dict[str | None, int] = {None: 1}
    if worker.actor is not None:
        limits = {None: worker.actor.spec.max_concurrency}
        limits.update(worker.actor.spec.concurrency_groups)
    running: Counter[str | None] = Counter()
    for task in islice(worker.tasks.values(), sum(limits.values()) + 1000 * (len(limits) - 1)):
        lane = task.definition.message.spec.concurrency_group
        running[lane] += 1
        if task.started_at is None and running[lane] <= limits.get(lane, 1):
            previous_ended = state.wall - (state.now - worker.progress_at)
            task.started_at = max(task.sent_at or 0.0, previous_ended)
            state.unrecorded[task.id] = task


def _definition(state: State, definition: Definition, task: Task) -> None:
    definition.recorded = True
    spec = definition.message.spec
    kind: events.TaskType = "NORMAL_TASK"
    if task.actor is not None or spec.method is not None:
        kind = "ACTOR_CREATION_TASK" if task.is_constructor else "ACTOR_TASK"
    placement = task.shape.placement
    environment = as_dict(task.shape.environment)
    if "env_vars" in environment:
        environment["env_vars"] = sorted(environment["env_vars"])
    state.history.append(
        events.TaskDefinition(
            definition.id,
            kind,
            spec.name,
            spec.function_name if kind != "NORMAL_TASK" else spec.function_name.rpartition(".")[2],
            definition.job.id,
            dict(placement.resources),
            placement.selectors[0].to_dict(),
            [selector.to_dict() for selector in placement.selectors[1:]],
            None if placement.group_id is None else int(placement.group_id, 16),
            environment,
        )
    )


def actor(state: State, record: Actor) -> None:
    constructor = record.constructor
    if not constructor.definition.recorded:
        _definition(state, constructor.definition, constructor)
    unready = record.state == CREATING and constructor.state == WAITING
    state.history.append(
        events.ActorState(
            record.id,
            state.wall,
            "DEPENDENCIES_UNREADY" if unready else record.state,
            record.spec.class_name,
            constructor.definition.job.id,
            constructor.definition.id,
            record.spec.name,
            record.namespace,
            record.spec.detached,
            record.restarts,
            record.worker.id if record.worker else None,
            error_text(record.death) if record.death else None,
        )
    )


def job(state: State, record: Job, error: str | None = None) -> None:
    status: Literal["RUNNING", "SUCCEEDED", "FAILED"] = "RUNNING"
    if record.ended:
        status = "SUCCEEDED" if error is None else "FAILED"
    context = record.context
    state.history.append(
        events.JobState(
            record.id,
            state.wall,
            status,
            record.started_at,
            context.entrypoint,
            record.pid,
            context.namespace,
            error,
        )
    )


def node(state: State, record: Node, message: str | None = None) -> None:
    state.history.append(
        events.NodeState(
            record.id,
            state.wall,
            "ALIVE" if record.accepts_work else "DRAINING" if record.alive else "DEAD",
            record.started_at,
            "127.0.0.1",
            record.id == next(iter(state.nodes)),
            to_amounts(record.pool.total),
            record.labels,
            message,
        )
    )


def worker(state: State, record: Worker, exit_detail: str | None = None) -> None:
    state.history.append(
        events.WorkerState(
            record.id,
            state.wall,
            exit_detail is None,
            record.started_at,
            record.launch.node_id,
            record.launch.job_id,
            record.pid,
            exit_detail,
        )
    )


def group(state: State, record: Group, reason: str | None = None) -> None:
    record.recorded_reason = reason
    spec = record.spec
    state.history.append(
        events.GroupState(
            record.id,
            state.wall,
            record.state,
            spec.name,
            record.job.id,
            spec.strategy,
            spec.detached,
            [dict(bundle) for bundle in spec.bundles],
            [selector.to_dict() for selector in spec.selectors],
            [pool.node_id if pool else None for pool in record.pools],
            reason,
        )
    )
