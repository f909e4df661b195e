"""Decides what becomes of a task whose function raised. Pure."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sunglint.data._plan.compute import Request
from sunglint.data.context import DataContext


def tries_again(
    cause: BaseException, times: int, request: Request, context: DataContext, on_actors: bool
) -> bool:
    """`times` is how often this input has raised, this time included."""
    types = request.retry_on or (on_actors and context.actor_task_retry_on_errors)
    by_type = types if isinstance(types, bool) else isinstance(cause, tuple(types))
    if by_type and times <= request.retries:
        return True
    return times <= context.max_map_retries and _matches(cause, context.retried_map_errors)


def _matches(cause: BaseException, patterns: bool | Sequence[str]) -> bool:
    if isinstance(patterns, bool):
        return patterns
    text = f"{type(cause).__name__}: {cause}"
    return any(pattern in text or _searches(pattern, text) for pattern in patterns)


def _searches(pattern: str, text: str) -> bool:
    try:
        return re.search(pattern, text) is not None
    except re.error:
        return False  # It was meant as plain text.


class Pardons:
    """How many of an execution's tasks may still fail without failing it."""

    def __init__(self, max_errored_blocks: int) -> None:
        self._left = max_errored_blocks

    def grant(self) -> bool:
        if self._left > 0:
            self._left -= 1
            return True
        return self._left < 0
