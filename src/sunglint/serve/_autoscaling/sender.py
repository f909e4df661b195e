"""The one thread of a process that sends its meters' readings to the controller.

It is a thread of its own, so that a handler which blocks its event loop is still reported. It
sleeps until a meter changes, reports at once, and then pauses. A lifeline tells the controller
of this process's end, and a call that stays pending tells this process of a new controller.
"""

from __future__ import annotations

import concurrent.futures
import itertools
import logging
import os
import threading
import time
import uuid
from typing import TYPE_CHECKING, Any

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.engine import Engine
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import RayError
from sunglint.serve import context
from sunglint.serve._autoscaling.reports import Receipt, Report
from sunglint.serve._control.launch import find_controller

if TYPE_CHECKING:
    from sunglint.serve._autoscaling.meters import Meter

logger = logging.getLogger("sunglint.serve")

_RETRY_S = 0.5
_TRIES_WHEN_IDLE = 20
"""A meter with requests tries until it is heard. An idle one gives up, since silence means idle."""
_GATHER_EVERY_S = 1.0

_lock = threading.Lock()
_sender: Sender | None = None


class Sender:
    def __init__(self, engine: Engine | None) -> None:
        self.engine = engine
        self._name = uuid.uuid4().hex
        self._numbers = itertools.count()
        self._meters: dict[Meter, int] = {}
        """Each with how often in a row it has gone unheard."""
        self._stirred: set[Meter] = set()
        self._news = threading.Event()
        self._ended = False
        self._has_routers = self._was_given_up = False
        self._lifeline: list[ObjectRef[None]] = []
        self._controller: ActorHandle[Any] | None = None
        self._controller_life: str | None = None
        self._attendance: concurrent.futures.Future[None] | None = None
        if engine is not None:
            session.before_shutdown(self._end)
            threading.Thread(
                target=self._run, args=[engine], name="serve-load", daemon=True
            ).start()

    def add(self, meter: Meter, *, is_router: bool) -> None:
        self._meters[meter] = 0
        self._has_routers |= is_router

    def stir(self, meter: Meter) -> None:
        self._stirred.add(meter)
        self._news.set()

    def _end(self) -> None:
        self._ended = True
        self._news.set()

    def _run(self, engine: Engine) -> None:
        while self._news.wait() and not self._ended and session.current is engine:
            self._news.clear()
            self._notice_new_controller()
            meters = [self._stirred.pop() for _ in range(len(self._stirred))]
            if meters := [meter for meter in meters if meter in self._meters]:
                time.sleep(self._report(engine, meters))

    def _notice_new_controller(self) -> None:
        if self._attendance is None or not self._attendance.done():
            return
        self._attendance = self._controller = None
        self._restate()

    def _restate(self) -> None:
        for meter in list(self._meters):
            self.stir(meter)

    def _report(self, engine: Engine, meters: list[Meter]) -> float:
        """Return how long to pause."""
        loads = [meter.take() for meter in meters]
        try:
            node_id = engine.identity().node_id
            report = Report(self._name, next(self._numbers), node_id, time.monotonic(), loads)
            receipt = self._send(engine, report)
        except Exception as error:
            if not isinstance(error, RayError) and not self._ended:
                logger.warning("The load on a deployment could not be reported: %r", error)
            receipt = self._controller = None
        for meter, load in zip(meters, loads, strict=True):
            if load.last:
                del self._meters[meter]
            elif receipt is not None and meter.source not in receipt.unknown:
                self._meters[meter] = 0
            else:
                self._meters[meter] += 1
                if meter.busy or self._meters[meter] < _TRIES_WHEN_IDLE:
                    self.stir(meter)
        return _RETRY_S if receipt is None else receipt.pause_s

    def _send(self, engine: Engine, report: Report) -> Receipt | None:
        self._controller = self._controller or find_controller(engine)
        if self._controller is None:
            return None
        if self._has_routers and not self._lifeline:
            # The controller knows of a replica's end already, and a lifeline may cost a process.
            if context._current is not None and not self._was_given_up:
                report.replica = context._current.replica_tag
            else:
                self._lifeline, self._attendance = [engine.lifeline()], None
        if self._attendance is None:
            # Or a process that died right after its first report would count for ever.
            report.lifeline = self._lifeline
        answer = self._controller.report_load.remote(report).future()
        while not concurrent.futures.wait([answer], _GATHER_EVERY_S).done and not self._ended:
            for meter in list(self._meters):
                meter.gather()
        receipt: Receipt = answer.result(0)
        if receipt.taken_for_dead:
            self._name, self._lifeline, self._was_given_up = uuid.uuid4().hex, [], True
            self._restate()
            return None
        if receipt.life != self._controller_life:
            if self._controller_life is not None:
                self._restate()
            self._controller_life, self._attendance = receipt.life, None
        if self._attendance is None:
            # Its failure is news enough, and Ray would warn of a retry when Serve shuts down.
            attend = self._controller.attend_load.options(max_task_retries=0)
            self._attendance = attend.remote(self._name, receipt.life, self._lifeline).future()
            self._attendance.add_done_callback(lambda _: self._news.set())
        return receipt


def current() -> Sender:
    global _sender
    with _lock:
        if _sender is None or _sender.engine is not session.current:
            _sender = Sender(session.current)
        return _sender


def _forget_after_fork() -> None:
    global _lock, _sender
    _lock, _sender = threading.Lock(), None


os.register_at_fork(after_in_child=_forget_after_fork)
