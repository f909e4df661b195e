"""A task's life: submission, waiting for arguments, results, retries and cancellation."""

from __future__ import annotations

import pickle

from msgspec.structs import replace

from sunglint.core.environment import overlay
from sunglint.core.specs import STREAMING, UNLIMITED
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import journal, objects, signals
from sunglint.engines.embedded.scheduler.capacity import to_units
from sunglint.engines.embedded.scheduler.model import (
    FAILED,
    FINISHED,
    QUEUED,
    SENT,
    TASK_MOVES,
    WAITING,
    Actor,
    Client,
    Definition,
    Job,
    Queue,
    Shape,
    Stream,
    Task,
    Worker,
    move,
)
from sunglint.engines.embedded.scheduler.state import State

NONE = pickle.dumps(None)


class CodeUsers(set[int]):
    """The workers that may have loaded the code in the object `code_id`."""

    code_id: int


def on_define(state: State, client: Client, message: wire.Define) -> None:
    assert client.job is not None
    placement = message.spec.placement
    environment = overlay(client.environment, message.spec.environment)
    shape = Shape(to_units(placement.resources), placement, environment, client.job.id, 0, False)
    entry = objects.create(state, client, message.id)
    entry.guards = Definition(message.id, message, entry, shape, client.job)
    objects.pin(state, [message.code_id])


def forget_definition(state: State, definition: Definition) -> None:
    for worker_id in definition.workers:
        if worker := state.workers.get(worker_id):
            worker.definitions.discard(definition.id)
            state.outbox[worker_id].append(wire.Forget(definition.id))
    code_id = definition.message.code_id
    if code := state.entries.get(code_id):
        if code.guards is None:
            code.guards = CodeUsers()
            code.guards.code_id = code_id
        code.guards.intersection_update(state.workers)
        code.guards.update(definition.workers)
        objects.unpin(state, [code_id])


def forget_code(state: State, users: CodeUsers) -> None:
    for worker_id in users & state.workers.keys():
        state.outbox[worker_id].append(wire.Forget(users.code_id))


def register(state: State, client: Client, message: wire.Submit) -> Task:
    """Make the record of a task, and pin what it uses."""
    entry = state.entries[message.definition]
    entry.pins += 1
    definition: Definition = entry.guards
    task = state.tasks[message.id] = state.unrecorded[message.id] = Task(
        message.id,
        definition,
        client,
        definition.job,
        definition.shape,
        message.args,
        message.dependencies,
        message.parent,
        state.wall,
    )
    client.open_tasks += 1
    if client.worker is not None:
        _inherit(state, task, client.worker)
    if message.dependencies or type(message.args) is not bytes:
        objects.pin(state, inputs(task))
    return task


def inputs(task: Task) -> tuple[int, ...]:
    return task.dependencies + objects.contents(task.args)


def scope_of(client: Client) -> Job | Actor:
    """What the work that this client starts ends with."""
    assert client.job is not None
    worker = client.worker
    if worker is not None and worker.actor is not None:
        return worker.actor if worker.actor.spec.detached else worker.actor.constructor.scope
    if worker is not None and worker.tasks:
        return next(iter(worker.tasks.values())).scope
    return client.job


def _inherit(state: State, task: Task, worker: Worker) -> None:
    task.scope = scope_of(worker.client)
    if parent := state.tasks.get(task.parent_id):
        if parent.children is None:
            parent.children = {}
        parent.children[task.id] = task
    if worker.shape is None or task.definition.message.spec.method is not None:
        return
    own, above = task.shape.placement, worker.shape.placement
    if above.capture_children and own.inherit_group:
        own = replace(own, group_id=above.group_id, capture_children=True)
    task.shape = replace(task.shape, placement=own, depth=worker.shape.depth + 1)


def expect_results(state: State, task: Task) -> None:
    count = task.definition.message.spec.num_returns
    if count == 1:
        objects.create(state, task.caller, task.id)
    elif count == STREAMING:
        task.stream = Stream(task.id)
        objects.create(state, task.caller, task.id)
        objects.create(state, task.caller, task.id + 1, guards=task.stream)
    else:
        for offset in range(count):
            objects.create(state, task.caller, task.id + offset)


