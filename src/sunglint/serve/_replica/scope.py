"""The piece of work that user code is running for: one request, or work that several share."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from sunglint.serve._routing.request_context import RequestContext, current_request, new_request_id

owner: ContextVar[asyncio.Task[Any] | None] = ContextVar("serve_owner", default=None)
"""The task whose end is the work's end. Its threads and subtasks inherit this."""


def begin_shared_work(route: str, model_id: str) -> None:
    """Make this task a request of its own, which no single caller's cancellation reaches."""
    current_request.set(RequestContext(new_request_id(), route, model_id))
    owner.set(asyncio.current_task())


def is_method_call(function: Callable[..., Any], first_parameter: str, args: Sequence[Any]) -> bool:
    """Whether a decorator's first argument is the instance that `function` is a method of."""
    if not args:
        return False
    if first_parameter in ("self", "cls"):
        return True
    member = getattr(type(args[0]), function.__name__, None)
    return inspect.isfunction(member) and inspect.unwrap(member) is inspect.unwrap(function)
