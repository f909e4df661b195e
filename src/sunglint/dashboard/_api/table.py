"""Every route under /api/sessions/{session}.

A route is a function of a `History`. Its keyword parameters come from the path and the query.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from sunglint.dashboard._api import data, details, lists, overview, serve, timeline, train

SESSION_ROUTES: dict[str, Callable[..., Any]] = {
    **overview.ROUTES,
    **lists.ROUTES,
    **details.ROUTES,
    **timeline.ROUTES,
    **train.ROUTES,
    **data.ROUTES,
    **serve.ROUTES,
}
