"""Sends one process's calls for one deployment to its replicas. All of it runs on one loop.

A call goes at once to a replica that has few of this router's calls. The replica has the last
word, since it alone sees every caller: when full it refuses, and later offers a slot. Calls wait
here, never at a replica, so each takes the first slot that comes free anywhere.
"""

from __future__ import annotations

import asyncio
from time import monotonic

from sunglint.exceptions import ActorDiedError
from sunglint.serve._autoscaling.meters import QueueMeter
from sunglint.serve._ids import DeploymentID
from sunglint.serve._routing import loan as _loan
from sunglint.serve._routing import wire
from sunglint.serve._routing.backlog import Backlog, Line
from sunglint.serve._routing.link import Call, Link
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.pool import Pool
from sunglint.serve._routing.table import Choice, Destination, Table, choose
from sunglint.serve._telemetry.router import RouterTelemetry, router_telemetry
from sunglint.serve._telemetry.traffic import RouterTraffic
from sunglint.serve.exceptions import BackPressureError, DeploymentUnavailableError

_RECONNECT_S = 0.5
_CONNECT_ATTEMPTS = 5
_RECONNECT_ATTEMPTS = 120
"""A replica that was reached before has died, and a controller that is restarting says so late."""
_PATIENCE_S = 1.0
"""How long a call waits for the replica of its model or session while another has room."""


