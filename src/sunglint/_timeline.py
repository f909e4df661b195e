"""`sunglint.timeline`. It loads the history's reader only when it is called."""

from __future__ import annotations

import os
from typing import Any, overload


@overload
def timeline(filename: None = None, *, session: str | None = None) -> list[dict[str, Any]]: ...
@overload
def timeline(filename: str | os.PathLike[str], *, session: str | None = None) -> None: ...
def timeline(
    filename: str | os.PathLike[str] | None = None, *, session: str | None = None
) -> list[dict[str, Any]] | None:
    """Return a Chrome trace with one event for each task attempt, or write it to `filename`."""
    from sunglint.history import trace
    from sunglint.util.state._access import open_history

    with open_history(None, session, timeout=600) as history:
        if filename is None:
            return list(trace.events(history))
        with open(filename, "wb") as file:
            trace.write(history, file)
        return None
