"""Frames of the embedded engine, the history feed and Serve's request sockets."""

import asyncio
import itertools
import socket
import struct

from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import DecodeError, msgpack

from sunglint.core.resources import node_spec
from sunglint.engines.embedded import wire as engine_wire
from sunglint.history import wire as history_wire
from sunglint.history.events import JobState, LibraryEvent, TaskDefinition
from sunglint.serve._routing import wire as serve_wire
from tests.fuzz.fuzzing import DEEP, fuzz, scalars, spliced, values

NESTED = b"\x91" * DEEP + b"\0"
NOT_UTF8 = b"\xa1\xff"
PIECES = st.binary(max_size=3) | st.sampled_from(
    [
        *(NESTED, NOT_UTF8, b"\xc1", b"\x81\x80\0", b"\xcf" + b"\xff" * 8),
        # Text, bytes, a list, a map and an extension that claim 2**32 - 1 items.
        *(bytes([code]) + b"\xff" * 4 for code in (0xDB, 0xC6, 0xDD, 0xDF, 0xC9)),
        b"\xc7\x0c\xff" + b"\0" * 4 + b"\x7f" * 8,  # A time after the year 9999.
    ]
)
CUTS = st.lists(st.integers(1, 40), min_size=1, max_size=4)

TO_NODE = [
    engine_wire.Join("version", 1, None),
    engine_wire.Submit(1, 2, engine_wire.Packed((3,), (b"pickle",)), (4, 5), 6),
    engine_wire.FindActor(1, "name", None),
    engine_wire.AddNode(2, node_spec(1, resources={"licence": 2}, labels={"zone": "a"})),
]
EVENTS = [
    TaskDefinition(1, "NORMAL_TASK", "f", "f", 1, {"CPU": 1.0}),
    JobState(1, 2.0, "RUNNING", 1.0, "python x.py", 9, "space"),
    LibraryEvent("train.report", "run", 0, 1.0, {"metrics": {"loss": [0.5]}}),
]
TO_REPLICA = [
    serve_wire.HandleCall(1, "id", "/", "", "", "method", False, b"pickle", [("key", b"x")]),
    serve_wire.Taken(1, 2, 3),
    serve_wire.WantSlot(),
]


def bodies(*messages):
    return spliced([msgpack.encode(each) for each in messages], PIECES) | st.binary(max_size=20)


def with_length(body):
    return struct.pack("<I", len(body)) + body


def chunks_of(data, cuts):
    sizes = itertools.cycle(cuts)
    while data:
        size = next(sizes)
        yield data[:size]
        data = data[size:]


@fuzz
@given(st.lists(st.lists(st.sampled_from(TO_NODE), max_size=3), max_size=3), CUTS)
def test_an_engines_frames_arrive_whole_however_the_stream_is_cut(frames, cuts):
    framing, received, rest = engine_wire.Framing(engine_wire.ToNode), [], []
    for chunk in chunks_of(b"".join(map(engine_wire.frame, frames)), cuts):
        messages, rest = framing.split([*rest, chunk])
        received += messages
    assert (received, rest) == ([each for frame in frames for each in frame], [])


@fuzz
@given(bodies(TO_NODE, TO_NODE[2:]), st.booleans())
@example(b"\x91\x94\x1f\x01" + NOT_UTF8 + b"\xc0", True)
@example(b"\x91\x93\x2a\x01" + NESTED, False)
def test_a_damaged_engine_frame_raises_only_the_error_that_the_node_survives(body, is_alone):
    unfinished = b"" if is_alone else b"\xff\xff\xff\xff\0"
    try:
        messages, rest = engine_wire.Framing(engine_wire.ToNode).split(
            [with_length(body) + unfinished]
        )
    except DecodeError:
        return
    assert all(isinstance(each, engine_wire.ToNode) for each in messages)
    assert b"".join(rest) == unfinished


