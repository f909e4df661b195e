"""What follows when a worker, a job or a detached actor ends, or a task is cancelled."""

from __future__ import annotations

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import (
    actors,
    dispatch,
    groups,
    journal,
    objects,
    signals,
    tasks,
    workers,
)
from sunglint.engines.embedded.scheduler.model import DEAD, Actor, Client, Job, Task, Worker
from sunglint.engines.embedded.scheduler.state import State

_NEVER_RETRIED = ("TaskPlacementGroupRemoved",)


def on_exited(state: State, client: Client, event: signals.Exited) -> None:
    worker = client.worker
    assert worker is not None
    workers.remove(state, worker, event.how)
    why = worker.ending
    if why is None:
        kind = "OutOfMemoryError" if event.out_of_memory else "WorkerCrashedError"
        pid = f" (pid {worker.pid})" if worker.pid else ""
        why = wire.Failure(kind, f"its worker{pid} {event.how}")

    # A worker that never got going costs an attempt, or a broken one would be tried for ever.
    if worker.actor is None:
        spared = len(worker.tasks) if worker.ending else len(worker.tasks) - 1
        dispatch.take_back(state, worker, event.unstarted if worker.started else spared)
    if worker.started:
        journal.note_running(state, worker)
    if worker.actor is None:
        for task in reversed(list(worker.tasks.values())):
            _lose_attempt(state, task, why)
        worker.tasks.clear()
    elif worker.actor.state != DEAD:
        actors.on_worker_lost(state, worker.actor, why.text, why.preempted)

    _drop(state, client)
    if worker.ending is not workers.RETIRED:
        _end_dependants(state, worker)


def _lose_attempt(state: State, task: Task, why: wire.Failure) -> None:
    if task.cancelled is not None:
        tasks.fail(state, task, task.cancelled)
        return
    attempts = task.attempt + 1
    text = f"The task {task.name} was lost on attempt {attempts}: {why.text}."
    task.free_attempts += why.preempted
    if why.kind not in _NEVER_RETRIED and (why.preempted or tasks.may_retry(task)):
        tasks.next_attempt(state, task, wire.Failure(why.kind, text), state.wall)
        tasks.enqueue(state, task, first=True)
        if attempts & (attempts - 1) == 0:  # Ever more rarely: retries may have no limit.
            state.warn(task.definition.job, f"{text} It will be tried again.")
        return
    limit = task.definition.message.spec.max_retries
    text = (
        f"The task {task.name} failed after {attempts} attempt{'s' if attempts > 1 else ''} "
        f"(max_retries={limit}): {why.text}."
    )
    tasks.fail(state, task, wire.Failure(why.kind, text, subject=task.id))


def _end_dependants(state: State, worker: Worker) -> None:
    """A worker takes with it the actors that it created, and the tasks that only it awaited."""
    client = worker.client
    for actor in list(client.actors.values()):
        if actor.state != DEAD:
            cause = f"the process that created it ({worker.last_name}) has ended"
            actors.bury(state, actor, actors.died(actor, cause))
    if client.open_tasks:
        why = wire.Failure("OwnerDiedError", f"Its caller, {worker.last_name}, has ended.")
        for task in [t for t in state.tasks.values() if t.caller is client and t.actor is None]:
            count = abs(task.definition.message.spec.num_returns)
            if not any(task.id + offset in state.entries for offset in range(count)):
                tasks.cancel(state, task, why, force=True)


def on_left(state: State, client: Client, event: signals.Left) -> None:
    del state.clients[client.id]
    if job := client.job:
        job.ended = True
        journal.job(state, job, event.error)
        end_scope(state, job, "its job has ended" if event.error is None else "its job has failed")
        for worker in state.workers.values():
            if worker.launch.job_id == job.id and worker.actor is None and not worker.tasks:
                workers.kill(state, worker, workers.RETIRED)
    _drop(state, client)


def on_await_own_end(state: State, client: Client, message: wire.AwaitOwnEnd) -> None:
    objects.create(state, client, message.id)
    client.lifelines = [each for each in client.lifelines if each in state.entries] + [message.id]


def _drop(state: State, client: Client) -> None:
    objects.drop_client(state, client)
    while client.lifelines:
        objects.resolve(state, client.lifelines.pop(), tasks.NONE, None)


def end_scope(state: State, scope: Job | Actor | None, cause: str) -> None:
    """End all that belongs to a job or a detached actor; with None, everything."""
    why = wire.Failure(
        "SessionEnded" if scope is None else "JobEnded", f"The task did not finish: {cause}."
    )
    doomed = {
        actor: None
        for actor in state.actors.values()
        if scope is None or (actor.constructor.scope is scope and not actor.spec.detached)
    }
    for task in list(state.tasks.values()):
        if task.actor is None and scope in (None, task.scope):
            tasks.cancel(state, task, why, force=True)
        elif task.actor in doomed:
            task.cancelled = why  # So that the history tells this from an actor's own death.
    for actor in doomed:
        actors.bury(state, actor, actors.died(actor, cause))
    for group in list(state.groups.values()):
        if scope in (None, group.scope):
            groups.remove(state, group)


def on_force_cancel(state: State, client: Client, request: wire.ForceCancel) -> None:
    task = state.tasks.get(request.task)
    if task is not None and task.actor is not None:
        text = "force=True cannot cancel an actor's call. To end the actor, use kill()."
        state.refuse(client, request, "ValueError", text)
    else:
        on_cancel(state, client, request)
        state.reply(client, request)


def on_cancel(state: State, client: Client, message: wire.Cancel | wire.ForceCancel) -> None:
    root = state.tasks.get(message.task)
    family = [root] if root else []
    for task in family:
        if message.recursive and task.children:
            family += task.children.values()
    for task in family:
        if not task.is_constructor:
            text = f"The task {task.name} was cancelled."
            why = wire.Failure("TaskCancelledError", text, subject=task.id)
            tasks.cancel(state, task, why, force=isinstance(message, wire.ForceCancel))
            if task.actor is not None:
                actors.advance(state, task.actor, task)
