"""Decides which waiting calls form a batch, and when it runs. Pure."""

from __future__ import annotations

import numbers
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

Call = TypeVar("Call", bound=Hashable)


class Limits(NamedTuple):
    max_batch_size: int
    wait_s: float
    max_concurrent_batches: int


@dataclass
class Batch(Generic[Call]):
    calls: list[Call] = field(default_factory=list)
    size: float = 0
    is_full: bool = False
    since: float = 0.0
    """When its first call arrived."""


@dataclass
class Step(Generic[Call]):
    start: list[Batch[Call]] = field(default_factory=list)
    fail: list[tuple[Call, BaseException]] = field(default_factory=list)
    wake_at: float | None = None


class _Lane(Generic[Call]):
    """Calls that can share a batch, in order. The first of them are in `next`."""

    def __init__(self) -> None:
        self.arrivals: dict[Call, float] = {}
        self.next: Batch[Call] = Batch()
        self.rest: OrderedDict[Call, None] = OrderedDict()

    def unpack(self) -> None:
        self.next, self.rest = Batch(), OrderedDict.fromkeys(self.arrivals)


class BatchPlan(Generic[Call]):
    """Tell it what happened, then ask for a `step`."""

    def __init__(self, size_of: Callable[[list[Call]], Any] = len) -> None:
        self.running = 0
        self._size_of = size_of
        self._max_size = 0
        self._lanes: dict[Hashable, _Lane[Call]] = {}

    @property
    def waiting(self) -> int:
        return sum(len(lane.arrivals) for lane in self._lanes.values())

    def add(self, call: Call, shape: Hashable, now: float) -> None:
        """Only calls of the same `shape` share a batch."""
        if (lane := self._lanes.get(shape)) is None:
            lane = self._lanes[shape] = _Lane()
        lane.arrivals[call], lane.rest[call] = now, None

    def withdraw(self, call: Call, shape: Hashable) -> bool:
        """False if the call was not waiting."""
        lane = self._lanes.get(shape)
        if lane is None or lane.arrivals.pop(call, None) is None:
            return False
        if call in lane.rest:
            del lane.rest[call]
        else:
            lane.unpack()
        return True

    def finish(self) -> None:
        self.running -= 1

    def step(self, limits: Limits, now: float) -> Step[Call]:
        if limits.max_batch_size != self._max_size:
            self._max_size = limits.max_batch_size
            for lane in self._lanes.values():
                lane.unpack()
        step: Step[Call] = Step()
        while True:
            for lane in self._lanes.values():
                self._fill(lane, step)
            self._lanes = {shape: lane for shape, lane in self._lanes.items() if lane.arrivals}
            if not self._lanes or self.running >= limits.max_concurrent_batches:
                return step
            lanes = sorted(self._lanes.values(), key=lambda lane: lane.next.since)
            due = [e for e in lanes if e.next.is_full or now >= e.next.since + limits.wait_s]
            if not due:
                step.wake_at = lanes[0].next.since + limits.wait_s
                return step
            batch, due[0].next = due[0].next, Batch()
            for call in batch.calls:
                del due[0].arrivals[call]
            step.start.append(batch)
            self.running += 1

    def _fill(self, lane: _Lane[Call], step: Step[Call]) -> None:
        batch = lane.next
        while lane.rest and not batch.is_full:
            call = next(iter(lane.rest))
            size = self._measure([*batch.calls, call])
            if not isinstance(size, BaseException):
                batch.calls.append(call)
                batch.size, batch.is_full = size, size >= self._max_size
                batch.since = lane.arrivals[batch.calls[0]]
            elif isinstance(alone := self._measure([call]) if batch.calls else size, BaseException):
                step.fail.append((call, alone))
                del lane.arrivals[call]
            else:
                batch.is_full = True
                return
            del lane.rest[call]

    def _measure(self, calls: list[Call]) -> float | BaseException:
        """Their size together, or why they cannot be a batch."""
        try:
            size = self._size_of(calls)
            if hasattr(size, "item"):  # A tensor of one element.
                size = size.item()
        except (Exception, SystemExit) as error:
            return error
        if not isinstance(size, int | float | numbers.Real) or not float(size) >= 0:
            return TypeError(f"batch_size_fn must return a number, 0 or more, not {size!r}.")
        if float(size) > self._max_size:
            return RuntimeError(
                f"batch_size_fn gives this item a size of {size}, and max_batch_size is "
                f"{self._max_size}. Send a smaller item, or raise max_batch_size."
            )
        return float(size)
