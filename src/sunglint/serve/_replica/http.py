"""HTTP inside a replica: the request that a handler gets, and the reply to its value."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import math
import pathlib
import re
import uuid
from collections.abc import Iterable, Mapping, Set
from typing import Any

import anyio
from starlette.types import Message, Scope

from sunglint.serve._routing.http_messages import Headers, HttpCall

_HEADER_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Body:
    """An ASGI `receive` over a body that has all arrived. It pickles, so a request does too."""

    __slots__ = ("_data", "_end", "_given")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._given = False
        self._end: asyncio.Event | None = None

    async def __call__(self) -> Message:
        # `is_disconnected` peeks from a cancelled scope, and would drop the body if it got it.
        if not self._given and anyio.current_effective_deadline() != -math.inf:
            self._given = True
            return {"type": "http.request", "body": self._data, "more_body": False}
        self._end = self._end or asyncio.Event()
        await self._end.wait()
        return {"type": "http.disconnect"}

    def disconnect(self) -> None:
        self._end = self._end or asyncio.Event()
        self._end.set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self._data,)


def scope_of(call: HttpCall) -> Scope:
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": call.http_version,
        "method": call.method,
        "scheme": call.scheme,
        "root_path": call.root_path,
        "path": call.path,
        "raw_path": call.raw_path,
        "query_string": call.query,
        "headers": call.headers,
        "client": call.client,
        "server": call.server,
    }


def render(value: Any) -> tuple[Headers, bytes]:
    """The headers and body for a handler's value that is not a Starlette response."""
    if isinstance(value, str):
        kind, body = b"text/plain; charset=utf-8", value.encode()
    elif value is None or isinstance(value, bytes):
        kind, body = b"text/plain", value or b""
    else:
        kind, body = b"application/json", _to_json(value).encode()
    return [(b"content-type", kind), (b"content-length", b"%d" % len(body))], body


def render_item(item: Any) -> tuple[bytes, bytes]:
    """The content type and the bytes for one item of a generator."""
    if isinstance(item, str):
        return b"text/plain; charset=utf-8", item.encode()
    if isinstance(item, bytes):
        return b"text/plain", item
    return b"application/x-ndjson", _to_json(item).encode() + b"\n"


def checked_status(status: Any) -> int:
    if not 200 <= int(status) <= 599:
        raise ValueError(f"A response's status must be 200 to 599, not {status}.")
    return int(status)


def checked_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The server would meet a bad header by hanging up, with no reply and no word of which."""
    pairs = [(bytes(name).lower(), bytes(value)) for name, value in headers]
    for name, value in pairs:
        if not _HEADER_NAME.fullmatch(name) or _CONTROL_CHARACTER.search(value):
            raise ValueError(f"The response's header {name!r}: {value!r} is not valid in HTTP.")
    return pairs


def _to_json(value: Any) -> str:
    with contextlib.suppress(TypeError):
        return _encode(value)
    # The encoder asks about no key, and NumPy's integers are common ones.
    return _encode(_with_plain_keys(value))


def _with_plain_keys(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {_with_plain_keys(key): _with_plain_keys(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_with_plain_keys, value))
    return _with_plain_keys(_simplify(value))


def _simplify(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars, and tensors.
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    match value:
        case enum.Enum():
            return value.value
        case bytes():
            return value.decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            return value.total_seconds()
        case decimal.Decimal():
            return int(value) if value.is_finite() and value == int(value) else float(value)
        case uuid.UUID() | pathlib.PurePath() | Exception():
            return str(value)
        case Mapping():
            return dict(value)
        case Set():
            return list(value)
    if hasattr(value, "to_dict") and hasattr(value, "columns"):
        return value.to_dict(orient="records")
    raise TypeError(
        f"A handler's value holds a {type(value).__name__}, which cannot be sent as JSON. "
        "Convert it, or return a Starlette Response."
    )


_encode = json.JSONEncoder(separators=(",", ":"), default=_simplify).encode
