"""The messages that carry HTTP and WebSockets to a replica and back. Tags are 20 and up."""

from __future__ import annotations

from typing import Any

from sunglint.serve._routing.wire import FollowUp, Reply, Request

Headers = list[tuple[bytes, bytes]]

WEBSOCKET = "WS"
"""The method of a WebSocket's call."""


class HttpCall(Request, tag=20):
    method: str
    scheme: str
    http_version: str
    root_path: str
    path: str
    raw_path: bytes
    query: bytes
    headers: Headers
    client: tuple[str, int] | None
    server: tuple[str, int | None] | None
    body: bytes = b""
    subprotocols: tuple[str, ...] = ()


class HttpPart(Reply, tag=21):
    status: int
    """0 after the first part."""
    headers: Headers
    body: bytes
    complete: bool = True
    """The body ends here. A call that ends without this has broken off."""


class ClientLeft(FollowUp, tag=22):
    """For a request that asked not to be cancelled for it."""


class ToHandler(FollowUp, tag=23):
    """An ASGI event from a WebSocket's client."""

    event: dict[str, Any]


class ToClient(Reply, tag=24):
    """An ASGI event from a WebSocket's handler, which the replica has checked."""

    event: dict[str, Any]


class HandlerTook(Reply, tag=25):
    """`wire.Taken`, for the other direction of a WebSocket."""

    parts: int
    size: int


class Draining(FollowUp, tag=26):
    """The replica or the ingress is stopping, so a WebSocket should close when it is next idle."""


def event_size(event: Any) -> int:
    return len(event.get("bytes") or event.get("text") or event.get("body") or "")


ToReplica = HttpCall | ClientLeft | ToHandler | Draining
ToCaller = HttpPart | ToClient | HandlerTook
