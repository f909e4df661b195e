"""The history's bounds, and the environment variables that set them."""

from __future__ import annotations

import os

from msgspec import Struct


class Limits(Struct, frozen=True):
    """Each field is set by SUNGLINT_HISTORY_ and its name in capitals."""

    buffer_bytes: int = 64 * 2**20
    """What a feed holds for a writer that has fallen behind."""
    batch_size: int = 50_000
    """The number of events at which the writer commits early."""
    max_attempts: int = 2_000_000
    max_library_events: int = 1_000_000
    max_log_bytes: int = 256 * 2**20
    total_bytes: int = 2 * 2**30
    """For all sessions together. The limits above hold for each session."""
    max_sessions: int = 1_000

    @classmethod
    def from_environment(cls) -> Limits:
        values = {}
        for field in cls.__struct_fields__:
            variable = f"SUNGLINT_HISTORY_{field.upper()}"
            if text := os.environ.get(variable, "").strip():
                if not text.isdecimal() or int(text) < 1:
                    raise ValueError(f"{variable} must be a whole number above 0, not {text!r}.")
                values[field] = int(text)
        return cls(**values)
