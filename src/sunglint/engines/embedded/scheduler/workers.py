"""The pool of worker processes: starting, reusing and ending them."""

from __future__ import annotations

from sunglint.core.resources import UNITS
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import journal, signals
from sunglint.engines.embedded.scheduler.capacity import Grant
from sunglint.engines.embedded.scheduler.model import Client, Launch, Shape, Worker
from sunglint.engines.embedded.scheduler.state import State

IDLE_S = 5.0
"""How long an idle worker is kept if it had a GPU, or there are more than two for each CPU."""

EXIT_GRACE_S = 30.0

RETIRED = wire.Failure("WorkerCrashedError", "it was no longer needed")


def launch_for(shape: Shape, grant: Grant) -> Launch:
    threads = 1
    for name, units in shape.needs:
        if name == "CPU":
            threads = units // UNITS or 1
    gpus = tuple(gpu for gpu, _ in grant.gpus) if grant.gpus else ()
    return Launch(shape.job_id, grant.pool.node_id, shape.environment, threads, gpus)


def for_tasks(state: State, launch: Launch) -> Worker | None:
    """An idle worker or a new one; None while enough are starting already.

    Without that limit, a thousand quick tasks that need no CPU would start a thousand processes.
    """
    if idle := state.idle.get(launch):
        return idle.pop()
    starting = state.starting.get(launch, 0)
    if starting >= max(4, _cpus(state)):
        return None
    state.starting[launch] = starting + 1
    return spawn(state, launch, for_actor=False)


def spawn(state: State, launch: Launch, *, for_actor: bool) -> Worker:
    if for_actor and launch.gpu_ids:
        _vacate(state, launch.gpu_ids)
    job = state.jobs[launch.job_id]
    client = Client(state.new_number(), job, launch.environment)
    worker = client.worker = Worker(client.id, client, launch, state.wall)
    state.clients[client.id] = client
    state.workers[client.id] = worker
    state.commands.append(signals.Spawn(worker.id, launch, job.context, for_actor))
    return worker


def _vacate(state: State, gpu_ids: tuple[str, ...]) -> None:
    """An idle worker has given its GPUs back, but keeps their memory until it ends.

    This is not done for a task: two kinds that take turns would keep ending each other's workers.
    """
    for launch, idle in list(state.idle.items()):
        if not set(launch.gpu_ids).isdisjoint(gpu_ids):
            for worker in list(idle):
                dismiss(state, worker)


def on_spawned(state: State, client: Client, event: signals.Spawned) -> None:
    assert client.worker is not None
    client.worker.pid = event.pid
    journal.worker(state, client.worker)


def on_started(state: State, client: Client, message: wire.Started) -> None:
    worker = client.worker
    assert worker is not None
    _no_longer_starting(state, worker)
    worker.started = True
    worker.progress_at = state.now


def end_lease(state: State, worker: Worker) -> None:
    """The worker has no tasks left."""
    del state.leased[worker.id]
    if worker.ending is not None:
        return
    release_grant(state, worker)
    worker.blocked = worker.stalled = False
    state.idle.setdefault(worker.launch, []).append(worker)
    if _retire_surplus not in state.recurring:
        state.ensure(IDLE_S, _retire_surplus)


def release_grant(state: State, worker: Worker) -> None:
    if worker.grant is not None:
        worker.grant.release()
        worker.grant = None
        if state.queues or state.pending_groups:
            state.should_dispatch = True


def dismiss(state: State, worker: Worker, why: wire.Failure = RETIRED) -> None:
    """Ask a worker to run its exit handlers and go."""
    if worker.ending is None:
        _mark_ending(state, worker, why)
        state.outbox[worker.id].append(wire.Exit())
        state.after(EXIT_GRACE_S, _kill_if_alive, worker.id)


def kill(state: State, worker: Worker, why: wire.Failure) -> None:
    if worker.ending is None:
        _mark_ending(state, worker, why)
    state.commands.append(signals.KillWorker(worker.id))


def remove(state: State, worker: Worker, how: str) -> None:
    _leave_idle(state, worker)
    _no_longer_starting(state, worker)
    release_grant(state, worker)
    state.leased.pop(worker.id, None)
    del state.workers[worker.id], state.clients[worker.id]
    for definition_id in worker.definitions:
        entry = state.entries.get(definition_id)
        if entry is not None:
            entry.guards.workers.discard(worker.id)
    because = f": {worker.ending.text}" if worker.ending else "."
    journal.worker(state, worker, f"It {how}{because}")
    worker.client.worker = None


def _mark_ending(state: State, worker: Worker, why: wire.Failure) -> None:
    worker.ending = why
    _leave_idle(state, worker)


def _leave_idle(state: State, worker: Worker) -> None:
    idle = state.idle.get(worker.launch)
    if idle is not None:
        if worker in idle:
            idle.remove(worker)
        if not idle:
            del state.idle[worker.launch]


def _no_longer_starting(state: State, worker: Worker) -> None:
    if not worker.started and worker.actor is None:
        state.starting[worker.launch] -= 1
        if not state.starting[worker.launch]:
            del state.starting[worker.launch]
        state.should_dispatch = True


def _cpus(state: State) -> int:
    units = sum(node.pool.total.get("CPU", 0) for node in state.nodes.values() if node.alive)
    return units // UNITS


def _retire_surplus(state: State) -> None:
    idle = [worker for each in state.idle.values() for worker in each]
    idle.sort(key=lambda worker: (state.jobs[worker.launch.job_id].ended, -worker.progress_at))
    kept = 2 * max(1, _cpus(state))
    for position, worker in enumerate(idle):
        if position >= kept or worker.launch.gpu_ids or state.jobs[worker.launch.job_id].ended:
            if state.now - worker.progress_at >= IDLE_S:
                dismiss(state, worker)
            else:
                state.ensure(IDLE_S, _retire_surplus)


def _kill_if_alive(state: State, worker_id: int) -> None:
    if worker_id in state.workers:
        state.commands.append(signals.KillWorker(worker_id))
