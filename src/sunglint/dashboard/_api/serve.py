"""The routes for Serve's deployments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

from sunglint.dashboard._api.parameters import ApiError
from sunglint.dashboard._libraries import serving
from sunglint.history.reader import History, Row

_Window = Annotated[int, Meta(ge=1, le=366 * 86_400)]


def deployments(history: History) -> Row:
    return serving.list_deployments(history)


def deployment(history: History, *, app: str, name: str, window_s: _Window = 3600) -> Row:
    if (found := serving.describe_deployment(history, app, name, window_s)) is None:
        raise ApiError(404, f"There is no deployment {name!r} of {app!r} in {history.name}.")
    return found


ROUTES: dict[str, Callable[..., Row]] = {"/serve": deployments, "/serve/deployment": deployment}
