"""Keeps an HTTP ingress on each machine that should have one, and feeds it the routing table."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Engine, NodeInfo
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.exceptions import RayError
from sunglint.serve._control.checkpoint import Saved
from sunglint.serve._control.news import News, Publisher
from sunglint.serve._control.wards import SESSION_ENDING, Wards
from sunglint.serve._definition.settings import HTTPOptions, ProxyLocation
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve.schema import ProxyStatus

logger = logging.getLogger("sunglint.serve")

_FIRST_RETRY_S = 0.05
_LONGEST_RETRY_S = 5.0
_CATCH_UP_S = 10.0
"""How long a deploy waits for an ingress to learn of it."""
_LONGEST_STOP_S = 600.0


def ingress_nodes(nodes: Sequence[NodeInfo], home: str, present: Collection[str]) -> set[str]:
    """One node for each address, since nodes on one machine share its ports.

    The controller's node, `home`, keeps its ingress even while it drains.
    """
    usable = [n for n in nodes if n.alive and (n.drain_deadline is None or n.node_id == home)]
    usable.sort(key=lambda node: (node.node_id == home, node.node_id in present))
    return {home, *{node.address: node.node_id for node in usable}.values()}


def _difference(saved: Saved, asked: HTTPOptions | None) -> str:
    """What is in force, as far as it is not what was asked for."""
    if saved.http is None or saved.location is None:
        return "no HTTP ingress"
    running = dataclasses.asdict(saved.http)
    names = [name for name in running if asked and getattr(asked, name) != running[name]]
    shown = [
        f"another {name}" if "password" in name else f"{name}={running[name]!r}" for name in names
    ]
    return ", ".join(shown) or f"proxy_location={saved.location.value!r}"


class Ingresses:
    def __init__(
        self,
        engine: Engine,
        wards: Wards,
        publisher: Publisher,
        saved: Saved,
        save: Callable[[], None],
    ) -> None:
        self.statuses: dict[str, ProxyStatus] = {}
        self._engine = engine
        self._home = engine.identity().node_id
        self._wards = wards
        self._publisher = publisher
        self._saved = saved
        self._save = save
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._revisions: dict[str, int] = {}
        self._unborn: set[str] = set()
        """The nodes whose ingress has been asked for and does not listen yet."""
        self._news = News()
        self._lock = asyncio.Lock()
        for name in saved.ingresses.values():
            wards.recover(name)

    async def open(
        self, options: HTTPOptions | None, location: ProxyLocation | None, only_if_unset: bool
    ) -> Exception | None:
        saved = self._saved
        async with self._lock:
            if saved.location is not None:
                same = options == saved.http and location in (None, saved.location)
                if only_if_unset or same:
                    return None
                return ValueError(
                    f"Serve is already running with {_difference(saved, options)}. "
                    "Call serve.shutdown() before starting it with other options."
                )
            if options is not None and (error := await self._start(self._home, options)):
                return error
            saved.http = options
            saved.location = (
                (location or ProxyLocation.EveryNode) if options else ProxyLocation.Disabled
            )
            self._save()
            self.follow(self._engine.nodes())
            return None

    def follow(self, nodes: Sequence[NodeInfo]) -> None:
        """Start and stop ingresses to suit these nodes."""
        saved, wanted = self._saved, {self._home}
        if saved.http is None:
            return
        if saved.location is ProxyLocation.EveryNode and not self._engine.capabilities.shared_disk:
            wanted = ingress_nodes(nodes, self._home, saved.ingresses)
        for node_id in wanted - self._keepers.keys():
            self.statuses.setdefault(node_id, ProxyStatus.STARTING)
            self._keepers[node_id] = spawn(self._keep(node_id, saved.http))
        for node_id in {*self._keepers, *saved.ingresses} - wanted:
            if self.statuses.get(node_id) is not ProxyStatus.DRAINING:
                self._set(node_id, ProxyStatus.DRAINING)
                spawn(self._retire(node_id))

    async def catch_up(self) -> None:
        """Wait until each ingress that works routes by the present table."""
        revision, working = (
            self._publisher.table.revision,
            (ProxyStatus.STARTING, ProxyStatus.HEALTHY),
        )
        await self._news.until(
            lambda: all(
                self._revisions.get(node_id, -1) >= revision
                for node_id, status in self.statuses.items()
                if status in working
            ),
            _CATCH_UP_S,
        )

    async def close(self) -> None:
        async with self._lock:
            self._saved.http = None
            await asyncio.gather(*map(self._retire, {*self._keepers, *self._saved.ingresses}))

    def _actor(self, node_id: str) -> ActorHandle[Any] | None:
        return self._wards.get(self._saved.ingresses.get(node_id, ""))

    def _set(self, node_id: str, status: ProxyStatus) -> None:
        self.statuses[node_id] = status
        self._news.announce()

    async def _start(self, node_id: str, options: HTTPOptions) -> Exception | None:
        from sunglint.serve._control.ingress_actor import ServeIngress

        try:
            if (actor := self._actor(node_id)) is None:
                name = self._saved.ingresses[node_id] = f"ingress-{os.urandom(4).hex()}"
                self._unborn.add(node_id)
                self._save()
                there = NodeAffinitySchedulingStrategy(node_id, soft=False)
                actor = self._wards.start(ServeIngress, name, scheduling_strategy=there)
            error: Exception | None = await actor.open.remote(options, self._publisher.table)
        except RayError as death:
            error = death
        if error is None:
            self._unborn.discard(node_id)
            self._set(node_id, ProxyStatus.HEALTHY)
        else:
            self._end(node_id)
        return error

    def _end(self, node_id: str) -> None:
        self._unborn.discard(node_id)
        self._revisions.pop(node_id, None)
        self._wards.end(self._saved.ingresses.pop(node_id, ""))

    async def _keep(self, node_id: str, options: HTTPOptions) -> None:
        retry_s, complaint = _FIRST_RETRY_S, None
        with contextlib.suppress(*SESSION_ENDING):
            while True:
                if (error := await self._start(node_id, options)) is None:
                    retry_s, complaint = _FIRST_RETRY_S, None
                    await self._until_dead(node_id)
                elif type(error) is not complaint:
                    complaint = type(error)
                    logger.error("The HTTP ingress of node %s cannot start yet: %s", node_id, error)
                self._set(node_id, ProxyStatus.UNHEALTHY)
                await asyncio.sleep(retry_s)
                retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

    async def _until_dead(self, node_id: str) -> None:
        actor = self._actor(node_id)
        assert actor is not None
        feeding = spawn(self._feed(node_id, actor))
        try:
            await actor.until_dead.remote()
        except SESSION_ENDING:
            raise
        except RayError:
            self._end(node_id)
        finally:
            feeding.cancel()

    async def _feed(self, node_id: str, actor: ActorHandle[Any]) -> None:
        """One table at a time, so that a slow ingress skips those that it has missed."""
        with contextlib.suppress(RayError):
            while True:
                table = await self._publisher.after(self._revisions.get(node_id, -1))
                await actor.apply.remote(table)
                self._revisions[node_id] = table.revision
                self._news.announce()

    async def _retire(self, node_id: str) -> None:
        if keeper := self._keepers.pop(node_id, None):
            keeper.cancel()
        if (actor := self._actor(node_id)) is not None and node_id not in self._unborn:
            # It must still hear of replicas that stop, while its last requests finish.
            feeding = spawn(self._feed(node_id, actor))
            with contextlib.suppress(RayError, asyncio.TimeoutError):
                await asyncio.wait_for(actor.stop.remote(), _LONGEST_STOP_S)
            feeding.cancel()
        self._end(node_id)
        self.statuses.pop(node_id, None)
        self._news.announce()
