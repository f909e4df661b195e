"""The actor that carries out the reconciler's commands, and publishes the routing table.

No request passes through it. It learns of a death from a call that it leaves pending on each
replica, and callers learn of a change from a call that they leave pending on it.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import time
from typing import Any

from msgspec import structs

from sunglint.core import session
from sunglint.core.actor_class import ActorClass
from sunglint.core.actor_handle import ActorHandle, kill
from sunglint.core.options import Kind, Options
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.exceptions import OwnerDiedError, RayError, RaySystemError
from sunglint.history.events import LibraryEvent
from sunglint.serve._control import reconciler
from sunglint.serve._control.capacity import Room, no_room
from sunglint.serve._definition.specs import AppSpec, DeploymentSpec
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.table import Table
from sunglint.serve.config import HTTPOptions
from sunglint.serve.schema import ProxyStatus, ServeStatus

logger = logging.getLogger("sunglint.serve")

_PRELOAD = tuple(
    f"sunglint.serve.{name}" for name in ("_control.controller", "_replica.actor", "_ingress.actor")
)
_STALLED_AFTER_S = 2.0
_LAST_RITES_S = 0.5
"""Beyond `graceful_shutdown_timeout_s`, so that even a timeout of 0 lets `__del__` run."""
_INGRESS_RETRY_S = 1.0
_SESSION_ENDING = (OwnerDiedError, RaySystemError)
"""How a pending call fails when nothing is left to replace its actor for."""


def start_actor(cls: type, **options: Any) -> ActorHandle[Any]:
    shared = {"num_cpus": 0, "enable_task_events": False, "_preload": _PRELOAD}
    return ActorClass(cls, Options().updated(Kind.ACTOR, shared | options)).remote()


class ServeController:
    def __init__(self) -> None:
        engine = self._engine = session.engine()
        self._node_id = engine.identity().node_id
        self._reconciler = reconciler.Reconciler(engine.nodes(), engine.capabilities.can_grow)
        self._table = Table(0, os.urandom(32))
        self._replicas: dict[str, tuple[ActorHandle[Any], asyncio.Task[None]]] = {}
        self._deploys: dict[str, asyncio.Future[str | None]] = {}
        self._deletes: dict[str, asyncio.Event] = {}
        self._changed = asyncio.Event()
        self._node_watch: asyncio.Task[None] | None = None
        self._closing = False
        self._http_lock = asyncio.Lock()
        self._http_chosen = False
        self._http: HTTPOptions | None = None
        self._ingress: ActorHandle[Any] | None = None
        # From the clock, so that a later controller's events follow these and replace none.
        self._sequence = itertools.count(time.time_ns() // 1000)

    async def start_http(
        self, options: HTTPOptions | None, only_if_unset: bool
    ) -> Exception | None:
        """Start the ingress, or with no options decide on having none. Return what went wrong."""
        async with self._http_lock:
            if self._http_chosen:
                if only_if_unset or options == self._http:
                    return None
                return ValueError(
                    f"Serve is already running with {self._http or 'no HTTP ingress'}. "
                    "Call serve.shutdown() before starting it with other options."
                )
            if options is not None:
                if error := await self._start_ingress(options):
                    return error
                spawn(self._keep_ingress(options))
            self._http_chosen, self._http = True, options
            return None

    async def deploy(self, spec: AppSpec) -> tuple[str | None, Table]:
        """Return, once the version is serving or has failed, its error and the table."""
        if self._closing:
            return "Serve is shutting down.", self._table
        self._node_watch = self._node_watch or spawn(self._watch_nodes())
        ended = self._deploys[spec.version] = asyncio.get_running_loop().create_future()
        self._handle(reconciler.NodesChanged(self._engine.nodes()))
        self._handle(reconciler.Deploy(spec))
        error = await ended
        await self._update_ingress()
        return error, self._table

    async def delete(self, name: str) -> Table:
        ended = self._deletes.setdefault(name, asyncio.Event())
        self._handle(reconciler.Delete(name))
        await ended.wait()
        await self._update_ingress()
        return self._table

    async def close(self) -> None:
        self._closing = True
        await asyncio.gather(*map(self.delete, list(self._reconciler.apps)))
        async with self._http_lock:
            if (ingress := self._ingress) is not None:
                with contextlib.suppress(RayError):
                    await ingress.stop.remote()
                kill(ingress)

    async def table(self, after: int = -1) -> Table:
        """Return the table as soon as its revision is above `after`."""
        while self._table.revision <= after:
            await self._changed.wait()
        return self._table

    async def status(self) -> ServeStatus:
        health = ProxyStatus.UNHEALTHY if self._ingress is None else ProxyStatus.HEALTHY
        return ServeStatus(
            proxies={} if self._http is None else {self._node_id: health},
            applications={name: app.overview() for name, app in self._reconciler.apps.items()},
        )

    async def until_dead(self) -> None:
        await asyncio.Event().wait()

    def _handle(self, event: reconciler.Event, not_before: float = 0.0) -> None:
        now, records = max(time.time(), not_before), []
        for command in self._reconciler.handle(event, now):
            match command:
                case reconciler.Start(replica_id, app, deployment):
                    spawn(self._run_replica(replica_id, app, deployment))
                case reconciler.Stop(replica_id, drain_s):
                    spawn(self._stop(replica_id, drain_s))
                case reconciler.Wake(at):
                    loop = asyncio.get_running_loop()
                    loop.call_later(at - now, self._handle, reconciler.Woken(), at)
                case reconciler.DeployEnded(version, error):
                    if not (ended := self._deploys.pop(version)).done():
                        ended.set_result(error)
                case reconciler.DeleteEnded(name):
                    self._deletes.pop(name).set()
                case reconciler.Record(kind, name, fields):
                    subject, fields = f"serve/{name}", {"application": name, **fields}
                    records.append(LibraryEvent(kind, subject, next(self._sequence), now, fields))
                    if fields.get("status") == "UNHEALTHY":
                        logger.warning("Application %r: %s", name, fields["message"])
        if records:
            self._engine.record(records)
        self._publish()

    def _publish(self) -> None:
        apps = {name: app.routes() for name, app in self._reconciler.apps.items()}
        if apps != self._table.apps:
            self._table = Table(self._table.revision + 1, self._table.secret, apps)
            self._changed.set()
            self._changed = asyncio.Event()
            spawn(self._update_ingress())

    async def _run_replica(self, replica_id: str, app: AppSpec, spec: DeploymentSpec) -> None:
        from sunglint.serve._replica.actor import ServeReplica

        try:
            actor = start_actor(ServeReplica, scheduling_strategy="SPREAD", **spec.actor_options)
            task = asyncio.current_task()
            assert task is not None
            self._replicas[replica_id] = actor, task
            placed = actor.node_id.remote().as_future()
            try:
                while not (await asyncio.wait([placed], timeout=_STALLED_AFTER_S))[0]:
                    self._explain_stall(replica_id, spec)
            finally:
                placed.cancel()
            self._handle(reconciler.Placed(replica_id, placed.result()))
            own_part = structs.replace(app, deployments=(spec,))
            outcome = await actor.start.remote(own_part, self._table.secret)
            if not isinstance(outcome, str):
                self._handle(reconciler.Ready(replica_id, outcome))
                try:
                    outcome = await actor.until_unhealthy.remote()
                except _SESSION_ENDING:
                    return
        except Exception as error:
            outcome = str(error)
        self._handle(reconciler.Failed(replica_id, outcome))

    def _explain_stall(self, replica_id: str, spec: DeploymentSpec) -> None:
        nodes = self._engine.nodes()
        free = Room(nodes, free_now=True)
        if not free.take(spec.placement):
            reason = no_room(spec, nodes, free.left_for(spec.placement))
            self._handle(reconciler.Stalled(replica_id, reason))

    async def _stop(self, replica_id: str, drain_s: float | None) -> None:
        if started := self._replicas.pop(replica_id, None):
            actor, life = started
            life.cancel()
            try:
                if drain_s is not None:
                    await asyncio.wait_for(actor.drain.remote(), drain_s + _LAST_RITES_S)
            except asyncio.TimeoutError:
                logger.warning(
                    "Replica %s was still busy after graceful_shutdown_timeout_s=%g, "
                    "and is being killed.",
                    replica_id,
                    drain_s,
                )
            except RayError:
                pass  # It is dead already.
            kill(actor)
        self._handle(reconciler.Stopped(replica_id))

    async def _watch_nodes(self) -> None:
        with contextlib.suppress(RayError):  # The session is ending.
            while True:
                change = self._engine.nodes_changed()
                self._handle(reconciler.NodesChanged(self._engine.nodes()))
                await change

    async def _start_ingress(self, options: HTTPOptions) -> Exception | None:
        from sunglint.serve._ingress.actor import ServeIngress

        here = NodeAffinitySchedulingStrategy(self._node_id, soft=False)
        ingress = start_actor(ServeIngress, scheduling_strategy=here)
        try:
            error: Exception | None = await ingress.start.remote(options, self._table)
        except RayError as death:
            error = death
        if error is not None:
            kill(ingress)
            return error
        self._ingress = ingress
        await self._update_ingress()
        return None

    async def _keep_ingress(self, options: HTTPOptions) -> None:
        while True:
            if self._ingress is not None:
                try:
                    await self._ingress.until_dead.remote()
                except _SESSION_ENDING:
                    return
                except RayError:
                    self._ingress = None
            async with self._http_lock:
                if self._closing:
                    return
                error = await self._start_ingress(options)
            if error is not None:
                logger.error("The HTTP ingress died and cannot be restarted yet: %s", error)
                await asyncio.sleep(_INGRESS_RETRY_S)

    async def _update_ingress(self) -> None:
        if self._ingress is not None:
            with contextlib.suppress(RayError):  # Its successor starts with the newest table.
                await self._ingress.apply.remote(self._table)
