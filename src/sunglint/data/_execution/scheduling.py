"""Drives a tree of operators, and streams its output.

It runs on the reader's thread. Each time that the reader asks for a piece, this collects what has
finished and starts what there is room for. Tasks are queued behind those that run, and run on while
the reader is away, so the CPUs stay busy until they are far enough ahead of it.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from sunglint.core import objects
from sunglint.data._execution.allotment import Allotment
from sunglint.data._execution.budget import Room, queue_bytes
from sunglint.data._execution.map_operator import MapOperator
from sunglint.data._execution.operators import Handlers, Operator, tree
from sunglint.data._execution.subcluster import Subcluster
from sunglint.data._execution.submitter import TICK_S, Submitter
from sunglint.data._plan.nodes import Pieces
from sunglint.data._sharing.claims import Claim
from sunglint.data._sharing.membership import Membership

_RECLAIM_AFTER_S = 0.2


class Scheduler:
    def __init__(self, last: Operator, submitter: Submitter) -> None:
        self._last = last
        self._submitter = submitter
        remote = [each for each in tree(last) if isinstance(each, MapOperator)]
        self._allotment = Allotment(remote[::-1], submitter)
        self._working: list[MapOperator] = []
        self._membership = Membership(submitter.engine, self._claims)
        self._turn = threading.RLock()
        """Keeps the membership's thread from the operators while the reader's changes them."""
        self._away_since: float | None = None
        self._was_starved = False
        """It has stood still beside other datasets' paused tasks, and so borrows their CPUs."""

    def stream(self) -> Pieces:
        with self._membership:
            try:
                yield from self._stream()
            finally:
                with self._turn:
                    self._working = []

    def _stream(self) -> Pieces:
        last, submitter = self._last, self._submitter
        while True:
            self._advance()
            submitter.on_news()
            if last.exhausted:
                return
            if not last.output:
                self._wait()
            elif not self._collect(self._handlers()):
                # Workers that had finished have their next tasks before the reader has its piece.
                pieces = [last.output.take()]
                self._advance()
                self._note_reader(is_away=True)
                try:
                    yield pieces.pop()
                finally:
                    self._note_reader(is_away=False)
                if not submitter.connected:
                    raise RuntimeError("The session was shut down while a dataset was being read.")

    def _note_reader(self, is_away: bool) -> None:
        with self._turn:
            self._away_since = time.monotonic() if is_away else None
            for operator in self._working:
                operator.subcluster.paused_cpus = 0
            for operator in self._working if is_away else ():
                operator.subcluster.paused_cpus += operator.kept_cpus

    def _claims(self) -> list[Claim]:
        """Called on the membership's thread, which must shrink the pools if the reader cannot."""
        with self._turn:
            if not self._working:
                return []
            if self._away_since is None:
                return self._allotment.claims(away_s=0)
            self._allotment.follow(self._membership.grant)
            for operator in self._working:
                operator.shed()
            return self._allotment.claims(time.monotonic() - self._away_since)

    def _advance(self) -> None:
        """Let operators act until none can. Later ones go first, as they free memory."""
        with self._turn:
            self._allotment.follow(self._membership.grant)
            while True:
                active = list(tree(self._last, active_only=True))
                self._working = [o for o in active if isinstance(o, MapOperator) and not o.finished]
                rooms = self._rooms(active)
                if not any(operator.advance(rooms(operator)) for operator in active):
                    break
            self._allotment.note_use()
        self._membership.stir()

    def _rooms(self, active: list[Operator]) -> Callable[[Operator], Room]:
        working: dict[Subcluster, float] = defaultdict(float)
        loan = self._paused_elsewhere if self._was_starved else 0.0
        for operator in self._working:
            load = operator.load
            working[operator.subcluster] += load.working
            loan += load.kept - load.borrowed
        nbytes = self._allotment.memory_budget - sum(operator.held_bytes for operator in active)
        queue = queue_bytes(self._allotment.memory_budget, len(self._working))

        def room(operator: Operator) -> Room:
            cpus = math.inf
            if isinstance(operator, MapOperator) and (used := working[operator.subcluster]):
                cpus = self._allotment.task_cpus[operator.subcluster] - used
            return Room(cpus, nbytes, queue, loan)

        return room

    @property
    def _paused_elsewhere(self) -> float:
        return grant.paused_cpus if (grant := self._membership.grant) else 0

    def _handlers(self) -> Handlers:
        handlers: Handlers = {}
        for operator in self._working:
            handlers |= operator.handlers()
        return handlers

    def _collect(self, handlers: Handlers) -> bool:
        waitables = list(handlers)
        ready, _ = objects.wait(waitables, num_returns=len(waitables), timeout=0, fetch_local=False)
        with self._turn:
            for waitable in ready:
                handlers[waitable]()
        return bool(ready)

    def _wait(self) -> None:
        handlers = self._handlers()
        assert handlers, "Every operator is idle, and the plan has not finished."
        some_are_paused = any(operator.load.kept for operator in self._working)
        tick_s = _RECLAIM_AFTER_S if some_are_paused or self._was_starved else TICK_S
        if self._submitter.wait(list(handlers), self._busy, tick_s, lambda: self._tick(handlers)):
            self._collect(handlers)

    def _tick(self, waited_for: Handlers) -> bool:
        """Time alone ends idle actors and frees stuck tasks. Return whether anything changed."""
        if self._paused_elsewhere and not any(each.is_running for each in self._working):
            self._was_starved = True
        rooms = self._rooms([*self._working])
        with self._turn:
            for operator in self._working:
                may_borrow = rooms(operator).loan > 0 or operator.allowance.borrows
                if may_borrow and operator.reclaim(rooms(operator)):
                    return True
        self._advance()
        return self._handlers().keys() != waited_for.keys()

    def _busy(self) -> str:
        return " and ".join(each.name for each in reversed(self._working) if each.handlers())
