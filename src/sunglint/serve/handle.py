"""Calls to a deployment from Python."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import pickle
from collections.abc import Generator
from typing import Any, NoReturn

from sunglint.core import pickling
from sunglint.core.refs import ObjectRef
from sunglint.serve._definition.options import check_name, refuse_others
from sunglint.serve._routing import client as _client
from sunglint.serve._routing import wire
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._routing.request_context import current_request, new_request_id
from sunglint.serve._routing.router import Call, next_call_id
from sunglint.serve._routing.table import Destination
from sunglint.serve.exceptions import DeploymentUnavailableError, RequestCancelledError

__all__ = ["DeploymentHandle", "DeploymentResponse"]

_UNSUPPORTED = {
    "stream": False,
    "multiplexed_model_id": "",
    "session_id": "",
    "request_serialization": "cloudpickle",
    "response_serialization": "cloudpickle",
    "_prefer_local_routing": False,
    "_by_reference": True,
}
_UNLOADED: Any = object()


class _HandleCall(Call):
    __slots__ = ("outcome",)
    request: wire.HandleCall

    def __init__(self, request: wire.HandleCall) -> None:
        super().__init__(request, len(request.arguments))
        self.outcome: concurrent.futures.Future[wire.Result | Exception] = (
            concurrent.futures.Future()
        )
        # Running, so that one waiter's cancellation cannot cancel it for the others.
        self.outcome.set_running_or_notify_cancel()

    def settle(self, outcome: wire.Result | Exception) -> bool:
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            self.outcome.set_result(outcome)
            return True
        return False

    def on_reply(self, reply: wire.Result) -> None:
        self.settle(reply)

    def on_error(self, error: Exception) -> None:
        self.settle(error)


class DeploymentResponse:
    """A call's coming result. Await it, call `result()`, or pass it to another handle call."""

    def __init__(self, client: _client.Client, destination: Destination, call: _HandleCall) -> None:
        self._client = client
        self._destination = destination
        self._call = call
        self._value = _UNLOADED
        self._cancelled = False

    @property
    def request_id(self) -> str:
        return self._call.request.request_id

    def result(self, *, timeout_s: float | None = None) -> Any:
        """Wait for the result. After `timeout_s`, raise TimeoutError; the call goes on."""
        try:
            outcome = self._call.outcome.result(timeout_s)
        except concurrent.futures.TimeoutError:
            raise TimeoutError(
                f"The {self._destination} gave no result within {timeout_s} s."
            ) from None
        if isinstance(outcome, Exception):
            raise outcome.with_traceback(None)
        if outcome.failed:
            error = pickle.loads(outcome.value)
            raise error.as_instanceof_cause() if hasattr(error, "as_instanceof_cause") else error
        if self._value is _UNLOADED:
            self._value = pickle.loads(outcome.value)
        return self._value

    def __await__(self) -> Generator[Any, None, Any]:
        if not self._call.outcome.done():
            try:
                yield from asyncio.wrap_future(self._call.outcome).__await__()
            except asyncio.CancelledError:
                self.cancel()
                raise
        return self.result()

    def cancel(self) -> None:
        """Drop the call if it is waiting, or cancel its task. A sync method runs to its end."""
        if self._call.settle(RequestCancelledError(self.request_id)):
            self._cancelled = True
            self._client.cancel(self._destination, self._call)

    def cancelled(self) -> bool:
        return self._cancelled

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A DeploymentResponse cannot be pickled. Await it first, or pass it to a handle as an "
            "argument of its own, not inside a list or another object."
        )

    def __repr__(self) -> str:
        return f"DeploymentResponse(request_id={self.request_id!r})"


_AWAITED = (DeploymentResponse, ObjectRef)


class DeploymentHandle:
    """Calls a deployment: `handle.remote(...)`, or `handle.method.remote(...)`. It pickles."""

    def __init__(self, destination: Destination, method_name: str = "__call__") -> None:
        self._destination = destination
        self._method_name = method_name

    @property
    def deployment_name(self) -> str:
        assert self._destination.deployment is not None
        return self._destination.deployment

    @property
    def app_name(self) -> str:
        return self._destination.app

    def options(self, *, method_name: str | None = None, **others: Any) -> DeploymentHandle:
        """The same handle, for another method."""
        refuse_others(others, "handle.options()", ["method_name"], _UNSUPPORTED)
        name = self._method_name if method_name is None else check_name(method_name, "method_name")
        return DeploymentHandle(self._destination, name)

    def remote(self, *args: Any, **kwargs: Any) -> DeploymentResponse:
        """Start a call. An argument that is a response or a ref is replaced by its value."""
        client = _client.current()
        if client is None:
            raise DeploymentUnavailableError(
                f"There is no {self._destination}: Serve is not running."
            )
        positional = list(args)
        awaited: dict[int | str, Any] = {}
        for position, value in enumerate(args):
            if isinstance(value, _AWAITED):
                awaited[position], positional[position] = value, None
        for keyword, value in kwargs.items():
            if isinstance(value, _AWAITED):
                awaited[keyword], kwargs[keyword] = value, None
        arguments = pickling.dumps((positional, kwargs))
        wire.check_size(len(arguments), "The arguments")
        parent = current_request.get()
        request_id = parent.request_id if parent else new_request_id()
        call = _HandleCall(
            wire.HandleCall(
                next_call_id(), request_id, "", "", "", self._method_name, arguments, []
            )
        )
        if awaited:
            client.loop.call_soon_threadsafe(spawn, self._submit_later(client, call, awaited))
        else:
            client.submit(self._destination, call)
        return DeploymentResponse(client, self._destination, call)

    async def _submit_later(
        self, client: _client.Client, call: _HandleCall, awaited: dict[int | str, Any]
    ) -> None:
        try:
            for key, source in awaited.items():
                if isinstance(source, ObjectRef):
                    value = pickling.dumps(await source)
                else:
                    # Passed on as it came, since this process may be unable to load it.
                    outcome = await asyncio.wrap_future(source._call.outcome)
                    if isinstance(outcome, Exception) or outcome.failed:
                        call.settle(outcome)
                        return
                    value = outcome.value
                call.request.filled.append((key, value))
                call.size += len(value)
            wire.check_size(call.size, "The arguments")
        except Exception as error:
            call.settle(error)
        if not call.outcome.done():
            client.submit(self._destination, call)

    def __getattr__(self, name: str) -> DeploymentHandle:
        # Libraries probe for special names, and must not be told that they exist.
        if name.startswith(("__", "_repr_", "_ipython_")) or "_destination" not in vars(self):
            raise AttributeError(name)
        return DeploymentHandle(self._destination, name)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        method = "" if self._method_name == "__call__" else f".{self._method_name}"
        raise TypeError(f"A handle cannot be called directly. Call handle{method}.remote().")

    def __reduce__(self) -> tuple[Any, ...]:
        return DeploymentHandle, (self._destination, self._method_name)

    def __repr__(self) -> str:
        return f"DeploymentHandle(deployment={self.deployment_name!r}, app={self.app_name!r})"
