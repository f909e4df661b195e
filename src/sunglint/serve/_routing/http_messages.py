"""The messages that carry an HTTP request to a replica, and its reply back. Tags are 20 and up."""

from __future__ import annotations

from sunglint.serve._routing.wire import Reply, Request

Headers = list[tuple[bytes, bytes]]


class HttpCall(Request, tag=20):
    method: str
    http_version: str
    root_path: str
    path: str
    raw_path: bytes
    query: bytes
    headers: Headers
    client: tuple[str, int] | None
    server: tuple[str, int | None] | None
    body: bytes


class HttpPart(Reply, tag=21):
    status: int
    """0 after the first part."""
    headers: Headers
    body: bytes
    complete: bool = True
    """The body ends here. A call that ends without this has broken off."""


ToReplica = HttpCall
ToCaller = HttpPart
