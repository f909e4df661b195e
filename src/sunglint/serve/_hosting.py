"""Keeps the top level of a user's module from acting as a program where Serve imports it."""

from __future__ import annotations

import traceback
from collections.abc import Callable

from sunglint.core import session

_is_host = False


def begin(on_init: Callable[[], None] = lambda: None) -> None:
    """Call this in a process of Serve's, before it loads user code."""
    global _is_host
    _is_host = True
    session.excuse_second_init(on_init)


def refuse_during_import(call: str) -> None:
    """Each replica would repeat the call, and so replace or end itself."""
    if _is_host and any(
        frame.f_code.co_filename.startswith("<frozen importlib")
        for frame, _ in traceback.walk_stack(None)
    ):
        raise RuntimeError(
            f"This module calls serve.{call}() while it is being imported to be served. "
            'Put that call under `if __name__ == "__main__":`.'
        )
