"""The scheduler: every decision of the embedded engine, with no I/O and no clock of its own.

Its shell repeats three steps. It sets the time and `feed`s what has happened. It calls `decide`.
Then it empties the outputs in `State`: tickets, then messages, then commands. Tasks are given to
task workers only inside `decide`, so by the time a command runs, all of their tickets are out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from sunglint.core.specs import Environment
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import (
    actors,
    dispatch,
    endings,
    groups,
    journal,
    nodes,
    objects,
    signals,
    tasks,
    waiting,
    workers,
)
from sunglint.engines.embedded.scheduler.model import (
    WAITING,
    Actor,
    Client,
    Definition,
    Job,
    Stream,
    Task,
)
from sunglint.engines.embedded.scheduler.state import State

_BATCH_EVENTS = 2_000


class Scheduler:
    """Owned by one thread."""

    def __init__(self, state: State) -> None:
        self.state = state

    def add_node(self, event: signals.NodeAdded) -> None:
        nodes.add(self.state, event)

    def join(self, event: signals.Joined) -> int:
        """Admit a driver, or a client that only manages the session. Return its id."""
        state = self.state
        client = Client(state.new_number(), None, Environment())
        state.clients[client.id] = client
        if event.job is not None:
            client.job = state.jobs[client.id] = Job(client.id, event.job, event.pid, state.wall)
            client.environment = event.job.environment
            journal.job(state, client.job)
        return client.id

    def feed(self, sender: int, events: Iterable[signals.Event]) -> None:
        state = self.state
        client = state.clients.get(sender)
        if client is None:
            return
        for event in events:
            _HANDLERS[type(event)](state, client, event)
            if state.unblocked or state.failed_constructors or state.ended_scopes:
                _settle(state)

    def decide(self) -> None:
        state = self.state
        if state.next_timer <= state.now:
            state.run_due_timers()
        while True:
            if (
                state.unguarded
                or state.unblocked
                or state.failed_constructors
                or state.ended_scopes
            ):
                _settle(state)
            if not state.should_dispatch or state.stopping:
                break
            state.should_dispatch = False
            contended = bool(state.pending_groups) and groups.reserve_pending(state)
            if state.queues:
                dispatch.dispatch(state, contended)
            if state.queues or state.pending_groups:
                state.ensure(waiting.CHECK_S, waiting.check)
        if _write_journal not in state.recurring:
            if state.unrecorded or state.succeeded or state.history:
                state.ensure(journal.INTERVAL_S, _write_journal)
        elif len(state.succeeded) + len(state.history) >= _BATCH_EVENTS:
            journal.successes(state)
            state.commands.append(signals.WriteHistory())

    def update_history(self) -> None:
        """Bring `State.history` fully up to date."""
        journal.open_attempts(self.state, everything=True)
        waiting.record_reasons(self.state)

    def end_all(self, cause: str) -> None:
        """End every task, actor and group, and kill every worker."""
        state = self.state
        endings.end_scope(state, None, cause)
        state.stopping = True
        for worker in state.workers.values():
            workers.kill(state, worker, workers.RETIRED)


def _write_journal(state: State) -> None:
    journal.open_attempts(state, everything=False)
    state.commands.append(signals.WriteHistory())


def _settle(state: State) -> None:
    """Work through the consequences that have piled up, and theirs in turn."""
    while True:
        if state.unblocked:
            _unblock(state, state.unblocked.popleft())
        elif state.failed_constructors:
            actors.on_constructor_failed(state, *state.failed_constructors.popleft())
        elif state.ended_scopes:
            cause = "the detached actor that started it has ended"
            endings.end_scope(state, state.ended_scopes.popleft(), cause)
        elif state.unguarded:
            record = state.unguarded.popleft()
            _WHEN_UNPINNED[type(record)](state, record)
        else:
            return


def _unblock(state: State, task: Task) -> None:
    if task.state != WAITING:
        return
    is_call = task.actor is not None and not task.is_constructor
    if error := tasks.dependency_error(state, task):
        tasks.fail(state, task, error)
    elif not is_call:
        tasks.enqueue(state, task)
        if task.actor is not None:
            journal.actor(state, task.actor)
    if is_call and task.actor is not None:
        actors.advance(state, task.actor, task)


def _on_submit(state: State, client: Client, message: wire.Submit) -> None:
    if message.actor:
        actors.on_call(state, client, message)
    else:
        tasks.on_submit(state, client, message)
        if message.dependencies:
            dispatch.refuse_early(state, message.id)


def _on_create_actor(state: State, client: Client, request: wire.CreateActor) -> None:
    actors.on_create(state, client, request)
    dispatch.refuse_early(state, request.constructor.id)


def _on_finished(state: State, client: Client, report: wire.Finished) -> None:
    worker = client.worker
    assert worker is not None
    task = worker.tasks.pop(report.task, None)
    if task is None:  # Its actor has been buried since.
        for value in report.values:
            objects.accept(client, value)
            objects.discard(state, value)
    elif task.actor is None:
        dispatch.on_finished(state, worker, task, report)
    else:
        actors.on_finished(state, worker, task, report)


_HANDLERS: dict[type, Callable[[State, Client, Any], None]] = {
    wire.Counts: objects.on_counts,
    wire.Put: objects.on_put,
    wire.Watch: objects.on_watch,
    wire.Allocate: objects.on_allocate,
    wire.Abandon: objects.on_abandon,
    wire.Define: tasks.on_define,
    wire.Submit: _on_submit,
    wire.Finished: _on_finished,
    wire.Yielded: tasks.on_yielded,
    wire.Consumed: lambda state, client, message: tasks.note_consumed(state, message),
    wire.Cancel: endings.on_cancel,
    wire.ForceCancel: endings.on_force_cancel,
    wire.Blocked: dispatch.on_blocked,
    wire.Started: workers.on_started,
    wire.CreateActor: _on_create_actor,
    wire.FindActor: actors.on_find,
    wire.ListActorNames: lambda state, client, ask: state.reply(client, ask, [*state.actor_names]),
    wire.Kill: actors.on_kill,
    wire.Exiting: actors.on_exiting,
    wire.CreateGroup: groups.on_create,
    wire.AwaitGroup: groups.on_await,
    wire.RemoveGroup: groups.on_remove,
    wire.ListGroups: groups.on_list,
    wire.RemoveNode: nodes.on_remove,
    wire.AwaitNodes: nodes.on_await,
    wire.AwaitOwnEnd: endings.on_await_own_end,
    wire.ListNodes: lambda state, client, ask: state.reply(client, ask, nodes.describe(state)),
    wire.ListPending: lambda state, client, ask: state.reply(client, ask, waiting.describe(state)),
    wire.ListObjects: lambda state, client, ask: state.reply(client, ask, objects.describe(state)),
    wire.Ping: lambda state, client, ask: state.reply(client, ask),
    signals.Spawned: workers.on_spawned,
    signals.Recalled: dispatch.on_recalled,
    signals.Exited: endings.on_exited,
    signals.Left: endings.on_left,
    # The shell acts on these, once all that the client sent before them has been fed.
    **dict.fromkeys(
        (wire.AddNode, wire.Record, wire.SyncHistory, wire.CountEvents, wire.Leave),
        lambda state, client, message: state.commands.append(signals.Serve(client.id, message)),
    ),
}

_WHEN_UNPINNED: dict[type, Callable[[State, Any], None]] = {
    Definition: tasks.forget_definition,
    tasks.CodeUsers: tasks.forget_code,
    Actor: actors.on_unreferenced,
    Stream: lambda state, stream: tasks.note_consumed(
        state, wire.Consumed(stream.task_id, wire.ALL_CONSUMED)
    ),
}
