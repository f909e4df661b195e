"""Runs the batches that a `BatchPlan` decides on, and hands each caller its results."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import math
import time
from collections import deque
from collections.abc import Callable
from types import TracebackType
from typing import Any

from sunglint.metrics.definitions import serve as definitions
from sunglint.serve import context
from sunglint.serve._replica import scope
from sunglint.serve._replica.batch_plan import Batch, BatchPlan, Limits
from sunglint.serve._routing.loop_thread import spawn
from sunglint.serve._telemetry.measure import is_exported, measure
from sunglint.serve.exceptions import RayServeException

MOST_UNREAD = 256
"""A batched generator is held back while one of its callers is this many items behind."""
PATIENCE_S = 10.0
"""A caller that holds up other calls for this long, in all, is dropped."""


class BatchedCall:
    """One caller's arguments, and the results that it has not read yet."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], route: str) -> None:
        self.args = args
        self.kwargs = kwargs
        self.route = route
        self.shape = (len(args), *sorted(kwargs))
        self.unread: deque[Any] = deque()
        self.is_over = False
        self.is_gone = False
        """It ended before the handler ended it."""
        self.held_up_s = 0.0
        self.has_room = asyncio.Event()
        self._has_news = asyncio.Event()
        self._error: BaseException | None = None
        self._frames: TracebackType | None = None

    def give(self, result: Any) -> None:
        if not self.is_over:
            self.unread.append(result)
            self._has_news.set()

    def end(self, error: BaseException | None = None) -> None:
        if not self.is_over:
            # A batch's callers share one error, and each raise would lengthen its traceback.
            self._error, self._frames = error, error.__traceback__ if error else None
            self.is_over = True
            self._has_news.set()
            self.has_room.set()

    async def has_more(self) -> bool:
        while not (self.unread or self.is_over):
            self._has_news.clear()
            await self._has_news.wait()
        if self._error and not self.unread:
            raise self._error.with_traceback(self._frames)
        return bool(self.unread)

    def take(self) -> Any:
        self.has_room.set()
        return self.unread.popleft()


class BatchQueue:
    """The calls of one batched function, for one instance and one model, on one loop."""

    def __init__(
        self,
        handler: Callable[..., Any],
        name: str,
        model_id: str,
        limits: Callable[[], Limits],
        size_fn: Callable[[list[Any]], Any] | None,
        changed: Callable[[], None],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.plan: BatchPlan[BatchedCall] = BatchPlan(
            (lambda calls: size_fn([_first_input(call) for call in calls])) if size_fn else len
        )
        self._handler = handler
        self._name = name
        self._model_id = model_id
        self._limits = limits
        self._changed = changed
        self._step_is_due = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, call: BatchedCall) -> None:
        self.plan.add(call, call.shape, time.monotonic())
        self.reconsider()

    def withdraw(self, call: BatchedCall) -> None:
        call.is_gone |= not call.is_over
        call.end()
        if self.plan.withdraw(call, call.shape):
            self.reconsider()

    def reconsider(self) -> None:
        """Not at once, so that calls which arrive together are seen together."""
        if not self._step_is_due:
            self._step_is_due = True
            self.loop.call_soon(self._step)

    def _step(self) -> None:
        self._step_is_due, now = False, time.monotonic()
        step = self.plan.step(self._limits(), now)
        for call, error in step.fail:
            call.end(error)
        for batch in step.start:
            spawn(self._run(batch))
        if self._timer:
            self._timer.cancel()
        if step.wake_at is not None and step.wake_at < math.inf:
            self._timer = self.loop.call_later(step.wake_at - now, self.reconsider)
        self._changed()

    async def _run(self, batch: Batch[BatchedCall]) -> None:
        calls, began = [call for call in batch.calls if not call.is_over], time.monotonic()
        failure: BaseException | None = None
        try:
            if calls:
                await self._handle(calls)
        except asyncio.CancelledError:
            failure = RayServeException(f"The batch was cancelled inside {self._name}().")
        except BaseException as error:
            failure = error
        for call in calls:
            call.end(failure)
        self.plan.finish()
        self.reconsider()
        if calls and is_exported():
            self._measure(batch, began)

    async def _handle(self, calls: list[BatchedCall]) -> None:
        scope.begin_shared_work(calls[0].route, self._model_id)
        args = map(list, zip(*(call.args for call in calls), strict=True))
        kwargs = {key: [call.kwargs[key] for call in calls] for key in calls[0].kwargs}
        outcome = self._handler(*args, **kwargs)
        if not inspect.isasyncgen(outcome):
            for call, result in self._paired(calls, await outcome):
                call.give(result)
            return
        async with contextlib.aclosing(outcome):
            async for results in outcome:
                for call, result in self._paired(calls, results):
                    if result is StopIteration or result is StopAsyncIteration:
                        call.end()
                    call.give(result)
                # The generator may never await, and its callers must get their turn.
                await asyncio.sleep(0)
                for call in calls:
                    await self._until_room(call, calls)
                if all(call.is_over for call in calls) and any(c.is_gone for c in calls):
                    return

    def _paired(self, calls: list[BatchedCall], results: Any) -> zip[tuple[BatchedCall, Any]]:
        try:
            count = len(results)
        except TypeError:
            given = f"a {type(results).__name__}"
        else:
            if count == len(calls):
                return zip(calls, results, strict=True)
            given = f"a list of {count}"
        raise RayServeException(
            f"{self._name}() gave {given} for a batch of {len(calls)}. A batched function must "
            "give a list with one result for each call."
        )

    async def _until_room(self, call: BatchedCall, calls: list[BatchedCall]) -> None:
        while len(call.unread) >= MOST_UNREAD and not call.is_over:
            call.has_room.clear()
            began = time.monotonic()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(call.has_room.wait(), PATIENCE_S - call.held_up_s)
            others_wait = any(not (each.is_over or each.unread) for each in calls)
            if others_wait or self.plan.waiting:
                call.held_up_s += time.monotonic() - began
            if call.held_up_s >= PATIENCE_S:
                call.end(
                    RayServeException(
                        f"This stream of {self._name}() was dropped: its reader was "
                        f"{MOST_UNREAD} items behind, and held up other calls for {PATIENCE_S:g} s."
                    )
                )
                call.is_gone = True

    def _measure(self, batch: Batch[BatchedCall], began: float) -> None:
        tags = context._replica_tags() | {"function_name": self._name}
        share = batch.size / self._limits().max_batch_size
        measure(definitions.BATCHES, 1, **tags)
        measure(definitions.BATCH_SIZE, batch.size, **tags)
        measure(definitions.BATCH_UTILIZATION, 100 * share, **tags)
        measure(definitions.BATCH_WAIT, (began - batch.since) * 1000, **tags)
        measure(definitions.BATCH_EXECUTION, (time.monotonic() - began) * 1000, **tags)


def _first_input(call: BatchedCall) -> Any:
    return call.args[0] if call.args else next(iter(call.kwargs.values()))
