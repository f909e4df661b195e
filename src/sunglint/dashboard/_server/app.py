"""The routes: the pages' files, the API's table, and the wait for a change."""

from __future__ import annotations

import asyncio
import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from sunglint.dashboard._api.parameters import checked
from sunglint.dashboard._api.table import SESSION_ROUTES
from sunglint.dashboard._server.answers import answer, refusal
from sunglint.dashboard._server.catalog import Catalog
from sunglint.history.reader import Row

_STATIC = Path(__file__).parent.parent / "_static"
_SESSION = "/api/sessions/{session}"
_LONGEST_WAIT_S = 25
_LOOK_EVERY_S = 0.5


class _Files(StaticFiles):
    def lookup_path(self, path: str) -> tuple[str, os.stat_result | None]:
        # Starlette before 1.0 answers a null byte with a 500.
        return ("", None) if "\0" in path else super().lookup_path(path)


def build_app(catalog: Catalog) -> Starlette:
    def list_sessions(request: Request) -> Response:
        return answer(lambda: catalog.page(**_arguments(catalog.page, request)))

    async def any_change(request: Request) -> Response:
        return await _next_version(request, catalog.version)

    async def session_change(request: Request) -> Response:
        name = request.path_params["session"]
        return await _next_version(request, lambda: catalog.session_version(name))

    app = Starlette(
        routes=[
            Route("/api/sessions", list_sessions),
            Route("/api/changes", any_change),
            Route(f"{_SESSION}/changes", session_change),
            *(_session_route(catalog, *each) for each in SESSION_ROUTES.items()),
            _file_route("/", _STATIC / "index.html"),
            _file_route("/static/plotly.min.js", _plotly_script()),
            Mount("/static", _Files(directory=_STATIC)),
        ],
        exception_handlers={HTTPException: _no_such_path, Exception: _bug},
    )
    app.router.redirect_slashes = False
    return app


def _session_route(catalog: Catalog, path: str, function: Callable[..., Any]) -> Route:
    def compute(request: Request) -> Any:
        arguments = _arguments(function, request)
        with catalog.open(request.path_params["session"]) as history:
            return function(history, **arguments)

    # Starlette runs an endpoint that is not async in a thread, so no query holds up the others.
    return Route(_SESSION + path, lambda request: answer(lambda: compute(request)))


def _arguments(function: Callable[..., Any], request: Request) -> dict[str, Any]:
    in_path = [each for each in request.path_params.items() if each[0] != "session"]
    return checked(function, [*in_path, *request.query_params.multi_items()])


async def _next_version(request: Request, current: Callable[[], Row]) -> Response:
    """SQLite cannot wake a reader in another process, so this looks again while a page waits."""
    give_up_at = time.monotonic() + _LONGEST_WAIT_S
    is_as_seen = False

    def look(*, seen: str | None = None) -> Row:
        nonlocal is_as_seen
        version = current()
        is_as_seen = version["version"] == seen
        return version

    while True:
        response = await run_in_threadpool(answer, lambda: look(**_arguments(look, request)))
        if not is_as_seen or time.monotonic() > give_up_at or await request.is_disconnected():
            return response
        is_as_seen = False
        await asyncio.sleep(_LOOK_EVERY_S)


def _file_route(path: str, file: Path) -> Route:
    return Route(path, lambda request: FileResponse(file))


def _plotly_script() -> Path:
    """Found without importing plotly, which is slow."""
    package = importlib.util.find_spec("plotly")
    assert package is not None
    return Path(str(package.origin)).parent / "package_data" / "plotly.min.js"


def _no_such_path(request: Request, error: Exception) -> Response:
    return refusal(404, f"There is nothing at {request.scope['path']}.")


def _bug(request: Request, error: Exception) -> Response:
    return refusal(
        500, f"A bug in Sunglint: {error!r}. The dashboard's terminal has the traceback."
    )
