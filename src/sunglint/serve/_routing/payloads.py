"""Pickles the values of handle calls, and gets the refs and actor handles within them across.

An engine counts the holders of a ref only while it travels in the engine's own calls. Pickled by
hand, it would have to be kept for good. So these go apart from the bytes: the sender leaves them
with an actor, the locker, which starts when it is first needed, and the receiver takes them out.
"""

from __future__ import annotations

import asyncio
import contextlib
import io
import pickle
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from sunglint.core import pickling, session
from sunglint.core.actor_handle import ActorHandle, ActorMethod, kill
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import ObjectLostError
from sunglint.serve._control.wards import NAMESPACE, actor_class
from sunglint.serve._routing import wire

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""Types that plain `pickle` handles, and that can hide no ref."""

_COUNTED = (ObjectRef, ActorHandle, ActorMethod)
_ARRIVAL_S = 60.0


def pack(value: Any) -> tuple[bytes, Sequence[Any]]:
    """The value's pickle, and the refs and actor handles that were left out of it."""
    if type(value) in ATOMS:
        return pickle.dumps(value, 5), ()
    file = io.BytesIO()
    pickler = _Pickler(file)
    counted = pickler.counted = []
    pickler.dump(value)
    return file.getvalue(), counted


def unpack(data: bytes, counted: Sequence[Any]) -> Any:
    if not counted:
        return pickle.loads(data)
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.counted = counted
    return unpickler.load()


class _Pickler(pickling.Pickler):
    counted: list[Any]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _COUNTED):
            self.counted.append(value)
            return _left_out, (len(self.counted) - 1,)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    counted: Sequence[Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _left_out.__name__):
            return self.counted.__getitem__
        return super().find_class(module, name)


def _left_out(index: int) -> NoReturn:
    raise pickle.UnpicklingError(f"Ref {index} of this value has not come with it.")


class ServeLocker:
    def __init__(self, controller: ActorHandle[Any]) -> None:
        self._controller = controller
        self._parcels: dict[str, asyncio.Future[Sequence[Any]]] = defaultdict(asyncio.Future)
        self._ending: asyncio.Task[None] | None = None

    async def keep(self, key: str, counted: Sequence[Any]) -> None:
        self._ending = self._ending or asyncio.create_task(self._end_with_serve())
        self._parcels[key].set_result(counted)

    async def take(self, key: str) -> Sequence[Any]:
        """A receiver can be quicker than the sender's `keep`."""
        parcel = self._parcels[key]
        try:
            if not parcel.done():
                await asyncio.wait([parcel], timeout=_ARRIVAL_S)
        finally:
            self._parcels.pop(key, None)
        if not parcel.done():
            raise ObjectLostError("The refs in a handle call were lost on their way. Call again.")
        return parcel.result()

    async def drop(self, key: str, after: None) -> None:
        self._parcels.pop(key, None)

    async def _end_with_serve(self) -> None:
        with contextlib.suppress(Exception):
            await self._controller.until_dead.remote()
        if me := session.engine().current_actor():
            kill(ActorHandle(*me))


class Deposit(NamedTuple):
    parcel: wire.Parcel
    kept: ObjectRef[None]


class Locker:
    """This process's way to the locker that belongs to one controller."""

    def __init__(self, controller: ActorHandle[Any]) -> None:
        self._controller = controller
        self._actor: ActorHandle[Any] | None = None

    def leave(self, data: bytes, counted: Sequence[Any]) -> Deposit:
        key = uuid.uuid4().hex
        return Deposit(wire.Parcel(key, data), self._find().keep.remote(key, counted))

    async def hand_in(self, data: bytes, counted: Sequence[Any]) -> wire.Parcel:
        """Like `leave`, for a process that may end as soon as it has sent the parcel."""
        deposit = self.leave(data, counted)
        try:
            await deposit.kept
        except asyncio.CancelledError:
            self.drop(deposit)
            raise
        return deposit.parcel

    def take(self, parcel: wire.Parcel) -> ObjectRef[Sequence[Any]]:
        """From here on the engine counts them, so they go if the ref is dropped unread."""
        ref: ObjectRef[Sequence[Any]] = self._find().take.remote(parcel.key)
        return ref

    def drop(self, deposit: Deposit) -> None:
        self._find().drop.remote(deposit.parcel.key, deposit.kept)

    def _find(self) -> ActorHandle[Any]:
        if self._actor is None:
            locker = actor_class(ServeLocker).options(
                name=f"SERVE_LOCKER:{self._controller._actor_id.hex()}",
                namespace=NAMESPACE,
                lifetime="detached",
                get_if_exists=True,
                max_restarts=-1,
                max_task_retries=-1,
            )
            self._actor = locker.remote(self._controller)
        return self._actor
