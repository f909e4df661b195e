"""What follows a request from the ingress through every handle call that it causes."""

from __future__ import annotations

import os
from contextvars import ContextVar
from typing import Protocol

from msgspec import Struct


class Cancellable(Protocol):
    def cancel(self) -> object: ...


class RequestContext(Struct):
    request_id: str = ""
    route: str = ""
    multiplexed_model_id: str = ""
    session_id: str = ""
    cancelled: bool = False
    calls: set[Cancellable] = set()
    """The unfinished handle calls that the request has started."""

    def cancel(self) -> None:
        self.cancelled = True
        for call in self.calls.copy():
            call.cancel()


current_request: ContextVar[RequestContext | None] = ContextVar("serve_request", default=None)


def new_request_id() -> str:
    """A version 4 UUID, in a third of the time that `uuid` takes."""
    text = os.urandom(16).hex()
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}"
