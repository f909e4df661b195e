"""A replica's end of the request path: admits calls, and owns the slots that they hold."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterable
from time import monotonic
from typing import Any

from msgspec import msgpack

from sunglint.serve._autoscaling.meters import RunningMeter
from sunglint.serve._replica import http_calls
from sunglint.serve._replica.handle_calls import ServedHandleCall
from sunglint.serve._replica.served_call import ServedCall
from sunglint.serve._replica.user_code import UserCode
from sunglint.serve._routing import http_messages, wire
from sunglint.serve._routing.request_context import current_request
from sunglint.serve._routing.slots import Slots

_HANDSHAKE_S = 30.0
_OFFER_S = 1.0
"""How long a slot is held for a caller that does not answer, such as one in a debugger."""
_HOLD_S = 0.002
"""Replies share a write, but not for longer than this: the next call may block the loop."""


class ReplicaServer:
    def __init__(self, code: UserCode, limit: int, secret: bytes) -> None:
        self.code = code
        self.secret = secret
        self.slots: Slots[Caller] = Slots(limit, Caller.offer_slot)
        self.meter: RunningMeter | None = None
        self.running = 0
        self._callers: set[Caller] = set()
        self._models: frozenset[str] = frozenset()
        self._deserted = asyncio.Event()

    def accept(self) -> Caller:
        return Caller(self)

    def join(self, caller: Caller) -> None:
        self._callers.add(caller)
        caller.send_now(wire.Models(self._models))

    def set_limit(self, limit: int) -> None:
        """Calls that already run over a lowered limit go on."""
        self.slots.set_limit(limit)

    def count(self, change: int) -> None:
        self.running += change
        if self.meter:
            self.meter.set(self.running)

    def announce_models(self, model_ids: Iterable[str]) -> None:
        """Tell every caller which multiplexed models this replica holds or is loading."""
        # No caller can name an id that is not valid Unicode, and no frame can hold one.
        self._models = frozenset(each.encode(errors="replace").decode() for each in model_ids)
        for caller in self._callers:
            caller.send_now(wire.Models(self._models))  # The loader may block the loop.

    def forget(self, caller: Caller) -> None:
        self._callers.discard(caller)
        if not self._callers:
            self._deserted.set()

    async def deserted(self) -> None:
        """Wait until every caller has hung up, and its calls have ended."""
        while self._callers:
            self._deserted.clear()
            await self._deserted.wait()


class Caller(wire.Connection):
    """The connection from one router."""

    role, peer_role = b"replica", b"caller"
    decoder = msgpack.Decoder(list[wire.ToReplica | http_messages.ToReplica])

    def __init__(self, server: ReplicaServer) -> None:
        super().__init__(server.secret)
        self._server = server
        self._calls: dict[int, tuple[ServedCall[Any], asyncio.Task[None]]] = {}
        self._flush_by = 0.0
        self._written = asyncio.Event()
        self._written.set()
        self._timer = self.loop.call_later(_HANDSHAKE_S, self.close)

    def on_authenticated(self) -> None:
        self._timer.cancel()
        self._server.join(self)

    def on_messages(self, messages: list[wire.Message]) -> None:
        if self.closed:
            return
        slots, started = self._server.slots, []
        for message in messages:
            if isinstance(message, wire.Request):
                if slots.acquire(self):
                    started.append(message.call_id)
                    self._start(message)
                else:
                    self.send(wire.Refused(message.call_id))
            elif isinstance(message, wire.FollowUp):
                if running := self._calls.get(message.call_id):
                    running[0].on_message(message)
            elif isinstance(message, wire.Cancel):
                self._cancel(message.call_id)
            elif isinstance(message, wire.WantSlot):
                slots.want(self)
            else:
                slots.decline(self)
        if started:
            self._server.count(len(started))
            self.send_now(wire.Started(started))
            self._flush_by = monotonic() + _HOLD_S
            if self._transport is None or self._transport.is_closing():
                # The caller has hung up without hearing of the start, and sends these elsewhere.
                for call_id in started:
                    self._cancel(call_id)

    def on_closed(self) -> None:
        self._timer.cancel()
        self._server.slots.leave(self)
        self._written.set()
        for call_id in self._calls:
            self._cancel(call_id)
        if not self._calls:
            self._server.forget(self)

    def pause_writing(self) -> None:
        self._written.clear()

    def resume_writing(self) -> None:
        self._written.set()

    def offer_slot(self) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(_OFFER_S, self._server.slots.decline, self)
        # At once, since the next call may block the loop for as long as the offer lasts.
        self.send_now(wire.SlotOffered(self._server.slots.has_spare))

    def _start(self, request: wire.Request) -> None:
        if isinstance(request, wire.HandleCall):
            call: ServedCall[Any] = ServedHandleCall(self, self._server.code, request)
        else:
            call = http_calls.admit(self, self._server.code, request)
        self._calls[request.call_id] = call, self.loop.create_task(self._run(call))

    def _cancel(self, call_id: int) -> None:
        if (running := self._calls.get(call_id)) and not running[0].cancelled:
            call, task = running
            # Not at once: a task that is cancelled before its first step runs no `finally`.
            self.loop.call_soon(call.interrupt, task)
            call.context.cancel()

    async def _run(self, call: ServedCall[Any]) -> None:
        current_request.set(call.context)
        try:
            if not self._written.is_set():  # `Started` must outlive a crash in the user's code.
                with contextlib.suppress(asyncio.CancelledError):
                    await self._written.wait()
            if call.context.cancelled:
                self.send(wire.Dropped(call.request.call_id))
            else:
                await call.run()
        finally:
            del self._calls[call.request.call_id]
            self._server.slots.release()
            if not self._calls:
                self.flush()
                if self.closed:
                    self._server.forget(self)
            elif (now := monotonic()) > self._flush_by:
                self._flush_by = now + _HOLD_S
                self.flush()
            self._server.count(-1)
