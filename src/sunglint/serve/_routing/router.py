"""Sends one process's calls for one deployment to its replicas. All of it runs on one loop.

A call goes at once to the replica that has the fewest of this router's calls. The replica has the
last word, since it alone sees every caller: when full it refuses, and later offers a slot. Calls
wait here, never at a replica, so each takes the first slot that comes free anywhere.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from typing import Any

from msgspec import msgpack

from sunglint.exceptions import ActorDiedError
from sunglint.serve._routing import http_messages, wire
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.table import Choice, Destination, ReplicaRoute, Table, choose
from sunglint.serve.exceptions import DeploymentUnavailableError

_CONNECT_TIMEOUT_S = 5.0
_RECONNECT_S = 0.5
_CONNECT_ATTEMPTS = 5

next_call_id = itertools.count().__next__
"""Ids rise, so a call that comes back from a replica regains its place in the queue."""


class Call:
    """One request on its way. Subclasses take its outcome."""

    __slots__ = ("cancelled", "link", "request", "size", "started")

    def __init__(self, request: wire.Request, size: int) -> None:
        self.request = request
        self.size = size
        self.link: Link | None = None
        self.started = False
        self.cancelled = False

    def on_reply(self, reply: Any) -> None:
        raise NotImplementedError

    def on_error(self, error: Exception) -> None:
        raise NotImplementedError


class Link(wire.Connection):
    """The connection to one replica."""

    role, peer_role = b"caller", b"replica"
    decoder = msgpack.Decoder(list[wire.ToCaller | http_messages.ToCaller])

    def __init__(self, router: Router, route: ReplicaRoute, secret: bytes, local: bool) -> None:
        super().__init__(secret)
        self.router = router
        self.route = route
        self.local = local
        self.calls: dict[int, Call] = {}
        self.models: frozenset[str] = frozenset()
        self.wanted = True
        self.full = False
        """Other callers fill the replica, and this one is in line for a slot."""
        self.problem = "it closed the connection"

    async def connect(self) -> None:
        address = self.route.address
        try:
            if self.local or address.tcp is None:
                await self.loop.create_unix_connection(lambda: self, address.path)
            else:
                connecting = self.loop.create_connection(lambda: self, *address.tcp)
                await asyncio.wait_for(connecting, _CONNECT_TIMEOUT_S)
        except (OSError, asyncio.TimeoutError) as error:
            self.problem = f"{address.path if self.local else address.tcp}: {error!r}"
            self.closed = True
            self.on_closed()

    def start(self, call: Call) -> None:
        call.link = self
        self.calls[call.request.call_id] = call
        self.send(call.request, call.size)

    def on_authenticated(self) -> None:
        self.router.on_link_up(self)

    def on_messages(self, messages: list[wire.ToCaller]) -> None:
        calls = self.calls
        for message in messages:
            if isinstance(message, wire.Started):
                for call_id in message.call_ids:
                    calls[call_id].started = True
            elif isinstance(message, wire.SlotOffered):
                self.router.on_slot_offered(self)
            elif isinstance(message, wire.Refused):
                self.full = True
                self.router.enqueue(calls.pop(message.call_id))
            elif isinstance(message, wire.Models):
                self.models = message.model_ids
            elif message.more:
                calls[message.call_id].on_reply(message)
            else:
                call = calls.pop(message.call_id)
                call.link = None
                call.on_reply(message)
        self.router.advance()

    def on_closed(self) -> None:
        self.router.on_link_down(self)


class Router:
    def __init__(self, destination: Destination, node_id: str) -> None:
        self.destination = destination
        self._node_id = node_id
        self._choice = Choice()
        self._secret = b""
        self._links: dict[str, Link] = {}
        self._usable: list[Link] = []
        self._leaving: list[Link] = []
        self._failed_connects: dict[str, int] = {}
        self._turn = 0
        self._waiting: dict[int, Call] = {}
        self._order: list[int] = []
        """A heap of the waiting calls' ids. Those of cancelled calls stay until they surface."""

    @property
    def available(self) -> bool:
        """Whether a call would have a replica, now or soon."""
        return self._choice.exists and self._choice.error is None

    @property
    def idle(self) -> bool:
        return not self._links and not self._waiting

    def apply(self, table: Table) -> None:
        self._choice, self._secret = choose(table, self.destination), table.secret
        self._failed_connects = {
            key: count for key, count in self._failed_connects.items() if key in self._choice.alive
        }
        self._connect()

    def submit(self, call: Call) -> None:
        if call.cancelled:
            return
        if not self.available:
            call.on_error(self._unavailable())
        elif not self._waiting and (link := self._pick()):
            link.start(call)
        else:
            self.enqueue(call)

    def cancel(self, call: Call) -> None:
        call.cancelled = True
        if call.link is not None:
            call.link.send(wire.Cancel(call.request.call_id))
        elif self._waiting.pop(call.request.call_id, None):
            if len(self._order) > 2 * len(self._waiting):
                self._order = sorted(self._waiting)
            self.advance()

    def enqueue(self, call: Call) -> None:
        call.link = None
        if not call.cancelled:
            self._waiting[call.request.call_id] = call
            heapq.heappush(self._order, call.request.call_id)

    def advance(self) -> None:
        """Send what can be sent, fail what never can, and hang up on replicas that are done."""
        while self._waiting and (link := self._pick()):
            link.start(self._next())
        if self._waiting and not self._links and not self.available:
            self._fail_waiting(self._unavailable())
        # A stopping replica serves until its callers hang up, so no request meets a closed door.
        for link in self._leaving:
            if not link.calls and not (self._waiting and link in self._usable):
                link.close()

    def on_slot_offered(self, link: Link) -> None:
        if self._waiting and link in self._usable and not link.closed:
            link.start(self._next())
            link.full = bool(self._waiting)
            if link.full:
                link.send(wire.WantSlot())
        else:
            link.full = False
            link.send(wire.DeclineSlot())

    def on_link_up(self, link: Link) -> None:
        self._failed_connects.pop(link.route.replica_id, None)
        self._sort_links()

    def on_link_down(self, link: Link) -> None:
        replica_id = link.route.replica_id
        if self._links.get(replica_id) is not link:
            return
        del self._links[replica_id]
        calls, link.calls = link.calls, {}
        for call in calls.values():
            # Over TCP, word that a call had started can be lost with the machine.
            if call.started or not link.local:
                call.link = None
                message = f"Replica {replica_id} of {self.destination} died during this request."
                call.on_error(ActorDiedError(error_msg=message))
            else:
                self.enqueue(call)
        if link.wanted:
            failures = self._failed_connects.get(replica_id, 0) + 1
            self._failed_connects[replica_id] = failures
            link.loop.call_later(_RECONNECT_S, self._connect)
            if failures >= _CONNECT_ATTEMPTS and not any(
                other.authenticated for other in self._links.values()
            ):
                message = f"No replica of {self.destination} can be reached: {link.problem}"
                self._fail_waiting(DeploymentUnavailableError(message))
        self._sort_links()

    def _connect(self) -> None:
        wanted = {route.replica_id: route for route in self._choice.usable}
        for replica_id, route in wanted.items():
            if replica_id not in self._links:
                local = route.address.tcp is None or route.address.node_id == self._node_id
                link = self._links[replica_id] = Link(self, route, self._secret, local)
                spawn(link.connect())
        for replica_id, link in list(self._links.items()):
            link.wanted = replica_id in wanted
            if replica_id not in self._choice.alive:
                link.close()  # A lost machine closes no connection.
        self._sort_links()

    def _sort_links(self) -> None:
        # The calls that a deleted deployment had accepted still go to its stopping replicas.
        deleted = not self._choice.exists
        links = self._links.values()
        self._usable = [link for link in links if link.authenticated and (link.wanted or deleted)]
        self._leaving = [
            link for link in links if not link.wanted and (link.authenticated or not deleted)
        ]
        self.advance()

    def _pick(self) -> Link | None:
        best, links = None, self._usable
        self._turn += 1
        for offset in range(len(links)):
            link = links[(self._turn + offset) % len(links)]
            load = len(link.calls)
            if link.full or link.closed or load >= link.route.max_ongoing_requests:
                continue
            if load == 0:
                return link
            if best is None or load < len(best.calls):
                best = link
        return best

    def _next(self) -> Call:
        while (call := self._waiting.pop(heapq.heappop(self._order), None)) is None:
            pass
        return call

    def _fail_waiting(self, error: Exception) -> None:
        waiting, self._waiting, self._order = self._waiting, {}, []
        for call in waiting.values():
            call.on_error(error)

    def _unavailable(self) -> Exception:
        if self._choice.error is not None:
            return DeploymentUnavailableError(
                f"The {self.destination} has no replica. {self._choice.error}"
            )
        return DeploymentUnavailableError(
            f"There is no {self.destination}: it was deleted, or Serve has stopped."
        )


class Routers:
    """This process's routers, kept up to date with the newest table that it has seen."""

    def __init__(self, node_id: str) -> None:
        self.table = Table()
        self._node_id = node_id
        self._routers: dict[Destination, Router] = {}

    def apply(self, table: Table) -> bool:
        if table.revision <= self.table.revision:
            return False
        self.table = table
        for destination, router in list(self._routers.items()):
            router.apply(table)
            if router.idle and not router.available:
                del self._routers[destination]
        return True

    def __getitem__(self, destination: Destination) -> Router:
        router = self._routers.get(destination)
        if router is None:
            router = self._routers[destination] = Router(destination, self._node_id)
            router.apply(self.table)
        return router
