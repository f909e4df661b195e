"""Divides an execution's memory budget among its operators, as they run. Pure.

Half of it is for output that waits to be taken, in equal shares. The rest is for the tasks in
flight, of any operator, so the slowest one can have most of it. An operator whose reader has
nothing to take may always go on by one task and one block. So no budget is too small to finish,
and none is overrun by more than that.
"""

from __future__ import annotations

from typing import NamedTuple

_LARGEST_WINDOW = 8


class Room(NamedTuple):
    """What is left for an operator to use, at one moment."""

    cpus: float
    nbytes: int
    queue_bytes: int
    """The most of its output that may wait."""
    loan: float = 0
    """CPUs that paused tasks keep, and that no task of this execution has borrowed."""


def queue_bytes(budget: int, operators: int) -> int:
    return budget // (2 * max(operators, 1))


def window(queue_bytes: int, tasks: int, block_bytes: int) -> int:
    """How many blocks a task may store unasked. It is paused once it has stored that many."""
    return max(2, min(queue_bytes // (tasks * block_bytes), _LARGEST_WINDOW))