def await_dependencies(state: State, task: Task) -> None:
    """The task will appear in `state.unblocked` when all have values, or one has failed."""
    failed = False
    for entry in map(state.entries.get, task.dependencies):
        if entry is None or isinstance(entry.value, wire.Error):
            failed = True
        elif entry.value is None:
            task.missing += 1
            objects.add_waiter(entry, task)
    if failed or not task.missing:
        state.unblocked.append(task)


def dependency_error(state: State, task: Task) -> wire.Error | None:
    for object_id in task.dependencies:
        entry = state.entries.get(object_id)
        value = objects.lost(object_id) if entry is None else entry.value
        if isinstance(value, wire.Error):
            state.unseen_errors.pop(object_id, None)
            if isinstance(value, wire.Raised) or value.kind == "RayTaskError":
                return value
            if isinstance(value.cause, wire.Failure) and value.cause.kind == "RayTaskError":
                return value.cause  # Or a chain of actors would nest its errors without end.
            return wire.Failure("RayTaskError", task.name, cause=value)
    return None


def on_submit(state: State, client: Client, message: wire.Submit) -> None:
    task = register(state, client, message)
    expect_results(state, task)
    if task.dependencies:
        await_dependencies(state, task)
    else:
        enqueue(state, task)


def mark_queued(state: State, task: Task) -> None:
    move(task, TASK_MOVES, QUEUED)
    task.ready_at = task.ready_at or state.wall
    task.worker = task.sent_at = task.started_at = None
    state.unrecorded[task.id] = task


def enqueue(state: State, task: Task, *, first: bool = False) -> None:
    mark_queued(state, task)
    queue = state.queues.get(task.shape)
    if queue is None:
        shape = task.shape
        rank, cpu = (-shape.depth, state.wall), dict(shape.needs).get("CPU", 0)
        queue = state.queues[shape] = Queue(shape, state.now, rank, cpu)
    if first:
        queue.tasks.appendleft(task)
    else:
        queue.tasks.append(task)
    queue.definitions[task.definition.id] = task.definition
    state.should_dispatch = True


def send(state: State, task: Task, worker: Worker) -> None:
    move(task, TASK_MOVES, SENT)
    task.worker = worker
    task.sent_at = state.wall
    state.unrecorded[task.id] = task
    if not worker.tasks:
        worker.progress_at = state.now
    worker.tasks[task.id] = task
    outbox = state.outbox[worker.id]
    definition = task.definition
    if definition.id not in worker.definitions:
        worker.definitions.add(definition.id)
        definition.workers.add(worker.id)
        outbox.append(definition.message)
    run = wire.Run(task.id, definition.id, task.args, task.dependencies, (), 0)
    if task.dependencies:
        run.values = tuple(state.entries[each].value for each in task.dependencies)  # type: ignore[misc]
    if task.actor is None:
        run.ticket = worker.tickets = worker.tickets + 1
        state.tickets[worker.id].append(run.ticket)
    if task.shape.placement is not definition.shape.placement:
        run.captured_in = task.shape.placement
    outbox.append(run)
    if task.stream is not None and task.stream.consumed:
        outbox.append(wire.Consumed(task.id, task.stream.consumed))


def succeed(state: State, task: Task, values: list[wire.Data], ended_at: float) -> None:
    object_id = task.id
    for value in values:
        objects.resolve(state, object_id, value, task.caller)
        object_id += 1
    _end(state, task, FINISHED, ended_at, None)


def fail(state: State, task: Task, error: wire.Error, ended_at: float | None = None) -> None:
    """End a task for good. It must not be among a worker's tasks."""
    if task.is_constructor:
        assert task.actor is not None
        objects.pin(state, objects.contents(error))
        state.failed_constructors.append((task.actor, error))
    else:
        count = abs(task.definition.message.spec.num_returns)
        wanted = [objects.resolve(state, task.id + i, error, task.caller) for i in range(count)]
        if isinstance(error, wire.Raised):
            if not any(wanted):
                objects.report_unhandled(state, task.definition.job, error)
            elif count == 1:
                state.unseen_errors[task.id] = task.definition.job
    _end(state, task, FAILED, ended_at or state.wall, error)


