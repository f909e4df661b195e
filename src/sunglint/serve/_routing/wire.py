"""What a caller and a replica say to each other, and the authenticated connection that carries it.

Each side opens with a random challenge and then answers the other's with an HMAC under the
controller's secret. Nothing is decoded until that answer is right. After it, a frame is a 4-byte
length and a MessagePack list of messages from one turn of the loop.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import logging
import os
import struct
from typing import Any, ClassVar, cast

from msgspec import DecodeError, Struct, msgpack

logger = logging.getLogger("sunglint.serve")

MAX_PAYLOAD_BYTES = 2**31
WINDOW_PARTS = 64
WINDOW_BYTES = 2**20
"""A stream's producer waits while its reader is behind by this many parts, or bytes."""

_TOKEN = 32
_LENGTH = struct.Struct("<I")
_FLUSH_BYTES = 2**16
_FLUSH_MESSAGES = 16
"""The peer starts on these while the rest are made. With whole turns, each end idles in turn."""
_UNREADABLE = (DecodeError, UnicodeDecodeError, RecursionError)


class Message(Struct, array_like=True, gc=False):
    pass


class Request(Message):
    """Opens a call, which takes a slot."""

    call_id: int
    request_id: str
    route: str
    model_id: str
    session_id: str


class FollowUp(Message):
    """From the caller to a call that it has opened. It is dropped if the call holds no slot."""

    call_id: int


class Reply(Message):
    call_id: int
    more: bool
    """The call goes on, and keeps its slot."""


class Parcel(Message):
    """A pickle whose refs and actor handles wait in the locker, under `key`."""

    key: str
    data: bytes


Payload = bytes | Parcel


class HandleCall(Request, tag=1):
    method: str
    stream: bool
    arguments: Payload
    filled: list[tuple[int | str, Payload]]
    """Pickled values for the positions and keywords that held a response or a ref."""


class Cancel(Message, tag=3):
    call_id: int


class Taken(FollowUp, tag=4):
    """The reader of a stream has taken this many more parts, of `size` bytes in all."""

    parts: int
    size: int


class WantSlot(Message, tag=5):
    pass


class DeclineSlot(Message, tag=6):
    pass


class Started(Message, tag=7):
    """Sent before user code sees these calls, so any other call is safe to send elsewhere."""

    call_ids: list[int]


class Refused(Message, tag=8):
    """The replica is full. It will offer a slot when the caller's turn comes."""

    call_id: int


class SlotOffered(Message, tag=9):
    has_more: bool
    """Other slots are free too, so the caller need not ask for each."""


class Result(Reply, tag=10):
    """With `more`, an item of a stream."""

    failed: bool
    value: Payload


class Models(Message, tag=11):
    """The multiplexed models that the replica holds or is loading. Also its first word."""

    model_ids: frozenset[str]


class Dropped(Message, tag=12):
    """The call was cancelled before it ran, and its slot is free."""

    call_id: int


ToReplica = HandleCall | Cancel | Taken | WantSlot | DeclineSlot
ToCaller = Started | Refused | SlotOffered | Result | Models | Dropped


def _plain(value: Any) -> str | bytes:
    """msgspec refuses subclasses, such as NumPy's, and other calls share the frame."""
    return str.__str__(value) if isinstance(value, str) else memoryview(value).tobytes()


_encode = msgpack.Encoder(enc_hook=_plain).encode


def check_size(size: int, what: str) -> None:
    if size > MAX_PAYLOAD_BYTES:
        raise ValueError(f"{what} would take {size} bytes, and the limit is {MAX_PAYLOAD_BYTES}.")


def frame(message: Message) -> bytes:
    body = _encode((message,))
    return _LENGTH.pack(len(body)) + body


def unframe(data: bytes, decoder: msgpack.Decoder[Any]) -> list[Message]:
    """The messages in `data`, or none unless it is whole, sound frames."""
    messages, end = [], 0
    while end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        if end <= len(data):
            try:
                messages += decoder.decode(data[start:end])
            except _UNREADABLE:
                return []
    return messages if end == len(data) else []


class Connection(asyncio.Protocol):
    role: ClassVar[bytes]
    peer_role: ClassVar[bytes]
    decoder: ClassVar[msgpack.Decoder[Any]]

    def __init__(self, secret: bytes) -> None:
        self.loop = asyncio.get_running_loop()
        self.authenticated = False
        self.closed = False
        self._secret = secret
        self._flush_is_due = False
        self._challenge = os.urandom(_TOKEN)
        self._answered = False
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[Message] = []
        self._unsent_bytes = 0

    def on_authenticated(self) -> None:
        """The peer has proved that it knows the secret."""

    def on_messages(self, messages: list[Any]) -> None:
        raise NotImplementedError

    def on_closed(self) -> None:
        raise NotImplementedError

    def send(self, message: Message, size: int = 0) -> None:
        """Send a message by the end of this turn of the loop. `size` is that of its payload."""
        if not self._flush_is_due:
            self._flush_is_due = True
            self.loop.call_soon(self._end_turn)
        self._unsent.append(message)
        self._unsent_bytes += size
        if self._unsent_bytes > _FLUSH_BYTES or len(self._unsent) >= _FLUSH_MESSAGES:
            self.flush()

    def send_now(self, message: Message) -> None:
        self._unsent.append(message)
        self.flush()

    def flush(self) -> None:
        if not self._unsent:
            return
        messages, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if self._transport is not None and not self._transport.is_closing():
            body = _encode(messages)
            self._transport.writelines((_LENGTH.pack(len(body)), body))

    def close(self) -> None:
        """Hang up, without waiting for a peer that may never read again."""
        self.closed = True
        if self._transport is not None:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.closed:
            self._transport.abort()
            return
        # So that `pause_writing` means that some bytes have not reached the kernel.
        self._transport.set_write_buffer_limits(0)
        self._transport.write(self._challenge)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        if not self.authenticated and not self._shake_hands():
            return
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                return
            try:
                with memoryview(unread) as view:
                    messages = self.decoder.decode(view[_LENGTH.size : end])
            except _UNREADABLE as error:
                if not self.closed:
                    peer = self.peer_role.decode()
                    logger.error("Hanging up on a %s, whose frame is damaged: %s", peer, error)
                self.close()
                return
            del unread[:end]
            self.on_messages(messages)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        if self.authenticated and self._transport is not None:
            # A failed write ends the connection even while the peer's last words lie unread.
            with contextlib.suppress(OSError, ValueError, AttributeError):
                descriptor = self._transport.get_extra_info("socket").fileno()
                while data := os.read(descriptor, 2**18):
                    self.data_received(data)
        self._transport = None
        self.on_closed()

    def _end_turn(self) -> None:
        self._flush_is_due = False
        self.flush()

    def _shake_hands(self) -> bool:
        assert self._transport is not None
        unread = self._unread
        theirs = bytes(unread[:_TOKEN])
        if len(unread) >= _TOKEN and not self._answered:
            self._answered = True
            self._transport.write(self._proof(self.role, theirs, self._challenge))
        if len(unread) < 2 * _TOKEN:
            return False
        expected = self._proof(self.peer_role, self._challenge, theirs)
        if not hmac.compare_digest(unread[_TOKEN : 2 * _TOKEN], expected):
            self.close()
            return False
        del unread[: 2 * _TOKEN]
        self.authenticated = True
        self.on_authenticated()
        return True

    def _proof(self, role: bytes, challenge: bytes, own: bytes) -> bytes:
        # The role keeps one replica's answer from passing as a caller's at another.
        return hmac.digest(self._secret, role + challenge + own, "sha256")
