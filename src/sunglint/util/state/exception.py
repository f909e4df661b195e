"""The state API's errors, at Ray's import path."""

__all__ = ["RayStateApiException", "ServerUnavailable"]


class RayStateApiException(Exception):
    """A question about a session could not be answered in full."""


class ServerUnavailable(RayStateApiException):
    """The session's history is missing or unreadable, or the session is no longer running."""
