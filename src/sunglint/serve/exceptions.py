"""The errors that Serve raises, under Ray's names."""

from __future__ import annotations

from sunglint.exceptions import RayError, TaskCancelledError

__all__ = ["DeploymentUnavailableError", "RayServeException", "RequestCancelledError"]


class RayServeException(RayError):
    """The base of Serve's errors."""


class DeploymentUnavailableError(RayServeException):
    """The deployment has no replica, and none is on its way. Over HTTP this is a 503."""


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The call was cancelled before it had a result."""

    def __init__(self, request_id: str | None = None) -> None:
        subject = "The request" if request_id is None else f"Request {request_id}"
        TaskCancelledError.__init__(self, error_message=f"{subject} was cancelled.")
        self.request_id = request_id
