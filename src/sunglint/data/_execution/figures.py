"""What an execution has done so far, as plain values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

State = Literal["RUNNING", "FINISHED", "STOPPED", "FAILED"]


@dataclass
class OperatorFigures:
    name: str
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
    """Spent in its finished tasks, all added up, less the time that they were held back."""
    cpu_s: float = 0
    slowest_task_s: float = 0
    step_s: list[tuple[str, float]] = field(default_factory=list)
    """`busy_s` by fused step, in order. What is left over went on storing blocks."""
    step_rows: list[int] = field(default_factory=list)
    """The rows that each of those steps gave, in finished tasks."""
    held_back_s: float = 0
    """How long it had work that waited for its reader."""

    held_bytes: int = 0
    """Its output that has not been taken yet."""
    peak_held_bytes: int = 0
    tasks_by_node: dict[str, int] = field(default_factory=dict)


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


Snapshot = Callable[[], ExecutionFigures]
"""Gives the figures as they are now. Any thread may call it, also after the end."""
