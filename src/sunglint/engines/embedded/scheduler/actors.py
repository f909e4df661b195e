"""An actor's life: creation, the order of its calls, restarts and death."""

from __future__ import annotations

from collections import deque

from msgspec.structs import replace

from sunglint.core.specs import UNLIMITED
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import journal, objects, tasks, workers
from sunglint.engines.embedded.scheduler.model import (
    ACTOR_MOVES,
    ALIVE,
    DEAD,
    QUEUED,
    RESTARTING,
    SENT,
    WAITING,
    Actor,
    Client,
    Task,
    Worker,
    move,
)
from sunglint.engines.embedded.scheduler.state import State

_OBITUARIES_KEPT = 10_000
_KEEP_OWN_CLASS = ("ActorUnschedulableError", "ActorPlacementGroupRemoved", "RuntimeEnvSetupError")


def on_create(state: State, client: Client, request: wire.CreateActor) -> None:
    assert client.job is not None
    spec = request.spec
    namespace = spec.namespace or client.job.context.namespace
    if spec.name is not None and (existing := state.actor_names.get((namespace, spec.name))):
        if spec.get_if_exists:
            state.reply(client, request, existing.id)
        else:
            text = (
                f"An actor named {spec.name!r} already exists in the namespace {namespace!r}. "
                "Use get_actor(), get_if_exists=True or another name."
            )
            state.refuse(client, request, "ActorAlreadyExistsError", text)
        return
    task = tasks.register(state, client, request.constructor)
    task.shape = replace(task.shape, for_actor=True)
    actor = task.actor = state.actors[task.id] = Actor(task.id, spec, namespace, client, task)
    objects.create(state, client, actor.id, guards=actor)
    if not spec.detached:
        client.actors[actor.id] = actor
    if spec.name is not None:
        state.actor_names[namespace, spec.name] = actor
        state.reply(client, request, actor.id)
    if task.dependencies:
        tasks.await_dependencies(state, task)
    else:
        tasks.enqueue(state, task)
    journal.actor(state, actor)


def on_find(state: State, client: Client, request: wire.FindActor) -> None:
    assert client.job is not None
    actor = state.actor_names.get((request.namespace or client.job.context.namespace, request.name))
    state.reply(client, request, [(actor.id, actor.spec)] if actor else [])


def assign(state: State, constructor: Task, worker: Worker) -> None:
    actor = constructor.actor
    assert actor is not None
    actor.worker, worker.actor = worker, actor
    state.outbox[worker.id].append(wire.Become(actor.id, actor.spec, actor.restarts))


def on_call(state: State, client: Client, message: wire.Submit) -> None:
    task = tasks.register(state, client, message)
    tasks.expect_results(state, task)
    actor = task.actor = state.actors.get(message.actor)
    if actor is None:
        unknown = wire.Failure("ActorDiedError", "The actor is dead.", subject=message.actor)
        tasks.fail(state, task, state.obituaries.get(message.actor, unknown))
        return
    if handle := state.entries.get(actor.id):
        handle.pins += 1
    if task.dependencies or (actor.spec.ordered and client.id in actor.held_back):
        actor.held_back.setdefault(_line(actor, task), deque()).append(task)
        if task.dependencies:
            tasks.await_dependencies(state, task)
    else:
        _deliver(state, actor, task)


def _line(actor: Actor, task: Task) -> int:
    """Calls in one line keep their order. Where order does not matter, each has its own."""
    return task.caller.id if actor.spec.ordered else task.id


def advance(state: State, actor: Actor, task: Task) -> None:
    """Deliver what `task`, which has got its arguments or has ended, was holding back."""
    key = _line(actor, task)
    line = actor.held_back.get(key)
    while line and (line[0].state != WAITING or not line[0].missing):
        if line[0].state == WAITING:
            if error := tasks.dependency_error(state, line[0]):
                tasks.fail(state, line[0], error)
            else:
                _deliver(state, actor, line[0])
        line.popleft()
    if line is not None and not line:
        del actor.held_back[key]


def _deliver(state: State, actor: Actor, task: Task) -> None:
    tasks.mark_queued(state, task)
    worker = actor.worker
    if actor.state == ALIVE and worker is not None and worker.ending is None:
        tasks.send(state, task, worker)
    else:
        actor.ready.append(task)


def on_finished(state: State, worker: Worker, task: Task, report: wire.Finished) -> None:
    actor = task.actor
    assert actor is not None
    if tasks.conclude(state, task, worker, report):
        _deliver(state, actor, task)
    elif task.id == actor.id and report.error is None:
        move(actor, ACTOR_MOVES, ALIVE)
        journal.actor(state, actor)
        if not actor.spec.max_restarts:
            _release_constructor(state, actor)
        while actor.ready and worker.ending is None:
            call = actor.ready.popleft()
            if call.state == QUEUED:
                tasks.send(state, call, worker)
        if actor.id not in state.entries:
            on_unreferenced(state, actor)


def _release_constructor(state: State, actor: Actor) -> None:
    constructor = actor.constructor
    objects.unpin(state, tasks.inputs(constructor))
    constructor.args, constructor.dependencies = b"", ()


