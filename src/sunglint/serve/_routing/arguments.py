"""Starts a handle's call, once the responses and refs among its arguments have their values."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from sunglint.core import session
from sunglint.core.refs import ObjectRef
from sunglint.serve._routing import payloads, wire
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.payloads import Deposit
from sunglint.serve._routing.pending import Failure, PendingCall

Awaited = dict[int | str, PendingCall | ObjectRef[Any]]
"""By position or keyword."""


def submit(call: PendingCall, counted: Sequence[Any], awaited: Awaited) -> None:
    """`counted` is what was left out of the pickle of the other arguments."""
    client, request, deposits = call.client, call.request, []
    if counted:
        assert isinstance(request.arguments, bytes)
        deposits.append(client.locker.leave(request.arguments, counted))
        request.arguments = deposits[0].parcel
    if not awaited:
        client.submit(call.destination, call)
    client.loop.call_soon_threadsafe(spawn, _see_through(call, awaited, deposits))


async def _see_through(call: PendingCall, awaited: Awaited, deposits: list[Deposit]) -> None:
    client = call.client
    if awaited:
        try:
            await _fill(call, awaited, deposits)
        except Exception as error:
            call.on_error(error)
        awaited.clear()
        if not call.endings:
            client.submit(call.destination, call)
    while deposits and not call.has_news():
        await call.news()
    # A call that has failed may never have reached a replica, which would have taken them.
    if call.endings and isinstance(call.endings[0], Failure) and session.current is client.engine:
        with contextlib.suppress(Exception):  # The session is ending.
            for deposit in deposits:
                client.locker.drop(deposit)


async def _fill(call: PendingCall, awaited: Awaited, deposits: list[Deposit]) -> None:
    for key, source in awaited.items():
        if isinstance(source, ObjectRef):
            data, counted = payloads.pack(await source)
        else:
            while not source.endings:
                await source.news()
            if isinstance(ending := source.endings[0], Failure):
                return call.end(ending)
            data, counted = ending.data, await ending.counted if ending.counted else ()
        call.size += len(data)
        wire.check_size(call.size, "The arguments")
        if counted:
            deposits.append(call.client.locker.leave(data, counted))
        call.request.filled.append((key, deposits[-1].parcel if counted else data))
    return None
