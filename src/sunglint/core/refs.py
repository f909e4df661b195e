"""Refs to remote values. Each engine subclasses these."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, TypeVar

from sunglint.core.ids import TaskID
from sunglint.exceptions import RayTaskError

if TYPE_CHECKING:
    import asyncio
    import concurrent.futures

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class ObjectRef(Generic[T_co]):
    """A value that may not exist yet. Pass it to `get`, await it, or give it to another call."""

    __slots__ = ()

    def hex(self) -> str:
        """The object's id as text."""
        raise NotImplementedError

    def task_id(self) -> TaskID:
        """The task that produces this value."""
        raise NotImplementedError

    def future(self) -> concurrent.futures.Future[T_co]:
        """A future for the value. Cancelling it does not cancel the task."""
        raise NotImplementedError

    def binary(self) -> bytes:
        """The bytes that `hex()` spells. Holding them does not keep the object alive."""
        return bytes.fromhex(self.hex())

    def as_future(self) -> asyncio.Future[T_co]:
        """A future for the value, on the current event loop."""
        import asyncio

        return asyncio.ensure_future(self._awaited())

    def __await__(self) -> Generator[Any, None, T_co]:
        return self._awaited().__await__()

    async def _awaited(self) -> T_co:
        import asyncio

        future = self.future()
        if not future.done():
            done = asyncio.Event()
            loop = asyncio.get_running_loop()
            future.add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set)
            )
            await done.wait()
        return for_coroutine(future.result)

    def __repr__(self) -> str:
        return f"ObjectRef({self.hex()})"


def for_coroutine(load: Callable[[], T]) -> T:
    """Call `load`, but keep a task's error from passing for a signal to the event loop."""
    import asyncio

    try:
        return load()
    except RayTaskError as error:
        if isinstance(error, StopIteration | asyncio.CancelledError):
            raise RayTaskError(error.function_name, error.traceback_str, error.cause) from None
        raise


class ObjectRefGenerator(Generic[T_co]):
    """The refs that a remote generator yields, for `for` or `async for`.

    If the generator raises, the last ref holds the error.
    """

    def __next__(self) -> ObjectRef[T_co]:
        raise NotImplementedError

    async def __anext__(self) -> ObjectRef[T_co]:
        raise NotImplementedError

    def completed(self) -> ObjectRef[None]:
        """A ref that resolves when the generator's task has ended.

        It fails if the task was lost or cancelled, and on the embedded engine also if it raised.
        """
        raise NotImplementedError

    def next_ready(self) -> bool:
        """Whether `next` would return a ref without waiting."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        """Whether the task has ended and every ref has been taken."""
        raise NotImplementedError

    def __iter__(self) -> ObjectRefGenerator[T_co]:
        return self

    def __aiter__(self) -> ObjectRefGenerator[T_co]:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("An ObjectRefGenerator cannot be pickled. Pass on the refs that it yields.")


Waitable: TypeAlias = ObjectRef[Any] | ObjectRefGenerator[Any]
