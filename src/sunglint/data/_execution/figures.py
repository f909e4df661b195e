"""What an execution has done so far, as plain values."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

State = Literal["RUNNING", "FINISHED", "STOPPED", "FAILED"]


@dataclass
class OperatorFigures:
    name: str
    inputs: tuple[int, ...] = ()
    """The places, among the execution's operators, of those whose output it reads."""
    finished: bool = False
    writes: bool = False
    """Its output is reports of what was written, and `rows_out` counts those."""

    rows_in: int = 0
    rows_out: int = 0
    rows_expected: int | None = None
    """What `rows_out` will come to, where that is known."""
    bytes_out: int = 0
    blocks_out: int = 0

    tasks_expected: int | None = None
    tasks_in_flight: int = 0
    tasks_done: int = 0
    retries: int = 0
    errored_tasks: int = 0
    """Those whose input was dropped under `max_errored_blocks`."""
    actors: int = 0
    peak_actors: int = 0

    wall_s: float = 0
    """From its first task's submission to its last one's end."""
    busy_s: float = 0
    """Spent in its finished tasks, all added up, apart from storing blocks and being paused."""
    cpu_s: float = 0
    slowest_task_s: float = 0
    step_s: list[tuple[str, float]] = field(default_factory=list)
    """`busy_s` by fused step, in order."""
    step_rows: list[int] = field(default_factory=list)
    """The rows that each of those steps gave, in finished tasks."""
    held_back_s: float = 0
    """How long it had work that waited for its reader."""

    held_bytes: int = 0
    """Its output that has not been taken yet."""
    peak_held_bytes: int = 0
    tasks_by_node: dict[str, int] = field(default_factory=dict)

    def add(self, node_id: str, cpu_s: float, step_s: Sequence[float], rows: Sequence[int]) -> None:
        """Count a finished task. Lists and dicts are replaced, since snapshots share them."""
        self.busy_s += sum(step_s)
        self.cpu_s += cpu_s
        self.slowest_task_s = max(self.slowest_task_s, sum(step_s))
        self.step_s = [
            (name, s + more) for (name, s), more in zip(self.step_s, step_s, strict=True)
        ]
        self.step_rows = [sum(pair) for pair in zip(self.step_rows, rows, strict=True)]
        self.tasks_by_node = self.tasks_by_node | {node_id: self.tasks_by_node.get(node_id, 0) + 1}


@dataclass(frozen=True)
class ExecutionFigures:
    """A snapshot. The first half of an exchange adds its operators when it begins."""

    id: str
    name: str | None
    state: State
    started_at: float
    wall_s: float
    consumer_s: float
    """How much of `wall_s` the reader spent between asking for one piece and the next."""
    memory_budget: int
    label_selector: dict[str, str]
    operators: tuple[OperatorFigures, ...]
    """Inputs come before the operators that read them."""
    error: str | None = None
    node_labels: dict[str, dict[str, str]] = field(default_factory=dict)
    """Of the nodes in the operators' `tasks_by_node`."""


Snapshot = Callable[[], ExecutionFigures]
"""Gives the figures as they are now. Any thread may call it, also after the end."""


class Tally:
    """One execution's live figures. It holds no rows, so a dataset may keep it."""

    def __init__(
        self, name: str | None, memory_budget: int, label_selector: dict[str, str]
    ) -> None:
        self.operators: list[OperatorFigures] = []
        identity = f"dataset_{os.urandom(6).hex()}"
        self._figures = ExecutionFigures(
            identity, name, "RUNNING", time.time(), 0, 0, memory_budget, label_selector, ()
        )
        self._began = time.monotonic()
        self._consumer_s = 0.0

    def snapshot(self) -> ExecutionFigures:
        if (figures := self._figures).state != "RUNNING":
            return figures
        return replace(
            figures,
            wall_s=time.monotonic() - self._began,
            consumer_s=self._consumer_s,
            operators=tuple(replace(each) for each in [*self.operators]),
        )

    def unread_since(self, first: int) -> tuple[int, ...]:
        """The places, from `first` on, of the operators that no other reads yet."""
        read = {place for each in self.operators[first:] for place in each.inputs}
        return tuple(place for place in range(first, len(self.operators)) if place not in read)

    def unlabelled_nodes(self) -> set[str]:
        known = self._figures.node_labels
        return {node for each in self.operators for node in each.tasks_by_node if node not in known}

    def label_nodes(self, labels: dict[str, dict[str, str]]) -> None:
        self._figures = replace(self._figures, node_labels=self._figures.node_labels | labels)

    @contextlib.contextmanager
    def with_consumer(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._consumer_s += time.monotonic() - began

    def end(self, state: State, error: str | None) -> None:
        self._figures = replace(self.snapshot(), state=state, error=error)
