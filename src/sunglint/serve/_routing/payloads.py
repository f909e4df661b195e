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
from collections.abc import Sequence
from typing import Any, NoReturn

from sunglint.core import pickling, session
from sunglint.core.actor_handle import ActorHandle, ActorMethod, kill
from sunglint.core.refs import ObjectRef
from sunglint.exceptions import ObjectLostError
from sunglint.serve._control.wards import NAMESPACE, actor_class
from sunglint.serve._routing import wire

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
"""Types that plain `pickle` handles, and that can hide no ref."""

_COUNTED = (ObjectRef, ActorHandle, ActorMethod)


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


def size_of(payload: wire.Payload) -> int:
    return len(payload if isinstance(payload, bytes) else payload.data)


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
        self._parcels: dict[str, Sequence[Any]] = {}
        self._ending: asyncio.Task[None] | None = None

    async def keep(self, key: str, counted: Sequence[Any]) -> None:
        self._ending = self._ending or asyncio.create_task(self._end_with_serve())
        self._parcels[key] = counted

    async def take(self, key: str) -> Sequence[Any]:
        if key not in self._parcels:
            raise ObjectLostError("The refs in a handle call were lost on their way. Call again.")
        return self._parcels.pop(key)

    async def drop(self, keys: list[str]) -> None:
        for key in keys:
            self._parcels.pop(key, None)

    async def _end_with_serve(self) -> None:
        with contextlib.suppress(Exception):
            await self._controller.until_dead.remote()
        if me := session.engine().current_actor():
            kill(ActorHandle(*me))


class Locker:
    """This process's way to the locker that belongs to one controller."""

    def __init__(self, controller: ActorHandle[Any]) -> None:
        self._controller = controller
        self._actor: ActorHandle[Any] | None = None

    async def wrap(self, data: bytes, counted: Sequence[Any]) -> wire.Payload:
        if not counted:
            return data
        key = uuid.uuid4().hex
        try:
            await self._find().keep.remote(key, counted)
        except asyncio.CancelledError:
            self.drop([key])
            raise
        return wire.Parcel(key, data)

    def take(self, parcel: wire.Parcel) -> ObjectRef[Sequence[Any]]:
        """From here on the engine counts them, so they go if the ref is dropped unread."""
        ref: ObjectRef[Sequence[Any]] = self._find().take.remote(parcel.key)
        return ref

    def drop(self, keys: list[str]) -> None:
        self._find().drop.remote(keys)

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
