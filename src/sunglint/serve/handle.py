"""Calls to a deployment from Python."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Generator, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

from sunglint.core.objects import get, put
from sunglint.core.refs import ObjectRef
from sunglint.serve._definition.checks import check_flag, check_name, check_text, refuse_others
from sunglint.serve._ids import DeploymentID
from sunglint.serve._routing import client as _client
from sunglint.serve._routing import payloads, wire
from sunglint.serve._routing.arguments import Awaited, submit
from sunglint.serve._routing.link import next_call_id
from sunglint.serve._routing.pending import END, Failure, PendingCall, PendingResult, PendingStream
from sunglint.serve._routing.request_context import current_request, new_request_id
from sunglint.serve._routing.table import Destination
from sunglint.serve.exceptions import DeploymentUnavailableError

__all__ = ["DeploymentHandle", "DeploymentResponse", "DeploymentResponseGenerator"]

_T = TypeVar("_T")

_UNSUPPORTED = {
    "request_serialization": "cloudpickle",
    "response_serialization": "cloudpickle",
    "_prefer_local_routing": False,
    "_by_reference": True,
}
_UNLOADED: Any = object()


class _Options(NamedTuple):
    method_name: str = "__call__"
    multiplexed_model_id: str = ""
    session_id: str = ""
    stream: bool = False


class _Response:
    _call: PendingCall

    @property
    def request_id(self) -> str:
        """The id under which the call is logged. Calls that a request makes share its id."""
        return self._call.request.request_id

    def cancel(self) -> None:
        """Drop the call if it is waiting, or cancel its task and the calls that it has started.

        A sync method runs to its end, and a sync generator to its next item.
        """
        self._call.cancel()

    def cancelled(self) -> bool:
        """Whether the call has been cancelled. It does not wait."""
        return self._call.was_cancelled

    def __repr__(self) -> str:
        return f"{type(self).__name__}(request_id={self.request_id!r})"


class DeploymentResponse(_Response, Generic[_T]):
    """A call's coming result. Await it, call `result()`, or pass it to another handle call."""

    def __init__(self, call: PendingResult) -> None:
        self._call = call
        self._value: _T = _UNLOADED

    def result(self, *, timeout_s: float | None = None, _skip_asyncio_check: bool = False) -> _T:
        """Wait for the result. After `timeout_s`, raise TimeoutError; the call goes on."""
        call = self._call
        if not call.endings and not call.wait(timeout_s):
            raise TimeoutError(f"The {call.destination} gave no result within {timeout_s} s.")
        if isinstance(ending := call.endings[0], Failure):
            raise ending.load()
        if self._value is _UNLOADED:
            counted = get(ending.counted) if ending.counted else ()
            self._value = payloads.unpack(ending.data, counted)
        return self._value

    def __await__(self) -> Generator[Any, None, _T]:
        call = self._call
        if not call.endings:
            try:
                yield from call.news()
            except asyncio.CancelledError:
                call.cancel()
                raise
        ending = call.endings[0]
        if not isinstance(ending, Failure) and ending.counted and self._value is _UNLOADED:
            self._value = payloads.unpack(ending.data, (yield from ending.counted.__await__()))
        return self.result()

    async def _to_object_ref(self) -> ObjectRef[_T]:
        """Wait for the result, and put it in the object store."""
        return put(await self)

    def _to_object_ref_sync(
        self, _timeout_s: float | None = None, _allow_running_in_asyncio_loop: bool = False
    ) -> ObjectRef[_T]:
        return put(self.result(timeout_s=_timeout_s))

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A DeploymentResponse cannot be pickled. Await it first, or pass it to a handle as an "
            "argument of its own, not inside a list or another object."
        )


class DeploymentResponseGenerator(_Response, Generic[_T]):
    """The items of a streaming call, for `for` or `async for`. Dropping it cancels the call."""

    _call: PendingStream

    def __init__(self, call: PendingStream) -> None:
        self._call = call

    def __iter__(self) -> DeploymentResponseGenerator[_T]:
        return self

    def __aiter__(self) -> DeploymentResponseGenerator[_T]:
        return self

    def __next__(self) -> _T:
        while (item := self._call.take()) is None:
            self._call.wait()
        if item is END:
            raise StopIteration
        value: _T = payloads.unpack(item.data, get(item.counted) if item.counted else ())
        return value

    async def __anext__(self) -> _T:
        while (item := self._call.take()) is None:
            await self._call.news()
        if item is END:
            raise StopAsyncIteration
        value: _T = payloads.unpack(item.data, await item.counted if item.counted else ())
        return value

    def result(self, *, timeout_s: float | None = None) -> NoReturn:
        """Always a TypeError, since a stream has no one result. Iterate over it."""
        raise TypeError("A call with stream=True has no one result. Iterate over it with `for`.")

    def __await__(self) -> NoReturn:
        raise TypeError("A call with stream=True cannot be awaited. Iterate with `async for`.")

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A DeploymentResponseGenerator cannot be pickled, or passed to a handle. "
            "Pass on the items that it yields."
        )

    def __del__(self) -> None:
        if not self._call.endings:
            self._call.cancel()


