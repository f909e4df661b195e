"""The ASGI application of a replica, from the start of its lifespan to the end."""

from __future__ import annotations

import asyncio
import logging
from typing import Any

import anyio.to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sunglint.serve._routing.loop_thread import spawn

logger = logging.getLogger("sunglint.serve")

ATTRIBUTE = "_serve_app"
"""Where an instance keeps its `RunningApp`."""
_THREADS = 1000
"""For FastAPI's sync routes, which 40 would limit before `max_ongoing_requests` does."""


class RunningApp:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._state: dict[str, Any] = {}
        self._events: asyncio.Queue[Message] = asyncio.Queue()
        self._answers: asyncio.Queue[Message | None] = asyncio.Queue()
        """None says that the application has left its lifespan, or never had one."""
        self._started = False

    async def __aenter__(self) -> None:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _THREADS
        self._lifespan = spawn(self._live())
        await self._announce("startup")
        self._started = True

    async def __aexit__(self, *_: object) -> None:
        if not self._lifespan.done():
            await self._announce("shutdown")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"] = self._state.copy()
        await self._app(scope, receive, send)

    async def _announce(self, phase: str) -> None:
        self._events.put_nowait({"type": f"lifespan.{phase}"})
        answer = await self._answers.get()
        if answer is not None and answer["type"].endswith(".failed"):
            cause = answer.get("message") or "It gave no reason."
            raise RuntimeError(f"The ASGI application's {phase} failed.\n{cause}".rstrip())

    async def _live(self) -> None:
        scope = {
            "type": "lifespan",
            "asgi": {"version": "3.0", "spec_version": "2.0"},
            "state": self._state,
        }
        try:
            await self._app(scope, self._events.get, self._answer)
        except (Exception, SystemExit) as error:
            # To raise without an answer is how an application says that it has no lifespan.
            if self._answers.empty() and self._events.empty():
                when = "after" if self._started else "without answering"
                logger.warning("The ASGI lifespan raised %r %s its startup.", error, when)
        finally:
            self._answers.put_nowait(None)

    async def _answer(self, message: Message) -> None:
        if not message["type"].startswith("lifespan."):
            raise RuntimeError(f"A lifespan cannot send {message['type']!r}.")
        self._answers.put_nowait(message)


def of(instance: object) -> RunningApp | None:
    """The application of a class that `serve.ingress` has decorated."""
    app = getattr(instance, ATTRIBUTE, None)
    return app if isinstance(app, RunningApp) else None
