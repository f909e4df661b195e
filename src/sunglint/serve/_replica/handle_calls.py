"""Runs a handle's call in a replica, and sends back its result or the items of its stream."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
from collections.abc import Sequence
from typing import Any

from sunglint.core import pickling
from sunglint.serve._replica.served_call import ServedCall
from sunglint.serve._replica.user_code import is_stream, user_error
from sunglint.serve._routing import client as _client
from sunglint.serve._routing import payloads, wire
from sunglint.serve.exceptions import RayServeException, RequestCancelledError


class ServedHandleCall(ServedCall[wire.HandleCall]):
    __slots__ = ()

    async def run(self) -> None:
        code, call = self.code, self.request
        started, status, fault = code.begin_call(), "OK", None
        try:
            data = call.arguments
            args, kwargs = pickle.loads(data) if isinstance(data, bytes) else await _open(data)
            for key, filling in call.filled:
                (kwargs if isinstance(key, str) else args)[key] = await _open(filling)
            value = await code.call(code.method(call.method), args, kwargs)
            if call.stream != is_stream(value):
                raise self._mismatch()
            if call.stream:
                await self._stream(value)
                self.caller.send(wire.Result(call.call_id, False, False, b""))
            else:
                data, counted = _pack(value)
                payload = await _locker().hand_in(data, counted) if counted else data
                self.caller.send(wire.Result(call.call_id, False, False, payload), len(data))
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                failure: Exception = RequestCancelledError(call.request_id)
                status = "CANCELLED"
            else:
                failure = user_error(f"{code.name}.{call.method}", error)
                status, fault = ("CANCELLED", None) if self.cancelled else ("ERROR", error)
            self.caller.send(wire.Result(call.call_id, False, True, pickling.dumps(failure)))
        finally:
            code.telemetry.ended(
                started, call.request_id, call.route, "CALL", call.method, status, fault
            )
            del fault  # Its traceback holds this frame.

    async def _stream(self, generator: Any) -> None:
        call_id = self.request.call_id
        async with contextlib.aclosing(self.code.iterate(generator, _pack)) as items:
            async for data, counted in items:
                if self.cancelled:  # The generator has swallowed the cancellation.
                    raise asyncio.CancelledError
                payload = await _locker().hand_in(data, counted) if counted else data
                await self.send_part(wire.Result(call_id, True, False, payload), len(data))

    def _mismatch(self) -> TypeError:
        name = f"{self.code.name}.{self.request.method}"
        if self.request.stream:
            return TypeError(f"{name} did not return a generator, so call it without stream=True.")
        return TypeError(f"{name} returned a generator. Call it with handle.options(stream=True).")


def _pack(value: Any) -> tuple[bytes, Sequence[Any]]:
    data, counted = payloads.pack(value)
    wire.check_size(len(data), "The result")
    return data, counted


async def _open(payload: wire.Payload) -> Any:
    if isinstance(payload, bytes):
        return pickle.loads(payload)
    return payloads.unpack(payload.data, await _locker().take(payload))


def _locker() -> payloads.Locker:
    if (client := _client.current()) is None:
        raise RayServeException("A call's refs cannot be delivered: Serve has stopped.")
    return client.locker
