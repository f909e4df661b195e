"""Runs an HTTP request in a replica, and sends back its reply."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from typing import Any

from starlette.responses import Response

from sunglint.serve._replica import http
from sunglint.serve._replica.served_call import ServedCall
from sunglint.serve._replica.user_code import UserCode, user_error
from sunglint.serve._routing import wire
from sunglint.serve._routing.http_messages import Headers, HttpCall, HttpPart
from sunglint.serve.exceptions import DeploymentUnavailableError

logger = logging.getLogger("sunglint.serve")


def admit(caller: wire.Connection, code: UserCode, request: Any) -> ServedCall[Any]:
    """The call for a request of `http_messages` that has been given a slot."""
    return ServedHttpCall(caller, code, request)


class ServedHttpCall(ServedCall[HttpCall]):
    __slots__ = ()

    async def run(self) -> None:
        code, call, stream = self.code, self.request, None
        try:
            method, request = code.method("__call__"), http.as_request(call)
            value = await code.call(method, (request,) if method.takes_arguments else (), {})
            if isinstance(value, Response):
                stream = ReplyStream(self)
                await value(request.scope, request.receive, stream.send)
                stream.finish()
            else:
                headers, body = http.render(value)
                wire.check_size(len(body), "The reply")
                self.caller.send(HttpPart(call.call_id, False, 200, headers, body), len(body))
        except BaseException as error:
            if not self.cancelled:
                failure = user_error(f"{code.name}.__call__", error)
                logger.error("Request %r to %r: %s", call.request_id, call.path, failure)
            if stream is not None and stream.begun:
                stream.finish()
            else:
                unavailable = isinstance(error, DeploymentUnavailableError)
                text = "Service Unavailable" if unavailable else "Internal Server Error"
                status = 503 if unavailable else 500
                self.caller.send(HttpPart(call.call_id, False, status, *http.render(text)))


class ReplyStream:
    """The ASGI `send` of a Starlette response.

    The call ends only with `finish`, because a response may run background work after its body,
    and that work holds the slot.
    """

    def __init__(self, call: ServedHttpCall) -> None:
        self.begun = False
        self._call = call
        self._call_id = call.request.call_id
        self._complete = False
        self._status = 0
        self._headers: Headers = []

    async def send(self, message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            self._status = int(message["status"])
            if not 200 <= self._status <= 599:
                raise ValueError(f"A response's status must be 200 to 599, not {self._status}.")
            self._headers = http.checked_headers(message.get("headers", ()))
            return
        body = bytes(message.get("body", b""))
        wire.check_size(len(body), "The reply")
        self.begun, self._complete = True, not message.get("more_body", False)
        part = HttpPart(self._call_id, True, self._status, self._headers, body, self._complete)
        self._status, self._headers = 0, []
        if self._complete:
            self._call.caller.send(part, len(body))
        else:
            await self._call.send_part(part, len(body))

    def finish(self) -> None:
        self._call.caller.send(HttpPart(self._call_id, False, 0, [], b"", self._complete))
