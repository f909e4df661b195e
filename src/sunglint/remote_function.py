"""The type of a remote function, at Ray's import path."""

from sunglint.core.remote_function import RemoteFunction

__all__ = ["RemoteFunction"]
