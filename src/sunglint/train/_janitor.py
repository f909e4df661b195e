"""Removes a run's placement groups if the task or actor that called `fit()` is killed.

Actors die with the process that made them, but a placement group lasts as long as the job. So a
detached actor waits for an ordinary one to die, and then removes the groups with the run's tag.
"""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
from collections.abc import Iterator
from typing import Any

from sunglint.core import objects, session
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.context import get_runtime_context
from sunglint.core.decorator import remote
from sunglint.exceptions import RayError

_tag: contextvars.ContextVar[str | None] = contextvars.ContextVar("train_group_tag", default=None)


def tagged(name: str) -> str:
    """The name to give a placement group, so that the run's janitor can find it."""
    tag = _tag.get()
    return name if tag is None else f"{name or os.urandom(4).hex()}{tag}"


@contextlib.contextmanager
def janitor(run_id: str) -> Iterator[None]:
    """Does nothing in a driver, whose end is the end of its job."""
    identity = session.engine().identity()
    if identity.task_id is None and identity.actor_id is None:
        yield
        return
    tag = f"-train-{run_id}"
    with contextlib.ExitStack() as undo:
        canary = _actor(_Canary).remote()
        undo.callback(kill, canary)
        detached = _actor(_Janitor, lifetime="detached").remote(canary, tag)
        undo.callback(kill, detached)
        objects.get(detached.ready.remote())
        undo.callback(_tag.reset, _tag.set(tag))
        yield


def _actor(cls: type, **options: Any) -> Any:
    return remote(num_cpus=0, scheduling_strategy="DEFAULT", **options)(cls)


class _Canary:
    def live(self) -> None:
        threading.Event().wait()


class _Janitor:
    def __init__(self, canary: ActorHandle[Any], tag: str) -> None:
        itself = get_runtime_context().current_actor
        threading.Thread(target=_sweep, args=(canary, tag, itself), daemon=True).start()

    def ready(self) -> None:
        pass


def _sweep(canary: ActorHandle[Any], tag: str, itself: ActorHandle[Any]) -> None:
    try:
        with contextlib.suppress(RayError):
            objects.get(canary.live.remote())
        engine = session.engine()
        for group in engine.groups():
            if group.spec.name.endswith(tag) and group.state != "REMOVED":
                engine.remove_group(group.group_id)
    finally:
        kill(itself)
