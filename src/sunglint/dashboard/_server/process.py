"""The entry point. A line of settings comes on standard input, whose end ends the process."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
import threading
from collections.abc import Generator

import uvicorn

from sunglint.dashboard._server.app import build_app
from sunglint.dashboard._server.catalog import Catalog
from sunglint.dashboard._server.guard import Guard


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    listener = socket.socket(fileno=settings["listener"])
    app = build_app(Catalog(settings["session"]))
    config = uvicorn.Config(
        Guard(app, settings["token"], port=listener.getsockname()[1]),
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        access_log=False,  # It would hold the token.
        log_level="error",
        proxy_headers=False,
        server_header=False,
        date_header=False,
    )
    _IdleServer(config).run(sockets=[listener])


class _IdleServer(uvicorn.Server):
    """uvicorn wakes ten times a second to look for signals. Here a signal may simply kill."""

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        await self.on_tick(0)
        await asyncio.Event().wait()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)
