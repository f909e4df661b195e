"""Tells the user and the history about work that is waiting."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from sunglint.core.engine import PendingWork
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler import diagnosis, dispatch, journal
from sunglint.engines.embedded.scheduler.model import QUEUED, Group, Queue, Task
from sunglint.engines.embedded.scheduler.state import State
from sunglint.history.events import PendingReason

CHECK_S = 1.0
WARN_AFTER_S = 5.0
_MOST_EXAMINED = 100


def check(state: State) -> None:
    """Warn, once each, about queues and groups that running tasks will not make room for."""
    for queue, task in _queues(state):
        patience = WARN_AFTER_S if queue.possible else 0
        if not queue.warned and state.now - queue.since >= patience:
            reason = diagnosis.why_waiting(state, queue.shape)
            if reason.stuck:
                queue.warned = True
                state.warn(task.definition.job, f"{dispatch.describe(task)} {reason.text}")
    for group in _groups(state):
        if not group.warned and state.now - group.since >= WARN_AFTER_S:
            group.warned = True
            reason = diagnosis.why_group_waiting(state, group)
            state.warn(group.job, f"{_title(group)} {reason.text}")
    record_reasons(state)
    state.should_dispatch = True  # CPUs that were set aside may be due back.
    if any(not queue.warned for queue in state.queues.values()) or any(
        not group.warned for group in state.pending_groups.values()
    ):
        state.ensure(CHECK_S, check)


def record_reasons(state: State) -> None:
    for queue, _ in _queues(state):
        text = f"It {diagnosis.why_waiting(state, queue.shape).text}"
        # Only the definitions that are still in use, or a long-lived queue would hoard them.
        queue.definitions = {k: d for k, d in queue.definitions.items() if k in state.entries}
        if queue.recorded_reason != (text, len(queue.definitions)):
            queue.recorded_reason = text, len(queue.definitions)
            state.history += [PendingReason(key, state.wall, text) for key in queue.definitions]
    for group in _groups(state):
        text = f"It {diagnosis.why_group_waiting(state, group).text}"
        if group.recorded_reason != text:
            journal.group(state, group, text)


def describe(state: State) -> list[PendingWork]:
    pending = [
        PendingWork(
            "actor" if task.actor else "task",
            task.actor.spec.class_name if task.actor else task.name,
            sum(each.state == QUEUED for each in queue.tasks),
            f"It {diagnosis.why_waiting(state, queue.shape).text}",
        )
        for queue, task in _queues(state)
    ]
    for group in _groups(state):
        name = group.spec.name or wire.hex_id(group.id)
        reason = f"It {diagnosis.why_group_waiting(state, group).text}"
        pending.append(PendingWork("placement group", name, 1, reason))
    return pending


def _queues(state: State) -> Iterator[tuple[Queue, Task]]:
    for queue in islice(state.queues.values(), _MOST_EXAMINED):
        if task := next((task for task in queue.tasks if task.state == QUEUED), None):
            yield queue, task


def _groups(state: State) -> Iterator[Group]:
    return islice(state.pending_groups.values(), _MOST_EXAMINED)


def _title(group: Group) -> str:
    return f"The placement group {group.spec.name or wire.hex_id(group.id)}"