def on_constructor_failed(state: State, actor: Actor, error: wire.Error) -> None:
    if actor.state != DEAD:
        if isinstance(error, wire.Failure) and error.kind in _KEEP_OWN_CLASS:
            death = error
        else:
            death = replace(died(actor, "its constructor failed"), cause=error)
        bury(state, actor, death, gently=True)
        if not isinstance(error, wire.Raised) or actor.id not in state.entries:
            state.warn(actor.constructor.definition.job, journal.error_text(death))
    # An obituary outlasts any count, so refs inside the error are not kept for it.
    objects.unpin(state, objects.contents(error))


def on_unreferenced(state: State, actor: Actor) -> None:
    # A constructor that has begun may finish: `on_finished` comes back here.
    if actor.state != DEAD and not actor.spec.detached and actor.constructor.state != SENT:
        bury(state, actor, died(actor, "its last handle went out of scope"), gently=True)


def on_exiting(state: State, client: Client, message: wire.Exiting) -> None:
    actor = client.worker.actor if client.worker else None
    if actor is not None and actor.state != DEAD:
        bury(state, actor, died(actor, "it called exit_actor()"), gently=True)


def on_kill(state: State, client: Client, message: wire.Kill) -> None:
    actor = state.actors.get(message.actor)
    if actor is None:
        return
    cause = "it was ended by kill()"
    if message.no_restart or not _may_restart(actor):
        bury(state, actor, died(actor, cause))
    elif actor.worker is not None:
        workers.kill(state, actor.worker, wire.Failure("ActorDiedError", cause))


def died(actor: Actor, cause: str, preempted: bool = False) -> wire.Failure:
    text = f"{_title(actor)} is dead: {cause}."
    return wire.Failure("ActorDiedError", text, subject=actor.id, preempted=preempted)


def _title(actor: Actor) -> str:
    name = f" named {actor.spec.name!r}" if actor.spec.name else ""
    return f"The actor {actor.spec.class_name}{name} ({wire.hex_id(actor.id)})"


def _may_restart(actor: Actor) -> bool:
    limit = actor.spec.max_restarts
    return limit == UNLIMITED or actor.restarts - actor.free_restarts < limit


def on_worker_lost(state: State, actor: Actor, cause: str, preempted: bool) -> None:
    worker = actor.worker
    assert worker is not None
    # Ray does not count a preemption against an actor that may restart at all.
    if not (_may_restart(actor) or (preempted and actor.spec.max_restarts)):
        restarts = f", after {actor.restarts} restarts" if actor.restarts else ""
        bury(state, actor, died(actor, cause + restarts, preempted))
        return
    error = wire.Failure(
        "ActorUnavailableError",
        f"{_title(actor)} was lost during this call, and is restarting: {cause}.",
        subject=actor.id,
        preempted=preempted,
    )
    move(actor, ACTOR_MOVES, RESTARTING)
    actor.worker = None
    actor.restarts += 1
    actor.free_restarts += preempted
    for task in reversed(list(worker.tasks.values())):
        if task.is_constructor:
            tasks.next_attempt(state, task, error, state.wall)
        elif tasks.may_retry(task):
            task.free_attempts += preempted
            tasks.next_attempt(state, task, error, state.wall)
            tasks.mark_queued(state, task)
            actor.ready.appendleft(task)
        else:
            tasks.fail(state, task, task.cancelled or error)
    worker.tasks.clear()
    constructor = actor.constructor
    if constructor.state != SENT:
        constructor = actor.constructor = state.tasks[actor.id] = replace(
            constructor,
            state=WAITING,
            attempt=constructor.attempt + 1,
            submitted_at=state.wall,
            ready_at=None,
        )
        constructor.caller.open_tasks += 1
    tasks.enqueue(state, constructor, first=True)
    journal.actor(state, actor)


def bury(state: State, actor: Actor, death: wire.Failure, *, gently: bool = False) -> None:
    """End an actor for good, and fail its calls. If `gently`, its exit handlers run."""
    move(actor, ACTOR_MOVES, DEAD)
    actor.death = state.obituaries[actor.id] = death
    if len(state.obituaries) > _OBITUARIES_KEPT:
        del state.obituaries[next(iter(state.obituaries))]
    journal.actor(state, actor)
    del state.actors[actor.id]
    actor.creator.actors.pop(actor.id, None)
    if actor.spec.name is not None:
        del state.actor_names[actor.namespace, actor.spec.name]

    unfinished = [actor.constructor]
    if worker := actor.worker:
        if worker.started and worker.tasks:
            journal.note_running(state, worker)
        unfinished += worker.tasks.values()
        worker.tasks.clear()
        if worker.id in state.workers:
            (workers.dismiss if gently else workers.kill)(state, worker, death)
    unfinished += [*actor.ready, *(task for line in actor.held_back.values() for task in line)]
    actor.ready.clear()
    actor.held_back.clear()
    for task in unfinished:
        if task.state in (WAITING, QUEUED, SENT):
            tasks.fail(state, task, task.cancelled or death)
    tasks.release_inputs(state, actor.constructor)
    # The node runs without the garbage collector, so cycles are cut by hand.
    actor.worker, actor.constructor = None, replace(actor.constructor, actor=None, worker=None)
    if actor.spec.detached:
        state.ended_scopes.append(actor)
    state.should_dispatch = True
