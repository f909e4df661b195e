"""A quantity that changes in steps, such as a count of requests, and sums of them. Pure."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate, compress
from operator import mul, ne, sub

_GRAIN = 2**20
"""Thinning rounds to multiples of 1/_GRAIN, which floats add exactly and so in any order."""
_STEPS_WHEN_THIN = 6


class StepSeries:
    """Each value holds from its time until the next one's. Before the first there is no data."""

    __slots__ = ("times", "values")

    def __init__(self, times: Iterable[float] = (), values: Iterable[float] = ()) -> None:
        """The times must rise."""
        self.times = list(times)
        self.values = list(values)

    def __len__(self) -> int:
        return len(self.times)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepSeries) and self.points() == other.points()

    def __repr__(self) -> str:
        return f"StepSeries({self.times}, {self.values})"

    def points(self) -> list[tuple[float, float]]:
        return list(zip(self.times, self.values, strict=True))

    def set(self, time: float, value: float) -> None:
        """Add a step. One that is not after the last step replaces that step's value."""
        if self.times and time <= self.times[-1]:
            self.values[-1] = value
        elif not self.times or value != self.values[-1]:
            self.times.append(time)
            self.values.append(value)

    def at(self, time: float) -> float | None:
        index = bisect_right(self.times, time)
        return self.values[index - 1] if index else None

    def between(self, start: float, end: float) -> StepSeries:
        """The steps that hold at some moment from `start` to `end`, the first cut to `start`."""
        span = self._span(start, end)
        part = StepSeries(self.times[span], self.values[span])
        if part.times and part.times[0] < start:
            part.times[0] = start
        return part

    def area(self, start: float, end: float) -> float:
        """The integral over time, such as request-seconds."""
        span = self._span(start, end)
        edges = [*self.times[span], end]
        edges[0] = max(start, edges[0])
        return _area(edges, self.values[span])

    def mean(self, start: float, end: float) -> float | None:
        """Weighted by time, over the part of the window that has data."""
        if not self.times or end < self.times[0]:
            return None
        span = self._span(start, end)
        first: int = span.start
        if span.stop == first + 1:
            return self.values[first]  # Dividing could turn a steady 2 into a little more.
        return self.area(start, end) / (end - max(start, self.times[0]))

    def max(self, start: float, end: float) -> float | None:
        return max(self.values[self._span(start, end)], default=None)

    def min(self, start: float, end: float) -> float | None:
        return min(self.values[self._span(start, end)], default=None)

    def aggregate(self, function: str, start: float, end: float) -> float | None:
        """Apply an `aggregation_function`."""
        if function == "mean":
            return self.mean(start, end)
        return self.max(start, end) if function == "max" else self.min(start, end)

    def prune(self, before: float) -> None:
        """Forget the steps that had ended by `before`."""
        if (ended := bisect_right(self.times, before) - 1) > 0:
            del self.times[:ended], self.values[:ended]

    def thin(self, width: float, start: float = -math.inf, end: float = math.inf) -> None:
        """Leave at most six steps in each slot of `width` seconds.

        A slot's highest, lowest and last steps stay as they were, and each stretch between them
        takes its mean. So the slot keeps its peak, its trough and its area.
        """
        times, values = self.times, self.values
        first = low = bisect_left(times, start)
        stop = bisect_left(times, end)
        kept_times: list[float] = []
        kept_values: list[float] = []
        while low < stop:
            slot_end = (math.floor(times[low] / width) + 1) * width
            high = bisect_left(times, slot_end, low + 1, stop)
            if high - low <= _STEPS_WHEN_THIN:
                kept_times += times[low:high]
                kept_values += values[low:high]
            else:
                slot = values[low:high]
                marks = {low + slot.index(max(slot)), low + slot.index(min(slot)), high - 1}
                for mark in sorted(marks):
                    if low < mark:
                        area = _area(times[low : mark + 1], values[low:mark])
                        kept_times.append(times[low])
                        kept_values.append(_rounded(area / (times[mark] - times[low])))
                    kept_times.append(times[mark])
                    kept_values.append(values[mark])
                    low = mark + 1
            low = high
        times[first:stop], values[first:stop] = kept_times, kept_values

    def add(self, times: list[float], changes: list[float]) -> None:
        """Raise the series by each change from its time on. They may come in any order."""
        if not times:
            return
        first = bisect_left(self.times, min(times))
        base = self.values[first - 1] if first else 0
        times = self.times[first:] + times
        changes = differences(self.values[first:], base) + changes
        order = sorted(range(len(times)), key=times.__getitem__)
        changes[order[0]] += base
        times = [times[index] for index in order]
        sums = list(accumulate([changes[index] for index in order]))
        # Of several steps at one time, the last includes them all.
        is_last = [*map(ne, times, times[1:]), True]
        self.times[first:], self.values[first:] = compress(times, is_last), compress(sums, is_last)

    def _span(self, start: float, end: float) -> slice:
        return slice(max(0, bisect_right(self.times, start) - 1), bisect_right(self.times, end))


def differences(values: list[float], before: float) -> list[float]:
    return list(map(sub, values, [before, *values]))


def _area(edges: list[float], values: list[float]) -> float:
    return float(sum(map(mul, values, map(sub, edges[1:], edges))))


def _rounded(value: float) -> float:
    return round(value * _GRAIN) / _GRAIN
