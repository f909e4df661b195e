"""Writes to the program's own streams, which it may have closed, replaced or set to None."""

from __future__ import annotations

import contextlib
import sys
from typing import TextIO

_UNUSABLE = (OSError, ValueError, AttributeError, RuntimeError)


def write(text: str, to_stderr: bool = True) -> None:
    """A broken stream is no reason to fail whatever had something to say, so this never raises."""
    stream = sys.stderr if to_stderr else sys.stdout
    with contextlib.suppress(*_UNUSABLE):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def is_terminal(stream: TextIO) -> bool:
    try:
        return stream.isatty()
    except _UNUSABLE:
        return False