class Router:
    def __init__(self, destination: Destination, node_id: str, lends: bool = False) -> None:
        self.destination = destination
        self.available = False
        """A call would have a replica, now or soon."""
        self.meter: QueueMeter | None = None
        self.loan: _loan.Loan | None = None
        self._node_id = node_id
        self._choice = Choice()
        self._secret = b""
        self._links: dict[str, Link] = {}
        self._connecting: dict[Link, float] = {}
        """The links on their first attempt, each with the time until which it is waited for."""
        self._attempt_ended = asyncio.Event()
        self._leaving: list[Link] = []
        self._failed_connects: dict[str, int] = {}
        self._reached: set[str] = set()
        self._pool = Pool()
        self._backlog = Backlog()
        self._unforeseen = 0
        """How many calls may have been accepted for slots that then proved to be taken."""
        self._offered: Link | None = None
        self._impatience: asyncio.TimerHandle | None = None
        self._rhythm = _loan.Rhythm() if lends else None
        self._telemetry: RouterTelemetry | None = None
        self._traffic = self._new_traffic()

    @property
    def idle(self) -> bool:
        return not self._links and not self._backlog.size

    def apply(self, table: Table) -> None:
        self._recall(self.loan)
        choice, former = choose(table, self.destination), self._choice
        self._choice, self._secret = choice, table.secret
        self.available = choice.worth_waiting and not choice.closed
        self._failed_connects = {
            key: count for key, count in self._failed_connects.items() if key in choice.alive
        }
        self._reached.intersection_update(choice.alive)
        self._pool.set_homes(route.replica_id for route in choice.usable)
        app, renamed = self.destination.app, choice.name != former.name
        if choice.exists and (renamed or not former.exists):
            self._telemetry = router_telemetry(app, choice.name, self._counts)
            self._traffic = self._new_traffic()
        if self.meter and (renamed or not choice.deployment.autoscales):
            self.meter.close()
            self.meter = None
        if choice.deployment.autoscales and not self.meter:
            self.meter = QueueMeter(app, choice.name)
            for link in self._links.values():
                for call in link.calls.values():
                    if not call.started:
                        self.meter.sent()
        self._connect()

    def refusal(self) -> Exception | None:
        """The error for a call that came now, which is then counted as rejected."""
        if not self.available:
            self._traffic.turn_away()
            return self._unavailable()
        return self._rejection() if self._excess() >= 0 and not self._pool.open else None

    def submit(self, call: Call) -> None:
        if call.cancelled:
            return
        if self.loan:
            self._recall(self.loan)
        if self._telemetry:
            self._telemetry.requested(call.request.route)
        if not self.available:
            self._traffic.turn_away()
            call.on_error(self._unavailable())
        elif call.request.model_id not in self._backlog.lines and (link := self._place(call)):
            self._start(link, call)
        elif self._excess() >= 0:
            call.on_error(self._rejection())
        else:
            self._enqueue(call)
            self.advance()
        if self._rhythm:
            self._rhythm.note_call(call, monotonic())

    def cancel(self, call: Call) -> None:
        self._recall(self.loan)
        call.cancelled = True
        if call.link is not None:
            call.link.send(wire.Cancel(call.request.call_id))
        elif self._backlog.remove(call):
            self.advance()

    def advance(self) -> None:
        """Send what can be sent, fail what never can, and hang up on replicas that are done."""
        backlog = self._backlog
        if backlog.size:
            self._dispatch()
            if self._unforeseen and (excess := min(self._unforeseen, self._excess())) > 0:
                for call in backlog.remove_newest(excess):
                    call.on_error(self._rejection())
            if not self._links and not self._choice.worth_waiting:
                self._fail_waiting(self._unavailable())
        elif self._rhythm and not self.loan and self._rhythm.deserves_loan(monotonic()):
            self._lend()
        self._unforeseen = 0
        if self.meter:
            self.meter.set(backlog.size)
        # A stopping replica serves until its callers hang up, so no request meets a closed door.
        for link in self._leaving:
            if not link.calls and not (backlog.size and link in self._pool):
                self._pool.discard(link)
                link.close()

    def on_ended(self, link: Link) -> None:
        self._pool.update(link)

    def on_refused(self, link: Link, call: Call | None) -> None:
        link.full = True
        self._pool.update(link)
        if call is not None:
            self._unforeseen += 1
            self._take_back(call)

    def on_slot_offered(self, link: Link, has_more: bool) -> None:
        link.full, self._offered = False, link
        self._pool.update(link)
        self._dispatch(only_one=not has_more)
        if self._offered:
            self._offered = None
            link.send(wire.DeclineSlot())
        elif self._backlog.size and not has_more:
            link.full = True
            self._pool.update(link)
            link.send(wire.WantSlot())

    def on_models(self, link: Link, model_ids: frozenset[str]) -> None:
        self._pool.discard(link)
        link.models = model_ids
        if not link.ready:
            link.ready = True
            self._end_attempt(link)
            self._failed_connects.pop(link.route.replica_id, None)
            self._reached.add(link.route.replica_id)
            if not link.wanted:
                self._leaving.append(link)
        if self._is_usable(link):
            self._pool.add(link)

    def on_link_down(self, link: Link) -> None:
        replica_id = link.route.replica_id
        self._recall(self.loan)
        if self._links.get(replica_id) is link:
            del self._links[replica_id]
        elif link not in self._leaving:
            return
        self._end_attempt(link)
        self._pool.discard(link)
        self._leaving = [each for each in self._leaving if each is not link]
        calls, link.calls = link.calls, {}
        for call in calls.values():
            if not call.started and link.knows_all_starts:
                self._take_back(call)
                continue
            if self.meter and not call.started:
                self.meter.read()
            call.link = None
            self._traffic.turn_away()
            message = f"Replica {replica_id} of {self.destination} died during this request."
            call.on_error(ActorDiedError(error_msg=message))
        if link.wanted:
            failures = self._failed_connects.get(replica_id, 0) + 1
            self._failed_connects[replica_id] = failures
            link.loop.call_later(_RECONNECT_S, self._reconnect, replica_id)
            most = _RECONNECT_ATTEMPTS if self._reached else _CONNECT_ATTEMPTS
            if failures >= most and not any(each.ready for each in self._links.values()):
                message = f"No replica of {self.destination} can be reached: {link.problem}"
                self._fail_waiting(DeploymentUnavailableError(self._deployment_id(), message))
        self.advance()

    async def until_connected(self) -> None:
        """Return once no call waits for a first connection."""
        while self._backlog.size and self._connecting:
            self._attempt_ended.clear()
            await self._attempt_ended.wait()

    def _end_attempt(self, link: Link) -> None:
        self._connecting.pop(link, None)
        self._attempt_ended.set()

    def _reconnect(self, replica_id: str) -> None:
        if replica_id in self._failed_connects and replica_id not in self._links:
            self._connect()

    def _connect(self) -> None:
        wanted = {route.replica_id: route for route in self._choice.usable}
        for replica_id, route in wanted.items():
            if replica_id not in self._links:
                local = route.address.tcp is None or route.address.node_id == self._node_id
                link = self._links[replica_id] = Link(self, route, self._secret, local)
                if replica_id not in self._failed_connects:
                    self._connecting[link] = monotonic() + _PATIENCE_S
                spawn(link.connect())
        self._leaving = [each for each in self._leaving if each not in self._links.values()]
        for replica_id, link in self._links.items():
            link.wanted = replica_id in wanted
            link.route = wanted.get(replica_id, link.route)
            if replica_id not in self._choice.alive:
                link.close()  # A lost machine closes no connection.
            if self._is_usable(link):
                self._pool.add(link)
            else:
                self._pool.discard(link)
            if not link.wanted and (link.ready or self._choice.exists):
                self._leaving.append(link)
        self.advance()

    def _is_usable(self, link: Link) -> bool:
        # The calls that a deleted deployment had accepted still go to its stopping replicas.
        return link.ready and not link.closed and (link.wanted or not self._choice.exists)

    def _dispatch(self, only_one: bool = False) -> None:
        """With `only_one`, stop once the slot on offer has been taken."""
        backlog = self._backlog
        while backlog.size and self._pool.open and (self._offered or not only_one):
            self._recall(self.loan)
            for line in backlog.lines.values():
                if link := self._place(call := line.first(), line):
                    break
            else:
                return self._await_impatience()
            backlog.remove(call)
            self._start(link, call)
        return None

    def _place(self, call: Call, line: Line | None = None) -> Link | None:
        request, pool = call.request, self._pool
        if request.model_id:
            holders = pool.holders(request.model_id)
            if link := pool.least_busy_of(holders):
                return link
            now = monotonic()
            if holders:
                # One more replica at a time, since each must load the model and may evict another.
                if line is None or now < line.since + _PATIENCE_S:
                    return None
                line.since = now
            elif any(now < until for until in self._connecting.values()):
                return None
            return pool.new_holder(request.model_id, request.call_id)
        if request.session_id and (home := self._links.get(pool.home(request.session_id) or "")):
            if home in pool.open:
                return home
            if monotonic() < self._connecting.get(home, 0):
                return None
        return pool.least_busy()

    def _await_impatience(self) -> None:
        """Every waiting call prefers a replica that has no room. Look again when one gives up."""
        if self._impatience:
            self._impatience.cancel()
        now = monotonic()
        times = [line.since + _PATIENCE_S for line in self._backlog.lines.values()]
        ahead = [time - now for time in (*times, *self._connecting.values()) if time > now]
        delay_s = min(ahead, default=0) + 0.001
        self._impatience = asyncio.get_running_loop().call_later(delay_s, self.advance)

    def _start(self, link: Link, call: Call) -> None:
        self._adopt(link, call)
        link.send(call.request, call.size)
        if link is self._offered:
            self._offered = None
        call.on_sent()

    def _adopt(self, link: Link, call: Call) -> None:
        call.link = link
        link.calls[call.request.call_id] = call
        if len(link.calls) >= link.route.max_ongoing_requests:
            self._pool.update(link)
        if self.meter and not call.started:
            self.meter.sent()

    def _take_back(self, call: Call) -> None:
        if self.meter:
            self.meter.read()
        call.link = None
        if not call.cancelled:
            self._enqueue(call)

    def _enqueue(self, call: Call) -> None:
        self._backlog.add(call, monotonic())
        self._traffic.enqueued(self._backlog.size)
        call.on_queued()

    def _lend(self) -> None:
        link = next(iter(self._pool.open), None)
        if link and link.local and link.wanted and not link.calls and (channel := link.lend()):
            loan = self.loan = _loan.Loan(link, channel, self._recall)
            self._term = link.loop.call_later(_loan.TERM_S + _loan.QUICK_S, self._recall, loan)

    def _recall(self, loan: _loan.Loan | None) -> None:
        if loan is None or loan is not self.loan or self._rhythm is None:
            return
        self._term.cancel()
        if not self._reclaim(loan, _loan.SUSPENDED_S):
            link = loan.link
            link.wanted = False
            self._pool.discard(link)
            self._links.pop(link.route.replica_id, None)
            link.loop.call_soon(self._connect)
            self._retire(loan)
        self.loan = None
        self._rhythm.note_loan(loan, monotonic())

    def _reclaim(self, loan: _loan.Loan, patience_s: float) -> bool:
        if (calls := loan.end(patience_s)) is None:
            return False
        for call in calls:
            self._adopt(loan.link, call)
        loan.link.take_back()
        if self._telemetry:
            for route in loan.routes:
                self._telemetry.requested(route)
        return True

    def _retire(self, loan: _loan.Loan) -> None:
        """Close a suspended borrower's link, once it has resumed and its call has ended."""
        if self._reclaim(loan, 0):
            self._leaving.append(loan.link)
            loan.link.loop.call_soon(self.advance)
        else:
            loan.link.loop.call_later(_loan.SUSPENDED_S, self._retire, loan)

    def _excess(self) -> int:
        """How far the queue is over its limit. A call that waits for a connection is not queued."""
        limit = self._choice.deployment.max_queued_requests
        if limit < 0 or self._backlog.size < limit:
            return -1
        coming = sum(link.route.max_ongoing_requests for link in self._connecting)
        return self._backlog.size - limit - coming

    def _rejection(self) -> BackPressureError:
        self._traffic.turn_away()
        if self.meter:
            self.meter.reject()
        limit = self._choice.deployment.max_queued_requests
        reply = self._choice.deployment.backpressure
        return BackPressureError(self._backlog.size, limit, reply.status_code, reply.retry_after_s)

    def _fail_waiting(self, error: Exception) -> None:
        for call in self._backlog.remove_newest(self._backlog.size):
            self._traffic.turn_away()
            call.on_error(error)

    def _unavailable(self) -> Exception:
        if self._choice.error is not None:
            message = f"The {self.destination} has no replica. {self._choice.error}"
        else:
            message = f"There is no {self.destination}: it was deleted, or Serve has stopped."
        return DeploymentUnavailableError(self._deployment_id(), message)

    def _deployment_id(self) -> DeploymentID:
        return DeploymentID(self.destination.deployment or self._choice.name, self.destination.app)

    def _new_traffic(self) -> RouterTraffic:
        named = self._deployment_id()
        return RouterTraffic(named.app_name, named.name, lambda: self._backlog.size)

    def _counts(self) -> tuple[int, int]:
        return self._backlog.size, sum(len(link.calls) for link in self._links.values())
