"""Serve's own answers over HTTP, which the ingress and a replica give alike."""

from __future__ import annotations

import math
from typing import NamedTuple

from sunglint.exceptions import RayTaskError
from sunglint.serve._routing.http_messages import Headers
from sunglint.serve.exceptions import BackPressureError, DeploymentUnavailableError

CLIENT_LEFT = 499
"""A status for logs and metrics only."""
SERVER_ERROR = "Internal Server Error"


class Answer(NamedTuple):
    status: int
    headers: Headers
    body: bytes


def answer(status: int, text: str, kind: bytes = b"text/plain; charset=utf-8") -> Answer:
    body = text.encode()
    headers = [
        (b"content-type", kind),
        (b"content-length", b"%d" % len(body)),
        (b"x-content-type-options", b"nosniff"),
    ]
    return Answer(status, headers, body)


def answer_for(error: BaseException, request_id: str) -> Answer:
    """Says nothing of the cause that could hold a traceback, or a secret."""
    while isinstance(error, RayTaskError) and isinstance(error.cause, BaseException):
        error = error.cause
    if isinstance(error, BackPressureError):
        refusal = answer(error.status_code, error.message)
        if error.retry_after_s is not None:
            refusal.headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after_s)))
        return refusal
    if isinstance(error, DeploymentUnavailableError):
        text = f"A deployment is unavailable to request {request_id}. serve.status() says why."
        return answer(503, text)
    return answer(500, f"{SERVER_ERROR}. The log has the cause, under request {request_id}.")
