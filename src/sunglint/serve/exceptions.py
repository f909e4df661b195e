"""The errors that Serve raises, under Ray's names."""

from __future__ import annotations

from sunglint.exceptions import RayError, TaskCancelledError

__all__ = [
    "BackPressureError",
    "DeploymentUnavailableError",
    "RayServeException",
    "ReplicaUnavailableError",
    "RequestCancelledError",
]


class RayServeException(RayError):
    """The base of Serve's errors."""

    @property
    def message(self) -> str:
        """The same as `str(error)`."""
        return str(self)


class BackPressureError(RayServeException):
    """The caller already has `max_queued_requests` calls waiting, so this one was not accepted."""

    def __init__(
        self,
        num_queued_requests: int,
        max_queued_requests: int,
        status_code: int = 503,
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(
            f"The request was refused for backpressure: {num_queued_requests} are waiting, "
            f"and max_queued_requests={max_queued_requests}. Try again later."
        )
        self.num_queued_requests = num_queued_requests
        self.max_queued_requests = max_queued_requests
        self.status_code = status_code
        self.retry_after_s = retry_after_s


class DeploymentUnavailableError(RayServeException):
    """The deployment has no replica, and none is on its way. Over HTTP this is a 503."""

    def __init__(self, deployment_id: object, message: str | None = None) -> None:
        super().__init__(message or f"{deployment_id} is unavailable.")
        self.deployment_id = deployment_id


class ReplicaUnavailableError(RayServeException):
    """The replica that a call was meant for has gone."""

    def __init__(self, replica_id: object, message: str | None = None) -> None:
        super().__init__(message or f"Replica {replica_id} is unavailable.")
        self.replica_id = replica_id


class RequestCancelledError(RayServeException, TaskCancelledError):
    """The call was cancelled before it had a result."""

    def __init__(self, request_id: str | None = None) -> None:
        subject = "The request" if request_id is None else f"Request {request_id}"
        TaskCancelledError.__init__(self, error_message=f"{subject} was cancelled.")
        self.request_id = request_id
