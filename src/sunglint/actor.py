"""Actor types, at Ray's import path."""

from sunglint.core.actor_class import ActorClass, method
from sunglint.core.actor_handle import ActorHandle, ActorMethod, exit_actor

__all__ = ["ActorClass", "ActorHandle", "ActorMethod", "ActorProxy", "exit_actor", "method"]

ActorProxy = ActorHandle
"""What typed Ray programs call a handle."""
