"""Runs a handle's call in a replica, and sends back its result."""

from __future__ import annotations

import asyncio
import pickle

from sunglint.core import pickling
from sunglint.serve._replica.served_call import ServedCall
from sunglint.serve._replica.user_code import user_error
from sunglint.serve._routing import wire
from sunglint.serve.exceptions import RequestCancelledError


class ServedHandleCall(ServedCall[wire.HandleCall]):
    __slots__ = ()

    async def run(self) -> None:
        code, call = self.code, self.request
        try:
            args, kwargs = pickle.loads(call.arguments)
            for key, filling in call.filled:
                (kwargs if isinstance(key, str) else args)[key] = pickle.loads(filling)
            value = pickling.dumps(await code.call(code.method(call.method), args, kwargs))
            wire.check_size(len(value), "The result")
            self.caller.send(wire.Result(call.call_id, False, False, value), len(value))
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                failure: Exception = RequestCancelledError(call.request_id)
            else:
                failure = user_error(f"{code.name}.{call.method}", error)
            self.caller.send(wire.Result(call.call_id, False, True, pickling.dumps(failure)))
