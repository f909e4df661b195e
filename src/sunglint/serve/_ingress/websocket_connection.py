"""uvicorn's WebSocket connection, watched as an HTTP connection is."""

from __future__ import annotations

from typing import Any, cast

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from sunglint.serve._ingress.connection import CONNECTION, Watched


class WebSocketConnection(Watched, WebSocketsSansIOProtocol):
    async def run_asgi(self) -> None:
        cast(dict[str, Any], self.scope)[CONNECTION] = self
        await super().run_asgi()
