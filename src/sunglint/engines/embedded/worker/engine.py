"""The engine as the code inside a worker sees it."""

from __future__ import annotations

import contextlib
import contextvars
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from msgspec.structs import replace

from sunglint.core.engine import ActorRef, Identity
from sunglint.engines.embedded import startup, wire
from sunglint.engines.embedded.client.connection import Condition
from sunglint.engines.embedded.client.engine import EmbeddedEngine
from sunglint.engines.embedded.client.refs import ActorHold

_BLOCKED_AFTER_S = 0.001
_NO_WAITS: frozenset[object] = frozenset()


class Call:
    """One attempt at a task, from its arrival to its report."""

    __slots__ = ("cancelled", "consumed", "definition", "interrupt", "on_consumed", "run", "waits")

    def __init__(self, run: wire.Run, definition: wire.Define) -> None:
        self.run = run
        self.definition = definition
        self.cancelled = False
        self.consumed = 0
        self.waits = _NO_WAITS
        self.interrupt: Callable[[], None] | None = None
        self.on_consumed: Callable[[], None] | None = None


class ActorExit(SystemExit):
    """Unwinds the method that called `exit_actor`."""


running: contextvars.ContextVar[Call | None] = contextvars.ContextVar("running", default=None)


class WorkerEngine(EmbeddedEngine):
    def __init__(self, channel: socket.socket, start: startup.WorkerStart) -> None:
        super().__init__(channel)
        self._start = start
        self._bounds = start.environment.within
        self.actor: wire.Become | None = None
        self.constructor: Call | None = None
        self.main_call: Call | None = None
        """What the main thread is running. Threads that a task starts act in its name."""
        self.exiting = False
        self._begin(start.welcome)

    def on(self, kind: type, handler: Callable[..., None]) -> None:
        self._handlers[kind] = handler

    def current_task_id(self) -> int:
        call = running.get() or self.main_call
        return 0 if call is None else call.run.task

    def block_until(self, condition: Condition, timeout: float | None) -> bool:
        if self.actor is not None or (timeout is not None and timeout <= _BLOCKED_AFTER_S):
            return super().block_until(condition, timeout)
        # Most waits are for a value that exists and is on its way: not worth another worker.
        if super().block_until(condition, _BLOCKED_AFTER_S):
            return True
        with self.blocked():
            return super().block_until(condition, timeout and timeout - _BLOCKED_AFTER_S)

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        """A task lends out its CPUs while it waits. An actor keeps them, as in Ray."""
        call, token = self.main_call, object()
        if self.actor is not None or call is None:
            yield
            return
        try:
            self._note_waits(call, token, waiting=True)
            yield
        finally:
            self._note_waits(call, token, waiting=False)

    def _note_waits(self, call: Call, token: object, *, waiting: bool) -> None:
        # Counted by call: a thread that an earlier task left waiting says nothing about this one.
        with self.connection.sending:
            before = call.waits
            call.waits = before | {token} if waiting else before - {token}
            if call is self.main_call and bool(before) != bool(call.waits):
                self.send(wire.Blocked(waiting))

    def identity(self) -> Identity:
        identity = replace(
            super().identity(), environment=self._start.environment, gpu_ids=self._start.gpu_ids
        )
        call = running.get() or self.main_call
        if call is not None:
            identity = replace(
                identity,
                task_id=wire.hex_id(call.run.task),
                task_name=call.definition.spec.name,
                function_name=call.definition.spec.function_name,
                cancelled=call.cancelled,
            )
        if placed := self.constructor or call:
            placement = placed.run.captured_in or placed.definition.spec.placement
            identity = replace(identity, placement=placement)
        if actor := self.actor:
            identity = replace(
                identity,
                actor_id=wire.hex_id(actor.actor),
                actor_name=actor.spec.name,
                actor_restarts=actor.restarts,
            )
        return identity

    def current_actor(self) -> tuple[ActorRef, bytes] | None:
        if self.actor is None:
            return None
        spec = self.actor.spec
        return ActorHold(self, self.actor.actor, None, spec.max_pending_calls), spec.interface

    def exit_actor(self) -> NoReturn:
        self.exiting = True
        self.send(wire.Exiting())
        raise ActorExit(0)

    def shutdown(self) -> None:
        """A worker's life is the node's to end."""

    def _on_end(self) -> None:
        # The fork server does this too, unless it was killed together with the node.
        if not self.connection.forked and threading.main_thread().is_alive():
            os.killpg(0, signal.SIGKILL)
