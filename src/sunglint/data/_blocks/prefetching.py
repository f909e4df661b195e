"""Prepares a consumer's next batches on another thread, while it works on this one."""

from __future__ import annotations

import contextlib
import contextvars
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

Batches = Generator[Any, None, None]


def prepared(batches: Batches, prepare: Callable[[Any], Any], ahead: int) -> Batches:
    """`prepare` each batch, in order and one at a time, up to `ahead` before they are asked for.

    Only the consumer's thread advances `batches`, so that an interrupt or a `break` stops the
    dataset at once.
    """
    with contextlib.closing(batches):
        if not ahead:
            yield from (prepare(batch) for batch in batches)
            return
        thread = ThreadPoolExecutor(1, thread_name_prefix="sunglint-prefetch")
        context = contextvars.copy_context()
        pending: deque[Future[Any]] = deque()
        try:
            while True:
                try:
                    batch = next(batches)
                except StopIteration:
                    break
                except Exception as error:
                    # It takes its turn, behind the batches that were read before it.
                    pending.append(Future())
                    pending[-1].set_exception(error)
                    break
                pending.append(thread.submit(context.run, prepare, batch))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            thread.shutdown(wait=False, cancel_futures=True)
