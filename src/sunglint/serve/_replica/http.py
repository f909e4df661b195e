"""HTTP inside a replica: the Starlette request that a handler gets, and the reply to its value."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import re
import uuid
from collections.abc import Iterable, Mapping, Set
from typing import Any

from starlette.requests import Request

from sunglint.serve._routing.http_messages import Headers, HttpCall

_HEADER_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9A-Za-z]+")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Body:
    """An ASGI `receive` over a body that has all arrived. It pickles, so a request does too."""

    __slots__ = ("_data", "_given")

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._given = False

    async def __call__(self) -> dict[str, Any]:
        if self._given:
            # When the client goes, the handler's task is cancelled.
            await asyncio.Event().wait()
        self._given = True
        return {"type": "http.request", "body": self._data, "more_body": False}

    def __reduce__(self) -> tuple[Any, ...]:
        return Body, (self._data,)


class WholeRequest(Request):
    async def is_disconnected(self) -> bool:
        # Starlette's own would take the body from `receive` and drop it.
        return False


def as_request(call: HttpCall) -> Request:
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": call.http_version,
        "method": call.method,
        "scheme": "http",
        "root_path": call.root_path,
        "path": call.path,
        "raw_path": call.raw_path,
        "query_string": call.query,
        "headers": call.headers,
        "client": call.client,
        "server": call.server,
    }
    return WholeRequest(scope, Body(call.body))


def render(value: Any) -> tuple[Headers, bytes]:
    """The headers and body for a handler's value that is not a Starlette response."""
    if isinstance(value, str):
        kind, body = b"text/plain; charset=utf-8", value.encode()
    elif value is None or isinstance(value, bytes):
        kind, body = b"text/plain", value or b""
    else:
        kind, body = b"application/json", _to_json(value).encode()
    return [(b"content-type", kind), (b"content-length", b"%d" % len(body))], body


def checked_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The server would meet a bad header by hanging up, with no reply and no word of which."""
    pairs = [(bytes(name), bytes(value)) for name, value in headers]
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