@fuzz
@given(st.dictionaries(scalars, values | st.dictionaries(scalars, values, max_size=2)), CUTS)
def test_whatever_a_user_puts_in_an_event_spares_its_neighbours(fields, cuts):
    event = LibraryEvent("kind", "subject", 0, 1.0, fields)
    buffer, messages = bytearray(), []
    for chunk in chunks_of(history_wire.frame(history_wire.Batch([event, *EVENTS])), cuts):
        buffer += chunk
        for body in history_wire.take_frames(buffer):
            messages += history_wire.decode(body)
    batch, *dropped = messages
    assert (batch.events[-3:], buffer) == (EVENTS, b"")
    assert len(batch.events) + sum(each.others["invalid"] for each in dropped) == 4


@fuzz
@given(bodies(history_wire.Batch(EVENTS), history_wire.Dropped([(1, "FINISHED", 2)])))
@example(b"")
@example(b"\x92\x02\xa1x")
@example(b"\x92\x01\x91" + NESTED)
@example(msgpack.encode(history_wire.Batch(EVENTS)).replace(b"loss", b"l\xffss"))
def test_a_damaged_history_frame_is_counted_as_invalid_and_ends_no_reader(body):
    messages = history_wire.decode(body)
    assert messages
    assert all(isinstance(each, history_wire.Message) for each in messages)


class Replica(serve_wire.Connection):
    role, peer_role = b"replica", b"caller"
    decoder = msgpack.Decoder(list[serve_wire.ToReplica])

    def __init__(self):
        super().__init__(b"secret")
        self.heard = []
        self.ready, self.ended = asyncio.Event(), asyncio.Event()
        self.on_messages = self.heard.extend
        self.on_authenticated, self.on_closed = self.ready.set, self.ended.set


class Caller(Replica):
    role, peer_role = b"caller", b"replica"


def heard_from(chunks, *, knows_secret):
    """What a replica hears from a peer that sends `chunks` and hangs up."""

    async def converse():
        loop, failures = asyncio.get_running_loop(), []
        loop.set_exception_handler(lambda _, context: failures.append(context))
        ours, theirs = socket.socketpair()
        _, replica = await loop.create_connection(Replica, sock=ours)
        kind = Caller if knows_secret else asyncio.Protocol
        transport, peer = await loop.create_connection(kind, sock=theirs)
        if knows_secret:
            await peer.ready.wait()
        for chunk in chunks:
            if not transport.is_closing():
                transport.write(chunk)
            await asyncio.sleep(0)
        transport.close()
        await replica.ended.wait()
        assert (failures, replica.authenticated) == ([], knows_secret)
        return replica.heard

    return asyncio.run(asyncio.wait_for(converse(), 30))


@fuzz
@given(st.lists(st.sampled_from(TO_REPLICA), max_size=4), CUTS)
def test_a_replica_hears_every_message_however_the_stream_is_cut(messages, cuts):
    data = b"".join(map(serve_wire.frame, messages))
    assert heard_from(chunks_of(data, cuts), knows_secret=True) == messages
    assert serve_wire.unframe(data, Replica.decoder) == messages
    assert serve_wire.unframe(data + b"\xff" * cuts[0], Replica.decoder) == []


@fuzz
@given(st.binary(max_size=80), CUTS)
@example(b"\0" * 64, [64])
def test_a_replica_hears_nothing_from_a_peer_without_the_secret(opening, cuts):
    data = opening + serve_wire.frame(TO_REPLICA[0]) * 3
    assert heard_from(chunks_of(data, cuts), knows_secret=False) == []


@fuzz
@given(bodies(TO_REPLICA))
@example(b"\xc1")
@example(b"\x91\x92\x05" + NESTED)
def test_a_damaged_frame_ends_a_replicas_connection_and_what_came_before_is_heard(body):
    data = serve_wire.frame(TO_REPLICA[0]) + with_length(body)
    first, *others = heard_from([data], knows_secret=True)
    assert first == TO_REPLICA[0]
    assert serve_wire.unframe(with_length(body), Replica.decoder) == others