def _end(state: State, task: Task, end: str, ended_at: float, error: wire.Error | None) -> None:
    move(task, TASK_MOVES, end)
    del state.tasks[task.id]
    state.unrecorded.pop(task.id, None)
    if error is None:
        task.ended_at = ended_at
        state.succeeded.append(task)
    else:
        journal.attempt(state, task, end, ended_at, error)
    task.caller.open_tasks -= 1
    if task.parent_id and (parent := state.tasks.get(task.parent_id)) and parent.children:
        parent.children.pop(task.id, None)
    task.children = None
    actor = task.actor
    if actor is not None and actor.id == task.id:
        return  # The actor keeps its constructor's inputs, to restart with.
    release_inputs(state, task)
    if actor is not None:
        handle = state.entries.get(actor.id)
        if handle is not None and handle.pins > 1:
            handle.pins -= 1
        else:
            objects.unpin(state, [actor.id])


def release_inputs(state: State, task: Task) -> None:
    if task.definition.entry.pins > 1:
        task.definition.entry.pins -= 1
    else:
        objects.unpin(state, [task.definition.id])
    if task.dependencies or type(task.args) is not bytes:
        objects.unpin(state, inputs(task))
    task.args = b""


def may_retry(task: Task) -> bool:
    limit = task.definition.message.spec.max_retries
    used = task.attempt - task.free_attempts
    return task.cancelled is None and (limit == UNLIMITED or used < limit)


def next_attempt(state: State, task: Task, error: wire.Error, ended_at: float) -> None:
    """Record that this attempt failed. The caller then queues the task again."""
    journal.attempt(state, task, FAILED, ended_at, error)
    task.attempt += 1
    task.submitted_at = task.ready_at = state.wall


def conclude(state: State, task: Task, worker: Worker, report: wire.Finished) -> bool:
    """Act on a worker's report. Return True if the task is to be tried again."""
    task.started_at = report.started_at
    worker.progress_at = state.now
    for value in report.values:
        if type(value) is not bytes:
            objects.accept(worker.client, value)
    error = task.cancelled or report.error
    if error is None:
        succeed(state, task, report.values, report.ended_at)
        return False
    for value in report.values:
        objects.discard(state, value)
    if report.retryable and may_retry(task):
        next_attempt(state, task, error, report.ended_at)
        return True
    fail(state, task, error, report.ended_at)
    return False


def cancel(state: State, task: Task, why: wire.Failure, force: bool) -> None:
    if task.state in (WAITING, QUEUED):
        fail(state, task, why)
        state.should_dispatch = True
    elif task.state == SENT:
        assert task.worker is not None
        task.cancelled = task.cancelled or why
        state.outbox[task.worker.id].append(wire.Cancel(task.id))
        if task.actor is None:
            task.force |= force
            recall(state, task.worker)


def recall(state: State, worker: Worker) -> None:
    """Ask for the worker's unstarted tasks back, and send it no more for now."""
    worker.stalled = True
    state.commands.append(signals.Recall(worker.id))


def on_yielded(state: State, client: Client, message: wire.Yielded) -> None:
    objects.accept(client, message.value)
    task = state.tasks.get(message.task)
    stream = task and task.stream
    # After a retry, the items that were already delivered come again.
    if (
        not task
        or not stream
        or message.index != stream.yielded
        or task.id + 1 not in task.caller.holds
    ):
        objects.discard(state, message.value)
        return
    stream.yielded += 1
    objects.create(state, task.caller, message.id)
    objects.resolve(state, message.id, message.value, None)
    state.outbox[task.caller.id].append(message)


def note_consumed(state: State, message: wire.Consumed) -> None:
    task = state.tasks.get(message.task)
    if task is not None and task.stream is not None and message.count > task.stream.consumed:
        task.stream.consumed = message.count
        if task.worker is not None:
            state.outbox[task.worker.id].append(message)
