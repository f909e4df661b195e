"""The actor that holds one replica. The controller calls it; requests arrive on its sockets."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import sys
import tempfile

from sunglint.core import ray_alias, session
from sunglint.core.cluster import get_node_ip_address
from sunglint.serve._definition.specs import AppSpec
from sunglint.serve._replica.server import ReplicaServer
from sunglint.serve._replica.user_code import UserCode, user_error
from sunglint.serve._routing import client as _client
from sunglint.serve._routing.loop_thread import LoopThread
from sunglint.serve._routing.table import Address

logger = logging.getLogger("sunglint.serve")

_LONGEST_PARENT = 75
"""Leaves room for a folder and a name within the 104 bytes that macOS allows a socket's path."""
_BACKLOG = 1024
_HEALTH_TIMEOUTS = 3
"""As in Ray, a slow check condemns a replica only after this many timeouts in a row."""


class ServeReplica:
    """User code and sockets share a loop of their own, so blocking it cannot block these calls."""

    def __init__(self) -> None:
        self._thread = LoopThread("serve-replica")

    async def node_id(self) -> str:
        return session.engine().identity().node_id

    async def start(self, app: AppSpec, secret: bytes) -> Address | str:
        """Build the one deployment in `app`. Return its address, or its constructor's traceback."""
        sys.path += [path for path in app.import_paths if path not in sys.path]
        if app.alias_ray:
            ray_alias.activate()
        _client.own_application = app.name
        [self._spec] = app.deployments
        self._code = UserCode(self._spec)
        return await self._thread.run(self._start(secret))

    async def until_unhealthy(self) -> str:
        """Return why the replica is unfit. The call fails at once if the process dies."""
        if not self._code.has("check_health"):
            await asyncio.Event().wait()
        timeout_s = _HEALTH_TIMEOUTS * self._spec.health_check_timeout_s
        while True:
            await asyncio.sleep(self._spec.health_check_period_s)
            try:
                if problem := await asyncio.wait_for(self._thread.run(self._check()), timeout_s):
                    return problem
            except asyncio.TimeoutError:
                return f"check_health() did not return within {timeout_s:g} s."

    async def drain(self) -> None:
        await self._thread.run(self._drain())

    async def _start(self, secret: bytes) -> Address | str:
        try:
            await self._code.build()
        except BaseException as error:
            return user_error(self._spec.name, error).traceback_str.rstrip()
        loop, engine = asyncio.get_running_loop(), session.engine()
        self._server = ReplicaServer(self._code, self._spec.max_ongoing_requests, secret)
        self._folder = _private_folder(engine.session.temp_dir)
        path, tcp = os.path.join(self._folder, "replica"), None
        accept = self._server.accept
        self._listeners = [await loop.create_unix_server(accept, path, backlog=_BACKLOG)]
        if not engine.capabilities.shared_disk:
            listener = await loop.create_server(accept, get_node_ip_address(), 0, backlog=_BACKLOG)
            self._listeners.append(listener)
            tcp = listener.sockets[0].getsockname()[:2]
        return Address(engine.identity().node_id, path, tcp)

    async def _check(self) -> str | None:
        try:
            await self._code.call(self._code.method("check_health"), (), {})
        except (Exception, SystemExit) as error:
            return str(user_error("check_health", error))
        return None

    async def _drain(self) -> None:
        await self._server.deserted()
        for listener in self._listeners:
            listener.close()
        # A caller may have been half-way through its handshake.
        await self._server.deserted()
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            await self._code.end()
        except (Exception, SystemExit) as error:
            logger.error("%s", user_error(f"{self._spec.name}.__del__", error))


def _private_folder(session_folder: str) -> str:
    """A new folder that only this user can enter, within the session's if that is short enough."""
    for parent in (session_folder, tempfile.gettempdir()):
        if len(os.fsencode(parent)) <= _LONGEST_PARENT and os.access(parent, os.W_OK):
            return tempfile.mkdtemp(prefix="serve-", dir=parent)
    return tempfile.mkdtemp(prefix="serve-", dir="/tmp")
