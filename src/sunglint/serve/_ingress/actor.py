"""The actor that listens for HTTP: an ASGI server around the gateway."""

from __future__ import annotations

import asyncio
import errno
import gc
import socket

import uvicorn

from sunglint.core import session
from sunglint.serve._ingress.gateway import Gateway
from sunglint.serve._routing.loop_thread import LoopThread
from sunglint.serve._routing.table import Table
from sunglint.serve.config import HTTPOptions

_BACKLOG = 2048
_LAST_REPLIES_S = 5
_YOUNG_OBJECTS = 20_000


class ServeIngress:
    def __init__(self) -> None:
        self._thread = LoopThread("serve-ingress")
        # At the default threshold, the requests in flight alone keep the collector running.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)

    async def start(self, options: HTTPOptions, table: Table) -> OSError | None:
        """Listen, or return why that cannot be done."""
        try:
            listener = _listen(options)
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            return OSError(
                error.errno,
                f"Serve cannot listen on {options.host}:{options.port}: {cause}. "
                'Choose another address with serve.start(http_options={"port": ...}).',
            )
        node_id = session.engine().identity().node_id
        await self._thread.run(self._serve(listener, options, table, node_id))
        return None

    async def apply(self, table: Table) -> None:
        await self._thread.run(self._apply(table))

    async def until_dead(self) -> None:
        await asyncio.Event().wait()

    async def stop(self) -> None:
        await self._thread.run(self._server.shutdown())

    async def _apply(self, table: Table) -> None:
        self._gateway.apply(table)

    async def _serve(
        self, listener: socket.socket, options: HTTPOptions, table: Table, node_id: str
    ) -> None:
        self._gateway = Gateway(node_id, options.max_request_body_bytes)
        self._gateway.apply(table)
        config = uvicorn.Config(
            self._gateway,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=options.keep_alive_timeout_s,
            timeout_graceful_shutdown=_LAST_REPLIES_S,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        # Not `serve()`, which then wakes ten times a second to look for a signal.
        await self._server.startup([listener])


def _listen(options: HTTPOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    return socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
