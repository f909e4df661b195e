"""The session's one actor that hears every dataset's claims, and answers with its ceilings.

It keeps nothing that its members would not say again, so a new one can always take its place.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.decorator import remote
from sunglint.core.engine import Engine
from sunglint.core.refs import ObjectRef
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.data._execution.preloading import DATA_MODULES
from sunglint.data._sharing import policy
from sunglint.data._sharing.claims import Claim, Grant
from sunglint.exceptions import RayError

logger = logging.getLogger("sunglint.data")

NAME = "data-sharing"
NAMESPACE = "sunglint"

_LINGER_S = 60
_MOST_MEMBERS = 100_000
_DEPARTURES_KEPT = 1000


@dataclass
class _Member:
    watch: asyncio.Task[None]
    number: int = -1
    claims: Sequence[Claim] = ()


class SharingCoordinator:
    """Owned by its event loop. It ends itself once no dataset has run for a while."""

    def __init__(self) -> None:
        self._engine = session.engine()
        self._nodes = self._engine.nodes()
        self._members: dict[str, _Member] = {}
        self._departed: deque[str] = deque(maxlen=_DEPARTURES_KEPT)
        self._grants: dict[str, Grant] = {}
        self._decided = asyncio.Event()
        self._stale = asyncio.Event()
        self._duties: list[asyncio.Task[None]] = []

    async def claim(
        self,
        name: str,
        number: int,
        claims: Sequence[Claim],
        known: Grant | None,
        lifeline: list[ObjectRef[None]],
    ) -> Grant | None:
        """Wait for a grant other than `known`. Return None if the member has spoken since.

        Calls may arrive in any order, so each has a `number`.
        """
        if name in self._departed:
            return None
        if name not in self._members:
            self._members[name] = _Member(asyncio.create_task(self._outlive(name, lifeline[0])))
        member = self._members[name]
        if number > member.number:
            member.number, member.claims = number, claims
            self._reconsider()
        while self._members.get(name) is member and member.number == number:
            if (grant := self._grants.get(name, known)) != known:
                return grant
            await self._decided.wait()
        return None

    async def leave(self, name: str) -> None:
        self._departed.append(name)
        if member := self._members.pop(name, None):
            member.watch.cancel()
        self._reconsider()

    async def claims(self) -> policy.Claims:
        return {name: member.claims for name, member in self._members.items()}

    def _reconsider(self) -> None:
        self._stale.set()
        if not self._duties:
            self._duties = [asyncio.create_task(each) for each in (self._decide(), self._follow())]
            for duty in self._duties:
                duty.add_done_callback(self._end)

    def _end(self, duty: asyncio.Task[None]) -> None:
        """Also if a duty has failed: members go on without a coordinator, but obey a stuck one."""
        if not duty.cancelled() and (error := duty.exception()):
            logger.warning("The coordinator of datasets failed, and will be replaced: %r", error)
        with contextlib.suppress(RayError):
            if own := self._engine.current_actor():
                self._engine.kill_actor(own[0], no_restart=True)

    async def _decide(self) -> None:
        """One decision serves all the news that came during the one before."""
        while True:
            try:
                await asyncio.wait_for(self._stale.wait(), None if self._members else _LINGER_S)
            except asyncio.TimeoutError:
                return
            self._stale.clear()
            claims = await self.claims()
            self._grants = policy.grants(self._nodes, claims)
            self._decided.set()
            self._decided = asyncio.Event()
            self._engine.request_nodes(NAME, policy.node_requests(claims))

    async def _follow(self) -> None:
        with contextlib.suppress(RayError):  # The session is ending.
            while True:
                change = self._engine.nodes_changed()
                self._nodes = self._engine.nodes()
                self._stale.set()
                await change

    async def _outlive(self, name: str, lifeline: ObjectRef[None]) -> None:
        with contextlib.suppress(RayError):
            await lifeline
        await self.leave(name)


def find_or_start(engine: Engine) -> ActorHandle[SharingCoordinator]:
    if found := engine.find_actor(NAME, NAMESPACE):
        return ActorHandle(*found)
    # On the head, it keeps no node from being scaled down.
    head = NodeAffinitySchedulingStrategy(engine.nodes()[0].node_id, soft=True)
    coordinator = remote(SharingCoordinator).options(
        name=NAME,
        namespace=NAMESPACE,
        get_if_exists=True,
        lifetime="detached",
        max_concurrency=_MOST_MEMBERS,
        scheduling_strategy=head,
        enable_task_events=False,
        _preload=DATA_MODULES,
    )
    return coordinator.remote()