class DeploymentHandle(Generic[_T]):
    """Calls a deployment: `handle.remote(...)`, or `handle.method.remote(...)`. It pickles."""

    def __init__(self, destination: Destination, options: Sequence[Any] = ()) -> None:
        self._destination = destination
        self._options = _Options(*options)

    @property
    def deployment_name(self) -> str:
        """The deployment that the calls go to."""
        assert self._destination.deployment is not None
        return self._destination.deployment

    @property
    def app_name(self) -> str:
        """The application that the calls go to."""
        return self._destination.app

    @property
    def deployment_id(self) -> DeploymentID:
        """Both of those names, as one value that can be a key."""
        return DeploymentID(self.deployment_name, self.app_name)

    def options(
        self,
        *,
        method_name: str | None = None,
        multiplexed_model_id: str | None = None,
        session_id: str | None = None,
        stream: bool | None = None,
        **others: Any,
    ) -> DeploymentHandle[_T]:
        """A handle like this one, but for the options given."""
        refuse_others(others, "handle.options()", _Options._fields, _UNSUPPORTED)
        given = (method_name, multiplexed_model_id, session_id, stream)
        checks = (_check_method, _check_id, _check_id, check_flag)
        options = [
            old if new is None else check(new, name)
            for name, check, old, new in zip(
                _Options._fields, checks, self._options, given, strict=True
            )
        ]
        return DeploymentHandle(self._destination, options)

    def remote(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start a call, and return its response, or with `stream=True` a generator of its items.

        An argument that is a response or a ref is replaced by its value.
        """
        client, destination = _client.current(), self._destination
        if client is None:
            message = f"There is no {destination}: Serve is not running."
            raise DeploymentUnavailableError(self.deployment_id, message)
        arguments, counted, awaited = _pack_arguments(args, kwargs)
        wire.check_size(size := len(arguments), "The arguments")
        method, model_id, session_id, stream = self._options
        parent = current_request.get()
        request = wire.HandleCall(
            next_call_id(),
            (parent and parent.request_id) or new_request_id(),
            parent.route if parent else "",
            model_id,
            session_id,
            method,
            stream,
            arguments,
            [],
        )
        response: _Response
        if stream:
            items = PendingStream(client, destination, request, size, parent)
            response = DeploymentResponseGenerator(items)
        else:
            response = DeploymentResponse(PendingResult(client, destination, request, size, parent))
        if counted or awaited:
            submit(response._call, counted, awaited)
        else:
            client.submit(destination, response._call)
        return response

    def __getattr__(self, name: str) -> DeploymentHandle[_T]:
        # Libraries probe for special names, and must not be told that they exist.
        if name.startswith(("__", "_repr_", "_ipython_")) or "_destination" not in vars(self):
            raise AttributeError(name)
        if not name.isascii():
            _check_id(name, "A method's name")
        return DeploymentHandle(self._destination, (name, *self._options[1:]))

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._options.method_name
        method = "" if name == "__call__" else f".{name}"
        raise TypeError(f"A handle cannot be called directly. Call handle{method}.remote().")

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentHandle, (self._destination, tuple(self._options))

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"


def _check_method(value: Any, name: str) -> str:
    return check_name(_check_id(value, name), name)


def _check_id(value: Any, name: str) -> str:
    """Text that cannot be encoded would take with it the other calls in its frame."""
    try:
        check_text(value, name).encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name} must be valid Unicode, not {value!r}.") from None
    return str.__str__(value)


def _pack_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[bytes, Sequence[Any], Awaited]:
    positional = list(args)
    awaited: Awaited = {}
    if payloads.ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
        return pickle.dumps((positional, kwargs), 5), (), awaited
    places: list[tuple[Any, Any]] = [(positional, key) for key in range(len(args))]
    for place, key in places + [(kwargs, key) for key in kwargs]:
        if isinstance(value := place[key], DeploymentResponse | ObjectRef):
            if place is kwargs:
                _check_id(key, "A keyword")
            awaited[key] = value if isinstance(value, ObjectRef) else value._call
            place[key] = None
    return *payloads.pack((positional, kwargs)), awaited
