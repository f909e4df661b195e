"""The actor that holds one replica. The controller calls it; requests arrive on its sockets."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import sys
import tempfile
import time
from typing import Any

from msgspec import structs

from sunglint.core import ray_alias, session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.cluster import get_node_ip_address
from sunglint.serve._autoscaling.stats import ReplicaSignals
from sunglint.serve._control.state import Briefing
from sunglint.serve._control.wards import end_with
from sunglint.serve._definition.specs import AppSpec
from sunglint.serve._ids import DeploymentID, ReplicaID
from sunglint.serve._replica.server import ReplicaServer
from sunglint.serve._replica.user_code import UserCode, user_error
from sunglint.serve._routing import client as _client
from sunglint.serve._routing.loop_thread import LoopThread
from sunglint.serve._routing.table import Address

logger = logging.getLogger("sunglint.serve")

_LONGEST_PARENT = 75
"""Leaves room for a folder and a name within the 104 bytes that macOS allows a socket's path."""
_BACKLOG = 1024


class ServeReplica:
    """User code and sockets share a loop of their own, so blocking it cannot block these calls.

    A controller that has been restarted may repeat any of them.
    """

    def __init__(self, controller: ActorHandle[Any], replica_id: str) -> None:
        self._replica_id = replica_id
        self._thread = LoopThread("serve-replica")
        self._starting: asyncio.Task[Address | str] | None = None
        self._updating: tuple[Briefing, asyncio.Task[str | None]] | None = None
        self._draining: asyncio.Task[None] | None = None
        end_with(controller, replica_id)

    async def node_id(self) -> str:
        return session.engine().identity().node_id

    async def start(
        self, app: AppSpec, briefing: Briefing, code: bytes, secret: bytes
    ) -> Address | str:
        """Build the deployment. Return its address, or its constructor's traceback."""
        if self._starting is None:
            work = self._start(app, briefing, code, secret)
            self._starting = asyncio.create_task(self._thread.run(work))
        return await asyncio.shield(self._starting)

    async def update(self, briefing: Briefing) -> str | None:
        """Take on new settings. Return the traceback if `reconfigure` raises."""
        if self._updating is None or self._updating[0] != briefing:
            self._updating = briefing, asyncio.create_task(self._thread.run(self._update(briefing)))
        return await asyncio.shield(self._updating[1])

    async def check_health(self, period_s: float, timeout_s: float, vigil_s: float) -> str | None:
        """Return why the replica is unfit, or None once it has been fit for `vigil_s` or more."""
        until = time.monotonic() + vigil_s
        if not self._code.has("check_health"):
            await asyncio.sleep(max(period_s, vigil_s))
            return None
        while time.monotonic() < until:
            await asyncio.sleep(period_s)
            if self._draining is None and (problem := await self._check_within(timeout_s)):
                return problem
        return None

    async def drain(self) -> None:
        self._draining = self._draining or asyncio.create_task(self._thread.run(self._drain()))
        await asyncio.shield(self._draining)

    async def _start(
        self, app: AppSpec, briefing: Briefing, code: bytes, secret: bytes
    ) -> Address | str:
        # First, since applications from different folders may have modules of the same name.
        sys.path[:] = dict.fromkeys([*app.import_paths, *sys.path])
        if app.alias_ray:
            ray_alias.activate()
        _client.own_application = app.name
        spec = structs.replace(briefing.spec, code=code)
        replica_id = ReplicaID(self._replica_id, DeploymentID(spec.name, app.name))
        self._code = UserCode(spec, replica_id, briefing.rank, briefing.world_size)
        try:
            await self._code.build()
        except BaseException as error:
            return user_error(spec.name, error).traceback_str.rstrip()
        # As in Ray, a replica passes one check before it gets a request.
        if self._code.has("check_health") and (problem := await self._check()):
            return problem
        self._server = ReplicaServer(self._code, spec.max_ongoing_requests, secret)
        self._code.watch_models(self._server.announce_models)
        self._signals = ReplicaSignals(app.name, self._replica_id, self._server, self._code)
        self._signals.apply(briefing.spec)
        return await self._listen()

    async def _listen(self) -> Address:
        loop, engine = asyncio.get_running_loop(), session.engine()
        self._folder = _private_folder(engine.session.temp_dir)
        path, tcp = os.path.join(self._folder, "replica"), None
        accept = self._server.accept
        self._listeners = [await loop.create_unix_server(accept, path, backlog=_BACKLOG)]
        if not engine.capabilities.shared_disk:
            listener = await loop.create_server(accept, get_node_ip_address(), 0, backlog=_BACKLOG)
            self._listeners.append(listener)
            tcp = listener.sockets[0].getsockname()[:2]
        return Address(engine.identity().node_id, path, tcp)

    async def _update(self, briefing: Briefing) -> str | None:
        spec = briefing.spec
        self._server.set_limit(spec.max_ongoing_requests)
        self._signals.apply(spec)
        try:
            await self._code.update(spec, briefing.rank, briefing.world_size)
        except BaseException as error:
            return user_error(f"{spec.name}.reconfigure", error).traceback_str.rstrip()
        return None

    async def _check_within(self, timeout_s: float) -> str | None:
        try:
            return await asyncio.wait_for(self._thread.run(self._check()), timeout_s)
        except asyncio.TimeoutError:
            return f"check_health() did not return within {timeout_s:g} s."

    async def _check(self) -> str | None:
        try:
            await self._code.check_health()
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
        self._signals.stop_sampling()
        try:
            await self._code.end()
        except (Exception, SystemExit) as error:
            logger.error("%s", user_error(f"{self._code.name}.__del__", error))


def _private_folder(session_folder: str) -> str:
    """A new folder that only this user can enter, within the session's if that is short enough."""
    for parent in (session_folder, tempfile.gettempdir()):
        if len(os.fsencode(parent)) <= _LONGEST_PARENT and os.access(parent, os.W_OK):
            return tempfile.mkdtemp(prefix="serve-", dir=parent)
    return tempfile.mkdtemp(prefix="serve-", dir="/tmp")
