"""The messages between the node process and its clients, and their framing.

A frame is a 4-byte length and a MessagePack list of messages. An id is the number of the client
that minted it, shifted left, plus that client's counter. A task's results take the ids from the
task's own upwards, and an actor has the id of its constructor's task.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Struct, msgpack

from sunglint.core.specs import ActorSpec, Environment, GroupSpec, NodeSpec, Placement, TaskSpec

COUNTER_BITS = 40
TICKET = struct.Struct("<Q")
"""A task worker must take a task's ticket from a pipe before it starts the task. So the node can
take back what has not started by emptying the pipe, however stuck the worker is."""

TASK_MARK = b"\0\x1bsunglint\0"
"""In a worker's output, this and eight bytes say which task writes what follows."""

ALL_CONSUMED = 2**62

_LENGTH = struct.Struct("<I")
M = TypeVar("M")


def hex_id(number: int) -> str:
    return f"{number:016x}"


def version_line(sunglint: str, python: tuple[int, int]) -> str:
    """What a driver and a session must have in common, to load each other's pickles."""
    return f"Sunglint {sunglint} on Python {python[0]}.{python[1]}"


class Message(Struct, array_like=True, gc=False, tag=True):
    pass


# Values. Plain `bytes` are a pickle with no buffers and no refs.


class Packed(Message, tag=1):
    """A pickle and its buffers: in `parts`, or at the `spans` of the file `segment`."""

    refs: tuple[int, ...] = ()
    parts: tuple[bytes, ...] = ()
    segment: str | None = None
    spans: tuple[tuple[int, int, bool], ...] = ()
    """The offset, length and writability of each part."""


class Raised(Message, tag=2):
    """A pickled RayTaskError."""

    refs: tuple[int, ...]
    data: bytes
    text: str


class Failure(Message, tag=3):
    """An error that the node found. `kind` names a class in `sunglint.exceptions`."""

    kind: str
    text: str
    cause: Raised | Failure | None = None
    subject: int = 0
    """The task or actor that the error is about."""
    preempted: bool = False


Data = bytes | Packed
Error = Raised | Failure
Value = bytes | Packed | Raised | Failure


class JobContext(Struct, frozen=True):
    """What a driver's workers take over from it."""

    entrypoint: str
    cwd: bytes
    sys_path: tuple[bytes, ...]
    namespace: str
    environment: Environment
    log_to_driver: bool


# From any client.


class Join(Message, tag=10):
    """A client's first message. One without a job only manages the session."""

    version: str
    pid: int
    job: JobContext | None


class Counts(Message, tag=11):
    """Changes in what a client holds. It precedes whatever message it travels with."""

    held: list[int]
    released: list[int]
    errors_seen: list[int]
    inherited: list[int]
    """Objects that were mapped when the client forked: their files must not be reused."""


class Define(Message, tag=12):
    """Name a spec, and the object that holds its code. A definition is counted like an object."""

    id: int
    spec: TaskSpec
    code_id: int = 0
    code_key: bytes = b""


class Submit(Message, tag=13):
    id: int
    definition: int
    args: Data | None
    """None if the arguments are large: then they are the last dependency."""
    dependencies: tuple[int, ...]
    parent: int
    actor: int = 0


class Put(Message, tag=14):
    id: int
    value: Data


class Watch(Message, tag=15):
    """Send these values when they exist. A task's caller gets its results unasked."""

    ids: list[int]


class Cancel(Message, tag=16):
    task: int
    recursive: bool = False


class Consumed(Message, tag=17):
    task: int
    count: int


class Kill(Message, tag=18):
    actor: int
    no_restart: bool


class Abandon(Message, tag=19):
    """Give back a segment that was allocated and will not be used."""

    segment: str


class AwaitGroup(Message, tag=20):
    id: int
    group: int
    value: bytes


class AwaitNodes(Message, tag=21):
    id: int


class AwaitOwnEnd(Message, tag=70):
    id: int


class Record(Message, tag=22):
    events: bytes
    """A list of history events, encoded."""


class Request(Message):
    """Gets one `Reply` with the same number."""

    number: int


class CreateActor(Request, tag=30):
    """Only a named actor's creation is answered."""

    constructor: Submit
    spec: ActorSpec


class FindActor(Request, tag=31):
    name: str
    namespace: str | None


class ListActorNames(Request, tag=32):
    pass


class Allocate(Request, tag=33):
    size: int
    spill_above: int | None
    """It goes on disk if shared memory would then hold more than this, or than its budget."""


class CreateGroup(Request, tag=34):
    id: int
    spec: GroupSpec


class RemoveGroup(Request, tag=35):
    id: int


class ListGroups(Request, tag=36):
    id: int | None = None
    name: str | None = None


class ListNodes(Request, tag=37):
    pass


class AddNode(Request, tag=38):
    spec: NodeSpec


class RemoveNode(Request, tag=39):
    """With `notice_s`, the node drains for that long first."""

    id: int
    notice_s: float | None = None


