"""Matches queued tasks with resources and workers.

The deepest tasks go first, because they are what blocked parents wait for; among equals, the
oldest. Tasks that are known to be quick are pipelined: sent to a busy worker, to run next under
the same grant. If that worker blocks or stalls, they are recalled.
"""

from __future__ import annotations

import operator

from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import (
    actors,
    diagnosis,
    placement,
    signals,
    tasks,
    workers,
)
from sunglint.engines.embedded.scheduler.capacity import Grant
from sunglint.engines.embedded.scheduler.model import QUEUED, Client, Queue, Task, Worker
from sunglint.engines.embedded.scheduler.state import State

PIPELINE_S = 0.004
"""How much work to have waiting at a worker."""

MOST_PIPELINED = 128
STALL_S = 0.02

_FEW_QUEUES = 16
_OVERTAKEN_S = 1.0
_RANK = operator.attrgetter("rank")

_FORCED = wire.Failure("TaskCancelledError", "its task was cancelled with force=True")


def dispatch(state: State, contended: bool) -> None:
    """If `contended`, something ahead of all queues waits for running leases to end."""
    queues = list(state.queues.values())
    if len(queues) > 1:
        queues.sort(key=_RANK)
    set_aside: list[Grant] = []
    most_cpu: int | None = None
    for queue in queues:
        if contended and queue.checked == state.layout and len(queues) > _FEW_QUEUES:
            # With many kinds of request, most are plainly too large for what is left.
            most_cpu = _most_free_cpu(state) if most_cpu is None else most_cpu
            if queue.cpu > most_cpu:
                continue
        contended = _serve(state, queue, contended)
        if queue.since == state.now:
            most_cpu = None
        elif not set_aside and queue.tasks and queue is not queues[-1]:
            set_aside = _set_cpus_aside(state, queue)
            most_cpu = None if set_aside else most_cpu
    for grant in set_aside:
        grant.release()


def _set_cpus_aside(state: State, queue: Queue) -> list[Grant]:
    """Keep narrower tasks from taking each CPU as it frees, while a wide one collects enough.

    Only from 1 to 2 s into its wait, 4 to 8 s, 16 to 32 s and so on: the tasks that hold the rest
    may run for hours, or may themselves be waiting for those that are held back.
    """
    waited = (state.now - queue.since) / _OVERTAKEN_S
    if waited < 1 or int(waited).bit_length() % 2 == 0 or queue.warned:
        return []
    others = tuple(need for need in queue.shape.needs if need[0] != "CPU")
    for pool in placement.allowed_pools(state, queue.shape):
        free = pool.free.get("CPU", 0)
        if 0 < free < queue.cpu and pool.could_hold(queue.shape.needs) and pool.copy().take(others):
            return list(filter(None, [pool.take((("CPU", free),))]))
    return []


def _serve(state: State, queue: Queue, contended: bool) -> bool:
    """Start what can be started. Return whether the queues behind this one are contended."""
    fresh = _start_tasks(state, queue)
    if queue.tasks and _head(queue) and _check_possible(state, queue):
        if not queue.shape.for_actor:
            candidates = fresh if contended else state.leased.values()
            _pipeline(state, queue, [w for w in candidates if w.shape == queue.shape])
        contended = True
    if queue.tasks and (head := _head(queue)):
        queue.rank = -queue.shape.depth, head.ready_at or 0.0
    else:
        del state.queues[queue.shape]
    return contended


def _most_free_cpu(state: State) -> int:
    pools = [node.pool for node in state.nodes.values() if node.accepts_work]
    pools += [pool for group in state.groups.values() for pool in group.pools if pool]
    return max([0, *(pool.free.get("CPU", 0) for pool in pools)])


def _head(queue: Queue) -> Task | None:
    waiting = queue.tasks
    while waiting:
        if waiting[0].state == QUEUED:
            return waiting[0]
        waiting.popleft()
    return None


def _start_tasks(state: State, queue: Queue) -> list[Worker]:
    shape, fresh = queue.shape, []
    while queue.tasks and (task := _head(queue)) and (grant := placement.acquire(state, shape)):
        launch = workers.launch_for(shape, grant)
        if shape.for_actor:
            worker = workers.spawn(state, launch, for_actor=True)
            actors.assign(state, task, worker)
        elif found := workers.for_tasks(state, launch):
            worker = state.leased[found.id] = found
            fresh.append(worker)
        else:
            grant.release()
            break
        worker.shape, worker.grant, worker.last_name = shape, grant, task.name
        tasks.send(state, queue.tasks.popleft(), worker)
        queue.since = state.now
    return fresh


