"""Starts a handle's call, once the responses and refs among its arguments have their values."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from sunglint.core import session
from sunglint.core.refs import ObjectRef
from sunglint.serve._routing import payloads, wire
from sunglint.serve._routing.pending import Failure, PendingCall

Awaited = dict[int | str, PendingCall | ObjectRef[Any]]
"""By position or keyword."""


async def submit_when_ready(call: PendingCall, counted: Sequence[Any], awaited: Awaited) -> None:
    """`counted` is what was left out of the pickle of the other arguments."""
    request, client = call.request, call.client
    try:
        await _complete(call, counted, awaited)
    except Exception as error:
        call.on_error(error)
    if not call.endings:
        client.submit(call.destination, call)
    sent = [request.arguments, *(payload for _, payload in request.filled)]
    if keys := [payload.key for payload in sent if isinstance(payload, wire.Parcel)]:
        while not call.has_news():
            await call.news()
        failed = call.endings and isinstance(call.endings[0], Failure)
        if failed and session.current is client.engine:
            with contextlib.suppress(Exception):  # The locker has ended with Serve.
                client.locker.drop(keys)


async def _complete(call: PendingCall, counted: Sequence[Any], awaited: Awaited) -> None:
    request, locker = call.request, call.client.locker
    assert isinstance(request.arguments, bytes)
    request.arguments = await locker.wrap(request.arguments, counted)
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
        request.filled.append((key, await locker.wrap(data, counted)))
    return None
