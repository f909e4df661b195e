"""One request in the ingress, from its head to the last of its reply."""

from __future__ import annotations

import asyncio
import email.utils
import functools
import re
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

from starlette.types import Scope

from sunglint.serve._ingress.uploads import Uploads
from sunglint.serve._routing import wire
from sunglint.serve._routing.http_errors import CLIENT_LEFT, Answer, answer
from sunglint.serve._routing.http_messages import WEBSOCKET, ClientLeft, Headers, HttpCall
from sunglint.serve._routing.link import Call, next_call_id
from sunglint.serve._routing.request_context import new_request_id

_REQUEST_ID = b"x-request-id"
_OWN_HEADERS = (_REQUEST_ID, b"date")
_MODEL_IDS = (b"serve_multiplexed_model_id", b"serve-multiplexed-model-id")
_SESSION_IDS = (b"x-session-id", b"x_session_id")
_TIMEOUT = b"x-request-timeout-seconds"
_STAYS = b"x-request-disconnect-disabled"
_BODY_HEADERS = (b"content-length", b"transfer-encoding")
_READ = frozenset((_REQUEST_ID, _TIMEOUT, _STAYS, *_MODEL_IDS, *_SESSION_IDS, *_BODY_HEADERS))
_SAFE_ID = re.compile(rb"[-\w.:/+=@;,|{}]{1,200}")
"""A client's id goes into our headers and logs, so any other is replaced."""


class Exchange(Call):
    """Whatever ends a request early interrupts its task, wherever that is waiting."""

    request: HttpCall

    begun = False
    """The client has been sent a head."""
    status = CLIENT_LEFT
    interrupted: Answer | None = None
    body_bytes: int | None = 0
    """None if the body comes in chunks."""
    outlives_client = False
    client_left = False
    uploads: Uploads | None = None
    _arrival: asyncio.Future[None] | None = None

    def __init__(self, scope: Scope, timeout_s: float | None) -> None:
        self.timeout_s = timeout_s
        self.replies: deque[Any] = deque()
        self.task = asyncio.current_task()
        request = HttpCall(
            next_call_id(),
            "",
            "",
            "",
            "",
            scope.get("method", WEBSOCKET),
            scope["scheme"],
            scope["http_version"],
            "",
            scope["path"],
            scope["raw_path"],
            scope["query_string"],
            scope["headers"],
            scope["client"],
            scope["server"],
        )
        super().__init__(request, 0)
        for name, value in request.headers:
            if name in _READ:
                self._take_header(name, value)
        if not request.request_id:
            request.request_id = new_request_id()
            request.headers.append((_REQUEST_ID, request.request_id.encode()))

    def on_reply(self, reply: Any) -> None:
        self.replies.append(reply)
        if self._arrival is not None and not self._arrival.done():
            self._arrival.set_result(None)

    def on_error(self, error: Exception) -> None:
        self.on_reply(error)

    def on_queued(self) -> None:
        if self.uploads is not None:
            self.uploads.hold(self, self.size)

    def on_sent(self) -> None:
        if self.uploads is not None:
            self.uploads.release(self)
        if self.client_left and self.outlives_client:
            self.tell(ClientLeft(self.request.call_id))

    def on_client_lost(self) -> None:
        self.client_left = True
        if not self.outlives_client or self.begun:
            self.interrupt(CLIENT_LEFT)
        else:
            self.tell(ClientLeft(self.request.call_id))

    def interrupt(self, status: int, text: str = "") -> None:
        if self.interrupted is None and self.task is not None:
            self.interrupted = answer(status, text)
            self.task.cancel()

    def arrival(self) -> asyncio.Future[None]:
        """Done when `replies` next grows."""
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def tell(self, message: wire.FollowUp, size: int = 0) -> None:
        if self.link is not None:
            self.link.send(message, size)

    def head(self, status: int, headers: Iterable[Any]) -> Headers:
        """Note that the reply begins, and return its headers with ours."""
        self.begun, self.status = True, status
        kept = [each for each in headers if each[0] not in _OWN_HEADERS]
        kept += (_REQUEST_ID, self.request.request_id.encode()), _date(int(time.time()))
        return kept

    def _take_header(self, name: bytes, value: bytes) -> None:
        request = self.request
        if name == b"content-length":
            self.body_bytes = int(value)
        elif name == b"transfer-encoding":
            self.body_bytes = None
        elif name == _REQUEST_ID:
            if not request.request_id and _SAFE_ID.fullmatch(value):
                request.request_id = value.decode()
            else:
                request.headers = [each for each in request.headers if each != (name, value)]
        elif name in _MODEL_IDS:
            request.model_id = value.decode(errors="replace")
        elif name in _SESSION_IDS:
            request.session_id = value.decode(errors="replace")
        elif name == _STAYS:
            self.outlives_client = value == b"?1"
        else:
            self.timeout_s = _timeout_s(value, self.timeout_s)


def _timeout_s(text: bytes, default: float | None) -> float | None:
    """As in Ray, a number that is not positive lifts the limit, and other text is ignored."""
    try:
        return min(seconds, 1e8) if (seconds := float(text)) > 0 else None
    except ValueError:
        return default


@functools.lru_cache(maxsize=1)
def _date(second: int) -> tuple[bytes, bytes]:
    # The server would keep this header current with a timer, even when idle.
    return b"date", email.utils.formatdate(second, usegmt=True).encode()
