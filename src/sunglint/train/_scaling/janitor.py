"""Removes the placement groups that a run has lost track of. It finds them by a tag in their names.

An interrupt may come between asking for a group and getting its handle. And if the task or actor
that called `fit()` is killed, its actors die with it, but its groups last as long as the job. So a
detached actor waits there for an ordinary one to die, and then sweeps. Each of the two comes
back if only its own process is killed.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator
from typing import Any

from sunglint.core import objects, session
from sunglint.core.actor_handle import ActorHandle, get_actor, kill
from sunglint.core.context import get_runtime_context
from sunglint.core.decorator import remote
from sunglint.core.engine import GroupInfo
from sunglint.exceptions import RayError

_NAMESPACE = "sunglint.train"

_run_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("train_run_id", default=None)


def tagged(name: str) -> str:
    """The name to give a placement group, so that the run's janitor can find it."""
    if (run_id := _run_id.get()) is None:
        return name
    caller = session.engine().identity().task_id
    return "-".join(filter(None, [name or f"train-{os.urandom(4).hex()}", caller, run_id]))


def groups_of_task(task_id: str) -> list[GroupInfo]:
    """Those of the runs whose `fit()` this task called."""
    return [group for group in session.engine().groups() if f"-{task_id}-" in group.spec.name]


@contextlib.contextmanager
def janitor(run_id: str) -> Iterator[None]:
    """Tag the groups that are made inside. A driver needs no actors, since its job ends with it."""
    identity = session.engine().identity()
    with contextlib.ExitStack() as undo:
        undo.callback(_run_id.reset, _run_id.set(run_id))
        if identity.task_id is not None or identity.actor_id is not None:
            # Found by name: Ray warns of a restartable actor that is given a handle.
            canary = _actor(_Canary, name=run_id, namespace=_NAMESPACE).remote()
            undo.callback(kill, canary)
            detached = _actor(_Janitor, lifetime="detached").remote(run_id)
            undo.callback(kill, detached)
            objects.get(detached.ready.remote())
        yield


def sweep(run_id: str) -> None:
    engine = session.engine()
    for group in engine.groups():
        if group.spec.name.endswith(run_id) and group.state != "REMOVED":
            engine.remove_group(group.group_id)


def _actor(cls: type, **options: Any) -> Any:
    restarting: dict[str, Any] = {"max_restarts": -1, "max_task_retries": -1}
    return remote(num_cpus=0, scheduling_strategy="DEFAULT", **restarting, **options)(cls)


class _Canary:
    def live(self) -> None:
        threading.Event().wait()


class _Janitor:
    def __init__(self, run_id: str) -> None:
        itself = get_runtime_context().current_actor
        threading.Thread(target=_outlive, args=(run_id, itself), daemon=True).start()

    def ready(self) -> None:
        pass


def _outlive(run_id: str, itself: ActorHandle[Any]) -> None:
    try:
        with contextlib.suppress(RayError, ValueError):  # Or it has died already.
            objects.get(get_actor(run_id, _NAMESPACE).live.remote())
        sweep(run_id)
    finally:
        kill(itself)
