"""One execution's link to the coordinator, on a thread of its own.

The execution never waits for it, and runs without ceilings until it has a grant. The thread also
speaks for an execution whose reader is away, when none of the execution's own code runs.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue

from sunglint.core import session
from sunglint.core.engine import Engine
from sunglint.data._sharing.claims import Claim, Grant
from sunglint.exceptions import RayError

logger = logging.getLogger("sunglint.data")

JOIN_AFTER_S = 0.5
"""An execution that ends sooner is not worth a message."""
AWAY_S = 0.5
"""A reader that has not come back for this long needs no tasks."""
GONE_S = 10.0
"""One that has not come back for this long needs no more than one actor of a pool."""

_BETWEEN_CLAIMS_S = 0.1
_FIRST_RETRY_S = 0.2
_LAST_RETRY_S = 30.0
_LEAVING_S = 5.0
_NAP_S = 0.05

_joined: weakref.WeakSet[Membership] = weakref.WeakSet()
_joined_lock = threading.Lock()
_hooked: Engine | None = None


class Membership:
    """A context manager. `claims` is called on the membership's thread."""

    def __init__(self, engine: Engine, claims: Callable[[], Sequence[Claim]]) -> None:
        self.grant: Grant | None = None
        self._engine = engine
        self._claims = claims
        self._stirred_at = 0.0
        self._news = threading.Event()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sunglint-sharing", daemon=True)

    def __enter__(self) -> Membership:
        _doorway.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._news.set()

    def stir(self) -> None:
        """The claims may have changed."""
        self._stirred_at = time.monotonic()
        if not self._news.is_set():
            self._news.set()

    def _run(self) -> None:
        pause = 0.0
        while not self._ended.wait(pause) and session.current is self._engine:
            _leave_before_shutdown(self)
            try:
                self._attend()
            except RayError as error:
                logger.debug("A dataset lost the coordinator, and goes on without it: %s", error)
            finally:
                pause = min(_FIRST_RETRY_S + (0 if self.grant else 2 * pause), _LAST_RETRY_S)
                self.grant = None

    def _attend(self) -> None:
        from sunglint.data._sharing.coordinator import find_or_start  # It imports asyncio.

        name, numbers = uuid.uuid4().hex, itertools.count()
        coordinator, lifeline = find_or_start(self._engine), self._engine.lifeline()
        answer: Future[Grant | None] | None = None
        told = None
        try:
            while not self._ended.is_set() and session.current is self._engine:
                self._news.clear()
                if answer is not None and answer.done():
                    self.grant, answer = answer.result(), None
                    if self.grant is None:
                        return  # It has taken this process for dead.
                if (claims := self._claims()) != told or answer is None:
                    call = coordinator.claim.remote(
                        name, next(numbers), claims, self.grant, [lifeline]
                    )
                    told, answer = claims, call.future()
                    answer.add_done_callback(lambda _: self._news.set())
                if not self._ended.wait(_BETWEEN_CLAIMS_S):
                    self._news.wait(self._until_next_look())
        finally:
            if session.current is self._engine:
                with contextlib.suppress(RayError):
                    # Taking the futures keeps the engine from reporting their errors as unread.
                    coordinator.leave.remote(name).future()
                    lifeline.future()
                    self._engine.cancel(lifeline, force=False, recursive=False)

    def _until_next_look(self) -> float | None:
        quiet_s = time.monotonic() - self._stirred_at
        marks = (mark + _BETWEEN_CLAIMS_S for mark in (AWAY_S, GONE_S))
        return next((mark - quiet_s for mark in marks if mark > quiet_s), None)


class _Doorway:
    """Starts each membership's thread when it is due, as starting one would slow a tiny dataset."""

    def __init__(self) -> None:
        self._waiting: SimpleQueue[tuple[float, weakref.ref[Membership], threading.Event]]
        self._waiting = SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, member: Membership) -> None:
        self._waiting.put((time.monotonic() + JOIN_AFTER_S, weakref.ref(member), member._ended))
        if self._thread is None or not self._thread.is_alive():  # A fork has no threads.
            self._thread = threading.Thread(target=self._run, name="sunglint-joining", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            due, member, ended = self._waiting.get()
            if not ended.is_set():
                time.sleep(_NAP_S)  # Executions that come and go meanwhile wake nobody.
            if not ended.wait(due - time.monotonic()):
                self._admit(member())

    @staticmethod
    def _admit(member: Membership | None) -> None:
        if member is not None:
            member._thread.start()


_doorway = _Doorway()


def _leave_before_shutdown(member: Membership) -> None:
    """Ray ends a process that disconnects while another of its threads is in a call."""
    global _hooked
    with _joined_lock:
        _joined.add(member)
        if _hooked is not member._engine:
            _hooked = member._engine
            session.before_shutdown(_leave_all)


def _leave_all() -> None:
    with _joined_lock:
        members = list(_joined)
    for member in members:
        member.__exit__()
        member._thread.join(_LEAVING_S)
