"""The calls that wait in a router. Pure.

Each multiplexed model has a line of its own, so that a call which waits for one replica holds up
none that could go to another. Calls without a model share a line.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict

from sunglint.serve._routing.link import Call


class Line:
    """Oldest first, even where a call has been away at a replica."""

    __slots__ = ("_order", "calls", "since")

    def __init__(self, now: float) -> None:
        self.since = now
        """When it formed, or last spread to one more replica."""
        self.calls: dict[int, Call] = {}
        self._order: list[int] = []
        """A heap of ids. Those of calls that have left stay until they surface."""

    def add(self, call: Call) -> None:
        if len(self._order) > 2 * len(self.calls) + 16:
            self._order = sorted(self.calls)
        self.calls[call.request.call_id] = call
        heapq.heappush(self._order, call.request.call_id)

    def first(self) -> Call:
        while (call := self.calls.get(self._order[0])) is None:
            heapq.heappop(self._order)
        return call


class Backlog:
    def __init__(self) -> None:
        self.size = 0
        self.lines: OrderedDict[str, Line] = OrderedDict()
        """By model, in the order of their turns."""

    def add(self, call: Call, now: float) -> None:
        line = self.lines.get(call.request.model_id)
        if line is None:
            line = self.lines[call.request.model_id] = Line(now)
        line.add(call)
        self.size += 1

    def remove(self, call: Call) -> bool:
        """Take the call out, if it is here. That uses up its line's turn."""
        model_id = call.request.model_id
        line = self.lines.get(model_id)
        if line is None or line.calls.pop(call.request.call_id, None) is None:
            return False
        self.size -= 1
        if line.calls:
            self.lines.move_to_end(model_id)
        else:
            del self.lines[model_id]
        return True

    def remove_newest(self, count: int) -> list[Call]:
        waiting = (call for line in self.lines.values() for call in line.calls.values())
        newest = heapq.nlargest(count, waiting, key=lambda call: call.request.call_id)
        for call in newest:
            self.remove(call)
        return newest[::-1]
