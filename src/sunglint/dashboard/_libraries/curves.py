"""A series of any length in a bounded space. Pure."""

from __future__ import annotations

import itertools
from typing import NamedTuple


class Point(NamedTuple):
    time_ms: float
    value: float
    attempt: int


class Curve:
    """Past `size` points, each stretch of time keeps only its lowest and its highest."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self._size = size
        self.points: list[Point] = []

    def add(self, point: Point) -> None:
        self.count += 1
        self.points.append(point)
        if len(self.points) > 4 * self._size:
            self.points = self._thinned()

    def columns(self) -> dict[str, list[float]]:
        points = self._thinned()
        return {
            name: [point[index] for point in points] for index, name in enumerate(Point._fields)
        }

    def _thinned(self) -> list[Point]:
        if len(self.points) <= self._size:
            return self.points
        first, *middle, last = self.points
        stretches = self._size // 2 - 1
        width = max(last.time_ms - first.time_ms, 1) / stretches
        kept, stretch = [first], 0

        def stretch_of(point: Point) -> int:
            nonlocal stretch  # It never falls, even if the clock was set back.
            stretch = min(max(stretch, int((point.time_ms - first.time_ms) / width)), stretches - 1)
            return stretch

        for _, group in itertools.groupby(middle, stretch_of):
            ordered = sorted(group, key=lambda point: point.value)
            kept += sorted({ordered[0], ordered[-1]})
        return [*kept, last]
