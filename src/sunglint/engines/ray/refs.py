"""Sunglint's refs, generators and holds on actors, each around one of Ray's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ray import exceptions as rays

from sunglint.core.ids import TaskID
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.engines.ray import errors, internals, link
from sunglint.engines.ray.errors import Origin
from sunglint.engines.ray.link import Link
from sunglint.engines.ray.output import Readers
from sunglint.exceptions import GetTimeoutError, RaySystemError

T = TypeVar("T")

UNKNOWN = Origin()
_NOBODY_WATCHES = Readers()


class RayRef(ObjectRef[T]):
    __slots__ = ("__weakref__", "link", "origin", "raw", "readers")

    def __init__(
        self, raw: Any, link: Link, origin: Origin = UNKNOWN, readers: Readers = _NOBODY_WATCHES
    ) -> None:
        self.readers = readers
        self.raw = raw
        self.link = link
        self.origin = origin

    def hex(self) -> str:
        return str(self.raw.hex())

    def task_id(self) -> TaskID:
        return TaskID(self.raw.task_id().hex())

    def future(self) -> Future[T]:
        self.readers.has_looked = True
        return self.link.future(self.raw, self.origin)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RayRef) and self.raw == other.raw and self.link is other.link

    def __hash__(self) -> int:
        return hash(self.raw)

    def __reduce__(self) -> tuple[Any, ...]:
        self.link.check()
        self.readers.has_looked = True
        return _load_ref, internals.reduce_counted(self.raw)


class RayGenerator(ObjectRefGenerator[T]):
    readers = _NOBODY_WATCHES

    def __init__(self, raw: Any, link: Link, origin: Origin) -> None:
        self.raw = raw
        self.link = link
        self.origin = origin

    def __next__(self) -> ObjectRef[T]:
        self.link.wait([self.raw], 1, None)
        return RayRef(next(self.raw), self.link, self.origin)

    async def __anext__(self) -> ObjectRef[T]:
        self.link.check()
        return RayRef(await anext(self.raw), self.link, self.origin)

    def completed(self) -> ObjectRef[None]:
        return RayRef(self.raw.completed(), self.link, self.origin)

    def next_ready(self) -> bool:
        self.link.check()
        return bool(self.raw.next_ready())

    def is_finished(self) -> bool:
        self.link.check()
        return bool(self.raw.is_finished())


class RayActorRef:
    def __init__(self, raw: Any, refusal: str | None = None) -> None:
        self.raw = raw
        self.link = link.current
        self.refusal = refusal
        self.restart_arguments: list[ObjectRef[Any]] = []
        """Ray would free these once the constructor had run, and then fail to restart it."""

    def hex(self) -> str:
        return str(self.raw._actor_id.hex())

    def __reduce__(self) -> tuple[Any, ...]:
        self.link.check()
        return _load_actor, (*internals.reduce_counted(self.raw), self.refusal)


def unwrap(ref: Any, own: Link) -> Any:
    if getattr(ref, "link", None) is not own:
        raise RaySystemError(f"{ref!r} belongs to a session that has ended.")
    ref.readers.has_looked = True
    return ref.raw


def get(own: Link, refs: Sequence[Any], timeout: float | None) -> list[Any]:
    raws = [unwrap(ref, own) for ref in refs]
    try:
        return own.get(raws, timeout)
    except rays.RayError as error:
        if type(error) is rays.GetTimeoutError:
            failure: BaseException = GetTimeoutError(
                f"get() gave up after {timeout:g} s: {_culprit(refs, raws).name} had not finished."
            )
        else:
            failure = errors.to_raise(error, _origin_of(error, refs, raws))
    # Raised out here, so that Ray's error is not shown as its context.
    try:
        raise failure
    finally:
        del failure


def wait(own: Link, refs: list[Waitable], count: int, timeout: float | None) -> list[int]:
    raws = [unwrap(ref, own) for ref in refs]
    # Where more than `count` are ready, Ray picks any of them, and not the first.
    ready = set(own.wait(raws, len(raws), 0)) if count < len(raws) else set()
    if len(ready) < count:
        ready = set(own.wait(raws, count, timeout))
    return [position for position, raw in enumerate(raws) if raw in ready][:count]


def _culprit(refs: Sequence[RayRef[Any]], raws: list[Any]) -> Origin:
    ready = set(internals.finished(list(set(raws))))
    return next((ref.origin for ref in refs if ref.raw not in ready), UNKNOWN)


def _origin_of(error: BaseException, refs: Sequence[RayRef[Any]], raws: list[Any]) -> Origin:
    if len(refs) == 1 or isinstance(getattr(error, "cause", None), errors.Failure):
        return refs[0].origin
    with contextlib.suppress(StopIteration):
        failed = internals.failures(internals.finished(list(set(raws))))
        return next(ref.origin for ref in refs if isinstance(error, type(failed.get(ref.raw))))
    return UNKNOWN


def _load_ref(load: Callable[..., Any], arguments: tuple[Any, ...]) -> RayRef[Any]:
    return RayRef(load(*arguments), link.current)


def _load_actor(
    load: Callable[..., Any], arguments: tuple[Any, ...], refusal: str | None
) -> RayActorRef:
    return RayActorRef(load(*arguments), refusal)
