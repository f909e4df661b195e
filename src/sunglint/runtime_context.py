"""The runtime context, at Ray's import path."""

from sunglint.core.context import RuntimeContext, get_runtime_context

__all__ = ["RuntimeContext", "get_runtime_context"]
