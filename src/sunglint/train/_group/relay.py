"""Carries calls to workers that cannot take any, because their loops have their only thread.

Some engines give an actor either its main thread or side threads, never both. There, threads of
the worker's own fetch the controller's calls from this actor, and bring back the answers. Both
travel pickled, so the relay imports none of the user's code.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import pickle
import threading
from collections import defaultdict
from typing import Any, NamedTuple

from sunglint.core import objects, pickling
from sunglint.core.actor_class import method
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef
from sunglint.core.remote_errors import task_error
from sunglint.exceptions import RayError
from sunglint.train._errors import is_death


class _Outcome(NamedTuple):
    failed: bool
    pickled: bytes


class _Sealed:
    """Becomes the value itself in the process that receives it."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)


class _Mailbox:
    def __init__(self) -> None:
        self.requests: asyncio.Queue[tuple[int, bytes]] = asyncio.Queue()
        self.outcomes: dict[int, asyncio.Future[_Outcome | None]] = {}
        self.is_dead = False


class Relay:
    def __init__(self) -> None:
        self._mailboxes: defaultdict[int, _Mailbox] = defaultdict(_Mailbox)
        self._numbers = itertools.count()

    @method(enable_task_events=False)
    async def call(self, address: int, request: bytes) -> Any:
        """Returns None if the worker has died, which the caller learns from its loop."""
        mailbox, number = self._mailboxes[address], next(self._numbers)
        if mailbox.is_dead:
            return None
        future = mailbox.outcomes[number] = asyncio.get_running_loop().create_future()
        mailbox.requests.put_nowait((number, request))
        if (outcome := await future) is None:
            return None
        if outcome.failed:
            raise pickle.loads(outcome.pickled)
        return _Sealed(outcome.pickled)

    @method(enable_task_events=False)
    async def take(self, address: int, done: tuple[int, _Outcome] | None) -> tuple[int, bytes]:
        """Answer the last call, and wait for the next."""
        mailbox = self._mailboxes[address]
        if done is not None and (future := mailbox.outcomes.pop(done[0], None)):
            future.set_result(done[1])
        return await mailbox.requests.get()

    @method(enable_task_events=False)
    async def follow(self, address: int, call: list[ObjectRef[Any]]) -> None:
        """Learn from a direct call to the worker whether it dies."""
        try:
            await call[0]
        except Exception as error:
            if is_death(error):
                mailbox = self._mailboxes[address]
                mailbox.is_dead = True
                while mailbox.outcomes:
                    mailbox.outcomes.popitem()[1].set_result(None)


def request(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    return pickling.dumps((method, args, kwargs))


def listen(relay: ActorHandle[Relay], address: int, threads: int, worker: object) -> None:
    """In the worker: serve its calls from now on."""

    def serve() -> None:
        done = None
        with contextlib.suppress(RayError):  # The relay ends with the group.
            while True:
                number, pickled = objects.get(relay.take.remote(address, done))
                done = number, _perform(worker, pickled)

    for _ in range(threads):
        threading.Thread(target=serve, name="train-relay", daemon=True).start()


def _perform(worker: object, pickled: bytes) -> _Outcome:
    try:
        name, args, kwargs = pickle.loads(pickled)
        named = {key: _resolved(value) for key, value in kwargs.items()}
        value = getattr(worker, name)(*map(_resolved, args), **named)
        return _Outcome(False, pickling.dumps(value))
    except BaseException as error:
        return _Outcome(True, pickling.dumps(task_error("TrainWorker", error)))


def _resolved(argument: Any) -> Any:
    return objects.get(argument) if isinstance(argument, ObjectRef) else argument
