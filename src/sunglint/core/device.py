"""The device that this worker computes on. Train sets it, and Data moves batches to it."""

from __future__ import annotations

_assigned: str | None = None


def assign(device: str | None) -> None:
    global _assigned
    _assigned = device


def current() -> str | None:
    """A name such as "cpu" or "cuda:0"; None outside a training worker."""
    return _assigned
