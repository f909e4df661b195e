"""The frames between a feed and its reader, which is the writer or the metrics endpoint.

A frame is a length and one MessagePack message.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from sunglint.history.events import Event, Id

_LENGTH = struct.Struct("<Q")
_DEEPEST = 12
UNREADABLE = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)
"""What decoding events can raise, since their fields may hold any value."""


class Batch(Struct, array_like=True, tag=1):
    events: list[Event]


class Sync(Struct, array_like=True, tag=2):
    token: int


class Dropped(Struct, array_like=True, tag=3):
    """What is left of events that did not fit in a buffer."""

    ended: list[tuple[Id, str, int]] = []
    """The definition, last state and number of the attempts that were dropped."""
    stale: list[tuple[Id, int]] = []
    """Those among them that the reader may hold as open."""
    others: dict[str, int] = {}
    """By "logs", "library_events", "metrics" or "invalid"."""


class End(Struct, array_like=True, tag=4):
    """The engine is stopping in good order. A channel that ends without this was killed."""


class Reply(Struct, array_like=True):
    synced: list[int]
    stored: int = 0
    dropped: int = 0
    """Both count events since the start."""
    warning: str | None = None


Message = Batch | Sync | Dropped | End

_encoder = msgspec.msgpack.Encoder(enc_hook=lambda value: _plain(value))
_decoder = msgspec.msgpack.Decoder(Message)


def frame(message: Message | Reply) -> bytes:
    body = encode(message)
    return _LENGTH.pack(len(body)) + body


def encode(value: Any) -> bytes:
    """MessagePack for events, whatever users have put in them."""
    try:
        return _encoder.encode(value)
    except (UnicodeEncodeError, OverflowError, RecursionError):
        return _encoder.encode(_encodable(value))


def take_frames(buffer: bytearray) -> list[bytes]:
    """Remove the whole frames from the start of `buffer`, and return their bodies."""
    bodies, start = [], 0
    with memoryview(buffer) as view:
        while len(view) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(view, start)[0]
            if end > len(view):
                break
            bodies.append(bytes(view[start + _LENGTH.size : end]))
            start = end
    del buffer[:start]
    return bodies


def decode(body: bytes) -> Sequence[Message]:
    """Decode one frame. A malformed event is dropped, and its batch is not.

    A frame that cannot be taken apart counts as one such event.
    """
    try:
        return (_decoder.decode(body),)
    except UNREADABLE:
        try:
            parts = msgspec.msgpack.decode(body, type=tuple[int, list[msgspec.Raw]])[1]
        except UNREADABLE:
            return (Dropped(others={"invalid": 1}),)
    events: list[Event] = []
    decoder = msgspec.msgpack.Decoder(Event)
    for part in parts:
        with contextlib.suppress(*UNREADABLE):
            events.append(decoder.decode(part))
    return Batch(events), Dropped(others={"invalid": len(parts) - len(events)})


def _plain(value: Any) -> Any:
    # NumPy's scalars and arrays are the usual strangers among a library's fields.
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _encodable(value: Any, depth: int = 0) -> Any:
    """Rewrite what MessagePack cannot hold: lone surrogates, huge integers and cycles."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    if isinstance(value, Struct):
        tag = value.__struct_config__.tag
        value = [*([] if tag is None else [tag]), *msgspec.structs.astuple(value)]
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return value
    if depth == _DEEPEST:
        return "..."
    if isinstance(value, dict):
        return dict(_encodable(item, depth) for item in value.items())
    return tuple(_encodable(each, depth + 1) for each in value)