class ListPending(Request, tag=40):
    pass


class SyncHistory(Request, tag=41):
    pass


class Ping(Request, tag=42):
    pass


class ListObjects(Request, tag=44):
    pass


class ForceCancel(Request, tag=46):
    """A request, because it is refused for an actor's call."""

    task: int
    recursive: bool


class CountEvents(Request, tag=45):
    pass


class Leave(Request, tag=43):
    """End this client's job; with `stop`, the whole session."""

    error: str | None = None
    stop: bool = False


# From workers.


class Started(Message, tag=50):
    pass


class Finished(Message, tag=51):
    task: int
    values: list[Data]
    started_at: float
    ended_at: float
    error: Error | None = None
    retryable: bool = False


class Yielded(Message, tag=52):
    """Also what the node passes on to the task's caller."""

    task: int
    index: int
    id: int
    value: Data


class Blocked(Message, tag=53):
    blocked: bool


class Exiting(Message, tag=54):
    """The actor called `exit_actor`."""


# From the node.


class Welcome(Message, tag=60):
    client: int
    job: int
    node: int
    session_name: str
    session_dir: str
    address: str
    metrics_url: str | None
    can_grow: bool
    context: JobContext | None


class Ready(Message, tag=61):
    id: int
    value: Value


class Reply(Message, tag=62):
    number: int
    answer: Any = None
    failure: Failure | None = None


class Output(Message, tag=63):
    """Lines from a worker."""

    source: str
    is_stderr: bool
    data: bytes


class Notice(Message, tag=64):
    """A warning for the user."""

    text: str
    unhandled_error: bool = False


class Closing(Message, tag=65):
    reason: str


class Run(Message, tag=66):
    task: int
    definition: int
    args: Data | None
    dependencies: tuple[int, ...]
    values: tuple[Data, ...]
    ticket: int
    captured_in: Placement | None = None
    """The task's placement, where a parent's group has changed it from the definition's."""


class Become(Message, tag=67):
    """This worker is an actor. The next `Run` is its constructor."""

    actor: int
    spec: ActorSpec
    restarts: int


class Forget(Message, tag=68):
    """A definition, or the object that held some code, has been freed."""

    id: int


class Exit(Message, tag=69):
    pass


ToNode = (
    Join
    | Counts
    | Define
    | Submit
    | Put
    | Watch
    | Cancel
    | Consumed
    | Kill
    | Abandon
    | AwaitGroup
    | AwaitNodes
    | AwaitOwnEnd
    | Record
    | CreateActor
    | FindActor
    | ListActorNames
    | Allocate
    | CreateGroup
    | RemoveGroup
    | ListGroups
    | ListNodes
    | AddNode
    | RemoveNode
    | ListPending
    | SyncHistory
    | Ping
    | ForceCancel
    | ListObjects
    | CountEvents
    | Leave
    | Started
    | Finished
    | Yielded
    | Blocked
    | Exiting
)

FromNode = (
    Welcome
    | Ready
    | Reply
    | Output
    | Notice
    | Closing
    | Define
    | Run
    | Become
    | Cancel
    | Consumed
    | Yielded
    | Forget
    | Exit
)

_encode = msgpack.Encoder().encode


def frame(messages: Sequence[Struct]) -> bytes:
    body = _encode(messages)
    return _LENGTH.pack(len(body)) + body


def check(message: Message) -> None:
    """Types are only checked on decoding. Do that here, where the caller can be told."""
    try:
        msgpack.decode(_encode(message), type=type(message))
    except DecodeError as error:
        raise TypeError(f"An argument of this call has the wrong type: {error}") from None


class Framing(Generic[M]):
    """Splits a byte stream into messages. It keeps no state, so it is thread-safe."""

    def __init__(self, message_type: Any) -> None:
        self._decode_frame = msgpack.Decoder(list[message_type]).decode

    def split(self, chunks: list[bytes]) -> tuple[list[M], list[bytes]]:
        """Return the messages of all whole frames, and the chunks that are left over.

        A damaged frame raises DecodeError.
        """
        data = chunks[0]
        if len(chunks) == 1:
            if len(data) - 4 == int.from_bytes(data[:4], "little"):
                return self._decode(data[4:]), []
        else:
            # Joining on every read would make one long frame cost quadratic time.
            if len(data) >= 4 and sum(map(len, chunks)) < 4 + _LENGTH.unpack_from(data)[0]:
                return [], chunks
            data = b"".join(chunks)
        messages: list[M] = []
        start, size = 0, len(data)
        while start + 4 <= size:
            end = start + 4 + _LENGTH.unpack_from(data, start)[0]
            if end > size:
                break
            messages += self._decode(data[start + 4 : end])
            start = end
        return messages, [data[start:]] if start < size else []

    def _decode(self, body: bytes) -> list[M]:
        try:
            return self._decode_frame(body)
        except (UnicodeDecodeError, RecursionError) as error:
            raise DecodeError(str(error)) from None
