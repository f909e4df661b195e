"""What runs inside a worker: a chain of steps, each from a stream of blocks to another."""

from __future__ import annotations

import contextvars
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sunglint.data._blocks.block import Block, BlockInfo, compact, resize
from sunglint.data._plan.step import Reader, Step
from sunglint.data.context import DataContext


class TaskInfo(NamedTuple):
    """Which of an operator's tasks is running. Only `attempt` differs in a retry."""

    operator: str = ""
    number: int = 0
    attempt: int = 0
    files: tuple[str, ...] = ()
    first_row: int | None = None
    """How many rows the operator's earlier tasks were given. None in a read that cannot tell."""


_running: contextvars.ContextVar[TaskInfo] = contextvars.ContextVar("data_task")


def current_task() -> TaskInfo:
    """For a step's `apply`, and for a partition's `read`."""
    return _running.get(TaskInfo())


class Program(NamedTuple):
    """What all of an operator's tasks share. It is stored once."""

    steps: tuple[Step, ...]
    context: DataContext

    def started(self) -> Program:
        return self._replace(steps=tuple(step.started() for step in self.steps))


class Work(NamedTuple):
    """One task's input: a run of rows in each block that it is passed, and what reads from them."""

    read: Reader | None
    runs: Sequence[tuple[int, int]]
    skip_rows: int
    """The output that earlier attempts have delivered."""


def run_task(program: Program, work: Work, *blocks: Block) -> Iterator[Block | BlockInfo]:
    # The process goes on to run other tasks, which must not inherit this dataset's settings.
    outer, DataContext._current = DataContext._current, program.context
    try:
        yield from _run(program.started(), work, blocks)
    finally:
        DataContext._current = outer


class PoolWorker:
    def __init__(self, program: Program) -> None:
        DataContext._current = program.context
        self._program = program.started()

    def run(self, work: Work, *blocks: Block) -> Iterator[Block | BlockInfo]:
        yield from _run(self._program, work, blocks)


def _run(program: Program, work: Work, blocks: Sequence[Block]) -> Iterator[Block | BlockInfo]:
    """Yield each block and then its description, which tells the executor that it is whole."""
    most_bytes = program.context._block_bytes
    stream: Iterable[Block] = [
        block.slice(*run) for block, run in zip(blocks, work.runs, strict=True)
    ]
    if work.read is not None:
        stream = resize(work.read(*stream), most_bytes)
    for step in program.steps:
        stream = resize(step.apply(stream, program.context), most_bytes)
    skip = work.skip_rows
    for block in stream:
        if skip and skip >= block.num_rows:
            skip -= block.num_rows
            continue
        block, skip = compact(block.slice(skip)), 0
        yield block
        yield BlockInfo.of(block)
