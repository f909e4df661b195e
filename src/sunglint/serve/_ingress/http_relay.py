"""Moves an HTTP request's body in from its client, and its reply back out."""

from __future__ import annotations

import asyncio
import contextlib

from starlette.types import Receive, Send

from sunglint.serve._definition.settings import HTTPOptions
from sunglint.serve._ingress.connection import LINGER_S, HttpConnection
from sunglint.serve._ingress.exchange import Exchange
from sunglint.serve._ingress.uploads import Uploads
from sunglint.serve._routing import wire
from sunglint.serve._routing.http_errors import Answer, answer
from sunglint.serve._routing.http_messages import HttpPart

_HASTE = 100
"""How many times the least rate an upload must keep while others wait for it."""


class Refusal(Exception):
    """Ends a request with an answer of the ingress's own."""

    def __init__(self, answer: Answer) -> None:
        self.answer = answer


class BrokenOff(Exception):
    """The request's body or the reply's has stopped short, and there is nothing to add."""


def check_length(size: int, options: HTTPOptions) -> None:
    if size > options.max_request_body_bytes:
        text = (
            f"The request's body is over the limit of {options.max_request_body_bytes} bytes, "
            "which is set by max_request_body_bytes in http_options."
        )
        raise Refusal(answer(413, text))


async def read_body(
    exchange: Exchange, receive: Receive, uploads: Uploads, options: HTTPOptions
) -> bytes:
    """A request goes to a replica only when it is whole, so that a slow client holds no slot."""
    loop, timeout_s = asyncio.get_running_loop(), options.request_body_timeout_s
    chunks, size, more, left_s = [], 0, True, timeout_s
    exchange.uploads, text = uploads, _too_slow(options)
    while more:
        await uploads.room(exchange)
        deadline = loop.time() + left_s
        timer = loop.call_later(left_s, exchange.interrupt, 408, text)
        try:
            message = await receive()
        finally:
            timer.cancel()
        if message["type"] == "http.disconnect":
            raise BrokenOff
        chunks.append(message["body"])
        size, more = size + len(chunks[-1]), message["more_body"]
        check_length(size, options)
        uploads.hold(exchange, size)
        haste = _HASTE if uploads.holds_others_up(exchange) else 1
        earned_s = len(chunks[-1]) / (haste * options.min_request_body_bytes_per_s)
        left_s = min(timeout_s, deadline + earned_s - loop.time())
    return b"".join(chunks)


def _too_slow(options: HTTPOptions) -> str:
    return (
        f"The request's body paused, or fell behind, by over {options.request_body_timeout_s:g} s. "
        "That is set by request_body_timeout_s and min_request_body_bytes_per_s in http_options."
    )


async def relay(exchange: Exchange, connection: HttpConnection, send: Send) -> bool:
    """Send the reply as it comes. Return whether the replica has produced all of it."""
    replies = exchange.replies
    while True:
        if not replies:
            await exchange.arrival()
        part = replies.popleft()
        if not isinstance(part, HttpPart):
            raise part
        if not exchange.begun:
            headers = exchange.head(part.status, part.headers)
            if part.complete and connection.send_whole(part.status, headers, part.body):
                return True
            await send({"type": "http.response.start", "status": part.status, "headers": headers})
        # Parts that came together leave together, in one write.
        bodies = [part.body]
        while part.more and not part.complete and replies and isinstance(replies[0], HttpPart):
            part = replies.popleft()
            bodies.append(part.body)
        body, is_head = b"".join(bodies), exchange.request.method == "HEAD"
        ends = part.complete or is_head
        await send({"type": "http.response.body", "body": body, "more_body": not ends})
        if ends or exchange.client_left:
            return bool(part.complete)
        if not part.more:
            exchange.status = 500
            raise BrokenOff
        exchange.tell(wire.Taken(part.call_id, len(bodies), len(body)))


async def send_answer(
    exchange: Exchange, reply: Answer, send: Send, unread: Receive | None
) -> None:
    """Answer at once. With `unread`, discard what is left of the body, and close."""

    async def discard(receive: Receive) -> None:
        while (await receive()).get("more_body"):
            pass

    headers = exchange.head(reply.status, reply.headers)
    if unread is not None:
        headers.append((b"connection", b"close"))
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    await send({"type": "http.response.body", "body": reply.body, "more_body": bool(unread)})
    if unread is not None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(discard(unread), LINGER_S)
        await send({"type": "http.response.body", "body": b""})
