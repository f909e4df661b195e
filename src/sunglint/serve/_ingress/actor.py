"""The actor that listens for HTTP: an ASGI server around the gateway."""

from __future__ import annotations

import asyncio
import errno
import functools
import gc
import socket
from typing import Any, cast

import uvicorn

from sunglint.core import session
from sunglint.serve._ingress.connection import HttpConnection
from sunglint.serve._ingress.gateway import Gateway
from sunglint.serve._routing.loop_thread import LoopThread
from sunglint.serve._routing.table import Table
from sunglint.serve.config import HTTPOptions

_BACKLOG = 2048
_DRAIN_S = 600
"""A bound for endless streams. Replicas that are stopping end theirs much sooner."""
_LAST_REPLIES_S = 20
_YOUNG_OBJECTS = 20_000
_KEPT_BLOCK_BYTES = 2**24


class ServeIngress:
    def __init__(self) -> None:
        self._thread = LoopThread("serve-ingress")
        # At the default threshold, the requests in flight alone keep the collector running.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)
        # glibc keeps freed blocks up to the largest size that it has seen freed. Without this, the
        # pages of every large body are given back, and faulted in again for the next.
        bytes(_KEPT_BLOCK_BYTES)

    async def start(self, options: HTTPOptions, table: Table) -> OSError | None:
        """Listen, or return why that cannot be done."""
        node_id = session.engine().identity().node_id
        return await self._thread.run(self._serve(options, table, node_id))

    async def apply(self, table: Table) -> None:
        await self._thread.run(self._apply(table))

    async def until_dead(self) -> None:
        await asyncio.Event().wait()

    async def stop(self) -> None:
        """Finish the requests that have been accepted, and close the port."""
        await self._thread.run(self._stop())

    async def _apply(self, table: Table) -> None:
        self._gateway.apply(table)

    async def _stop(self) -> None:
        self._gateway.drain()
        # The port stays open for that long, so that a load balancer can ask and turn away.
        if accepted := set(self._server.server_state.tasks):
            await asyncio.wait(accepted, timeout=_DRAIN_S)
        await self._server.shutdown()
        self._gateway.telemetry.flush()

    async def _serve(self, options: HTTPOptions, table: Table, node_id: str) -> OSError | None:
        self._gateway = Gateway(node_id, options, table)
        config = _configure(self._gateway, options)
        try:
            config.load()
        except OSError as error:
            return OSError(
                f"Serve cannot use the certificate {options.ssl_certfile} with the key "
                f"{options.ssl_keyfile}: {error}. Check the ssl_ settings of http_options."
            )
        try:
            listener = _listen(options)
        except OSError as error:
            cause = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            return OSError(
                error.errno,
                f"Serve cannot listen on {options.host}:{options.port}: {cause}. "
                'Choose another address with serve.start(http_options={"port": ...}).',
            )
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        # Not `serve()`, which then wakes ten times a second to look for a signal.
        await self._server.startup([listener])
        return None


def _configure(gateway: Gateway, options: HTTPOptions) -> uvicorn.Config:
    return uvicorn.Config(
        gateway,
        interface="asgi3",
        http=cast(Any, functools.partial(HttpConnection, options)),
        ws="none",  # The connection brings its own.
        ws_max_size=options.max_request_body_bytes,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # A pong may wait behind messages that the handler has yet to take.
        lifespan="off",
        log_config=None,
        log_level="error",  # Its warnings are about clients, who could fill the log with them.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=options.keep_alive_timeout_s,
        timeout_graceful_shutdown=_LAST_REPLIES_S,
        ssl_keyfile=options.ssl_keyfile,
        ssl_certfile=options.ssl_certfile,
        # With none at all, OpenSSL would wait for one on the terminal.
        ssl_keyfile_password=options.ssl_keyfile_password or "none",
        ssl_ca_certs=options.ssl_ca_certs,
    )


def _listen(options: HTTPOptions) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    return socket.create_server((options.host, options.port), family=family, backlog=_BACKLOG)
