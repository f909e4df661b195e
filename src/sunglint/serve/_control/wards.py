"""Serve's actors: how they start, and how they outlive the controller's restarts but not its end.

A ward is detached, so that traffic goes on while the controller restarts, and named, so that the
controller finds it again. It leaves a call pending on the controller, which the engine repeats
after a restart. If that call ends, nobody is left to stop the ward, so it exits by itself.
"""

from __future__ import annotations

import asyncio
import functools
import os
from concurrent.futures import Future
from typing import Any

from sunglint.core.actor_class import ActorClass
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.engine import Engine
from sunglint.core.options import Kind, Options
from sunglint.exceptions import ActorDiedError, OwnerDiedError, RaySystemError

NAMESPACE = "sunglint.serve"
SESSION_ENDING = (OwnerDiedError, RaySystemError)
"""How a pending call fails when nothing is left to replace its actor for."""

PRELOAD = tuple(
    f"sunglint.serve.{name}"
    for name in ("_control.controller", "_control.ingress_actor", "_replica.actor")
)


@functools.cache
def actor_class(cls: type) -> ActorClass[Any]:
    shared = {"num_cpus": 0, "enable_task_events": False, "_preload": PRELOAD}
    return ActorClass(cls, Options().updated(Kind.ACTOR, shared))


def end_with(controller: ActorHandle[Any], name: str) -> None:
    """Make this process the ward of that name."""

    def on_end(call: Future[Any]) -> None:
        if not call.cancelled() and isinstance(call.exception(), ActorDiedError | None):
            os._exit(0)

    controller.until_released.remote(name).future().add_done_callback(on_end)


class Wards:
    """The controller's side."""

    def __init__(self, engine: Engine) -> None:
        own = engine.current_actor()
        assert own is not None
        self._engine = engine
        self._controller: ActorHandle[Any] = ActorHandle(*own)
        self._prefix = f"{own[0].hex()}:"
        self._wards: dict[str, tuple[ActorHandle[Any], asyncio.Event]] = {}

    def start(self, cls: type, name: str, **options: Any) -> ActorHandle[Any]:
        """The constructor is given the controller and `name`, which it passes to `end_with`."""
        named = {"name": self._prefix + name, "namespace": NAMESPACE, "lifetime": "detached"}
        actor = actor_class(cls).options(**options, **named).remote(self._controller, name)
        self._wards[name] = actor, asyncio.Event()
        return actor

    def recover(self, name: str) -> None:
        """Take back a ward from before the restart, if it is still alive."""
        try:
            found = self._engine.find_actor(self._prefix + name, NAMESPACE)
        except ValueError:
            return  # The controller died while it was making this one, which will be released.
        if found is not None:
            self._wards[name] = ActorHandle(*found), asyncio.Event()

    def get(self, name: str) -> ActorHandle[Any] | None:
        return self._wards[name][0] if name in self._wards else None

    def end(self, name: str) -> None:
        if name in self._wards:
            actor, released = self._wards.pop(name)
            kill(actor)
            released.set()

    async def until_released(self, name: str) -> None:
        if name in self._wards:
            await self._wards[name][1].wait()