def _check_possible(state: State, queue: Queue) -> bool:
    """Whether the queue only has to wait its turn. Fails its tasks if they can never run."""
    if queue.checked != state.layout:
        queue.checked = state.layout
        queue.possible = diagnosis.can_run(state, queue.shape)
        if not queue.possible:
            errors: dict[int, wire.Failure | None] = {}
            while task := _head(queue):
                key = task.definition.id
                if key not in errors:
                    errors[key] = diagnosis.hopeless(state, queue.shape, describe(task))
                if (error := errors[key]) is None:
                    break
                tasks.fail(state, task, error)
    return queue.possible


def refuse_early(state: State, task_id: int) -> None:
    """A task that can never run should say so now, and not when its arguments are ready."""
    task = state.tasks.get(task_id)
    if task is None or not task.missing or diagnosis.can_run(state, task.shape):
        return
    if error := diagnosis.hopeless(state, task.shape, describe(task)):
        tasks.fail(state, task, error)


def describe(task: Task) -> str:
    return f"The actor {task.actor.spec.class_name}" if task.actor else f"The task {task.name}"


def _pipeline(state: State, queue: Queue, candidates: list[Worker]) -> None:
    if queue.shape.placement.spread:
        return
    candidates = [worker for worker in candidates if _takes_more(state, worker)]
    waiting = queue.tasks
    for position, worker in enumerate(candidates):
        share = -(-len(waiting) // (len(candidates) - position))
        last = next(reversed(worker.tasks.values())).definition
        depth = len(worker.tasks)
        # Topping up by one task at a time would undo the batching.
        if depth > min(MOST_PIPELINED, PIPELINE_S / last.seconds) / 2:
            continue
        planned = depth * last.seconds
        for _ in range(min(share, MOST_PIPELINED - depth)):
            if not waiting or planned + waiting[0].definition.seconds > PIPELINE_S:
                break
            task = waiting.popleft()
            if task.state == QUEUED:
                planned += task.definition.seconds
                tasks.send(state, task, worker)
                queue.since = state.now
        if len(worker.tasks) > 1:
            state.ensure(STALL_S, _recall_from_stalled)


def _takes_more(state: State, worker: Worker) -> bool:
    return (
        worker.started
        and not (worker.blocked or worker.stalled or worker.ending)
        and state.nodes[worker.launch.node_id].accepts_work
    )


def _recall_from_stalled(state: State) -> None:
    for worker in state.leased.values():
        if len(worker.tasks) > 1 and not worker.stalled:
            if state.now - worker.progress_at >= STALL_S:
                tasks.recall(state, worker)
            else:
                state.ensure(STALL_S, _recall_from_stalled)


def on_finished(state: State, worker: Worker, task: Task, report: wire.Finished) -> None:
    definition = task.definition
    limit = definition.message.spec.max_calls
    if limit:
        key = definition.message.code_key
        worker.calls[key] = worker.calls.get(key, 0) + 1
        if worker.calls[key] >= limit:
            workers.dismiss(state, worker)
    elif task.stream is None:
        # Quick to rise and slow to fall: pipelining a slow task costs more than not pipelining.
        seconds = abs(report.ended_at - report.started_at) + 1e-6
        if definition.measured and seconds < definition.seconds:
            seconds = (seconds + definition.seconds) / 2
        definition.seconds, definition.measured = seconds, True
    worker.stalled = False
    if worker.blocked and worker.grant is not None:  # It left a thread waiting.
        worker.blocked = False
        worker.grant.reclaim_cpu()
    if tasks.conclude(state, task, worker, report):
        tasks.enqueue(state, task, first=True)
    if not worker.tasks:
        workers.end_lease(state, worker)
    elif state.queues:
        state.should_dispatch = True


def on_blocked(state: State, client: Client, message: wire.Blocked) -> None:
    worker = client.worker
    if worker is None or worker.grant is None or worker.actor is not None:
        return
    worker.blocked = message.blocked
    if message.blocked:
        worker.grant.lend_cpu()
        state.should_dispatch = True
        if len(worker.tasks) > 1:
            tasks.recall(state, worker)
    else:
        worker.grant.reclaim_cpu()


def on_recalled(state: State, client: Client, event: signals.Recalled) -> None:
    worker = client.worker
    assert worker is not None
    if not worker.tasks:
        return
    take_back(state, worker, event.count)
    if not worker.tasks:
        workers.end_lease(state, worker)
    elif next(reversed(worker.tasks.values())).force:
        # Only the last to start can still be running. The others' results are on their way.
        workers.kill(state, worker, _FORCED)


def take_back(state: State, worker: Worker, count: int) -> None:
    """Queue the worker's last `count` tasks again, as if they had never been sent."""
    for _ in range(min(count, len(worker.tasks))):
        _, task = worker.tasks.popitem()
        if task.cancelled is not None:
            tasks.fail(state, task, task.cancelled)
        else:
            tasks.enqueue(state, task, first=True)
