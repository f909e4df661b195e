"""`RuntimeEnv`, at Ray's import path."""

from sunglint.core.environment import RuntimeEnv

__all__ = ["RuntimeEnv"]
