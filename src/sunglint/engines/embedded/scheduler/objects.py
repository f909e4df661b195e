"""The directory of objects, and the counting that frees them.

An entry is pinned once by each client that holds it, by each unfinished task that was given it,
and by each stored value that contains it. So a ref in flight is always pinned by its carrier.
"""

from __future__ import annotations

from collections.abc import Iterable

from sunglint.core.engine import ObjectInfo
from sunglint.engines.embedded import wire
from sunglint.engines.embedded.scheduler.model import Client, Entry, Job, Task
from sunglint.engines.embedded.scheduler.segments import KEEP_SPARE_S
from sunglint.engines.embedded.scheduler.state import State


def create(state: State, holder: Client, object_id: int, guards: object = None) -> Entry:
    entry = state.entries[object_id] = Entry(1, None, None, guards)
    holder.holds.add(object_id)
    return entry


def lost(object_id: int) -> wire.Failure:
    return wire.Failure(
        "ObjectLostError",
        f"The object {wire.hex_id(object_id)} has been freed. A ref that is pickled by hand "
        "is only good while the process that pickled it lives.",
    )


def contents(value: wire.Value | None) -> tuple[int, ...]:
    if value is None or isinstance(value, bytes):
        return ()
    return contents(value.cause) if isinstance(value, wire.Failure) else value.refs


def pin(state: State, ids: Iterable[int]) -> None:
    for object_id in ids:
        if entry := state.entries.get(object_id):
            entry.pins += 1


def unpin(state: State, ids: Iterable[int]) -> None:
    entries = state.entries
    pending = list(ids)
    for object_id in pending:
        entry = entries.get(object_id)
        if entry is None:
            continue
        entry.pins -= 1
        if entry.pins:
            continue
        del entries[object_id]
        if entry.guards is not None:
            state.unguarded.append(entry.guards)
            entry.guards = None
        value = entry.value
        if value is None or type(value) is bytes:
            continue
        pending += contents(value)
        if isinstance(value, wire.Packed):
            if value.segment:
                _free_segment(state, value.segment)
        elif isinstance(value, wire.Raised) and (job := state.unseen_errors.pop(object_id, None)):
            report_unhandled(state, job, value)


def resolve(state: State, object_id: int, value: wire.Value, recipient: Client | None) -> bool:
    """Give an object its value, and tell whoever waits. Return False if nobody wants it."""
    entry = state.entries.get(object_id)
    if entry is None:
        discard(state, value)
        return False
    entry.value = value
    if type(value) is not bytes:
        pin(state, contents(value))
    if recipient is not None and object_id in recipient.holds:
        state.outbox[recipient.id].append(wire.Ready(object_id, value))
    if entry.waiters:
        for waiter in entry.waiters:
            if isinstance(waiter, Task):
                waiter.missing -= 1
                if not waiter.missing or isinstance(value, wire.Error):
                    state.unblocked.append(waiter)
            elif object_id in waiter.holds:
                state.outbox[waiter.id].append(wire.Ready(object_id, value))
        entry.waiters = None
    return True


def add_waiter(entry: Entry, waiter: Client | Task) -> None:
    if entry.waiters is None:
        entry.waiters = [waiter]
    else:
        entry.waiters.append(waiter)


def accept(writer: Client, value: wire.Data) -> None:
    """The value's segment now belongs to the value, and no longer goes with its writer."""
    if isinstance(value, wire.Packed) and value.segment:
        writer.segments.discard(value.segment)


def discard(state: State, value: wire.Value) -> None:
    if isinstance(value, wire.Packed) and value.segment:
        _free_segment(state, value.segment)


def report_unhandled(state: State, job: Job, error: wire.Raised) -> None:
    # Once for each place that raises, or a failing loop would bury everything else.
    place = next((x for x in reversed(error.text.splitlines()) if x.startswith("  File ")), "")
    if not job.ended and (job.id, place) not in state.reported_errors:
        state.reported_errors.add((job.id, place))
        text = f"Unhandled error (nothing read it; repeats are not shown): {error.text}"
        state.outbox[job.id].append(wire.Notice(text, unhandled_error=True))


def on_put(state: State, client: Client, message: wire.Put) -> None:
    create(state, client, message.id)
    accept(client, message.value)
    resolve(state, message.id, message.value, None)


def on_watch(state: State, client: Client, message: wire.Watch) -> None:
    for object_id in message.ids:
        entry = state.entries.get(object_id)
        if entry is None:
            state.outbox[client.id].append(wire.Ready(object_id, lost(object_id)))
        elif entry.value is not None:
            state.outbox[client.id].append(wire.Ready(object_id, entry.value))
        else:
            add_waiter(entry, client)


def on_counts(state: State, client: Client, message: wire.Counts) -> None:
    holds = client.holds
    for object_id in message.held:
        if object_id not in holds and (entry := state.entries.get(object_id)):
            holds.add(object_id)
            entry.pins += 1
    for object_id in message.errors_seen:
        state.unseen_errors.pop(object_id, None)
    if message.inherited:
        _forbid_reuse(state, message.inherited)
    if message.released:
        released = holds.intersection(message.released)
        holds -= released
        unpin(state, released)


def on_allocate(state: State, client: Client, request: wire.Allocate) -> None:
    path = state.segments.allocate(request.size, request.spill_above)
    client.segments.add(path)
    state.reply(client, request, path)


def on_abandon(state: State, client: Client, message: wire.Abandon) -> None:
    if message.segment in client.segments:
        client.segments.remove(message.segment)
        state.segments.forbid_reuse(message.segment)
        _free_segment(state, message.segment)


def describe(state: State) -> list[ObjectInfo]:
    infos = []
    for object_id, entry in state.entries.items():
        value = entry.value
        if isinstance(value, wire.Packed) and value.segment:
            size = sum(length for _, length, _ in value.spans)
            place = "disk" if state.segments.is_on_disk(value.segment) else "shared memory"
        elif isinstance(value, wire.Data):
            size = len(value) if isinstance(value, bytes) else sum(map(len, value.parts))
            place = "inline"
        else:
            continue
        infos.append(ObjectInfo(wire.hex_id(object_id), size, place, entry.pins))
    return infos


def drop_client(state: State, client: Client) -> None:
    """Release all that a process held. It, or a child that it forked, may still have views."""
    holds, client.holds = client.holds, set()
    _forbid_reuse(state, holds)
    unpin(state, holds)
    for path in list(client.segments):
        on_abandon(state, client, wire.Abandon(path))


def _forbid_reuse(state: State, ids: Iterable[int]) -> None:
    for entry in map(state.entries.get, ids):
        if entry and isinstance(entry.value, wire.Packed) and entry.value.segment:
            state.segments.forbid_reuse(entry.value.segment)


def _free_segment(state: State, path: str) -> None:
    state.segments.free(path, state.now)
    state.ensure(KEEP_SPARE_S, _trim_spares)


def _trim_spares(state: State) -> None:
    if state.segments.trim(state.now):
        state.ensure(KEEP_SPARE_S, _trim_spares)
