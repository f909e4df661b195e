"""What runs inside a worker: a chain of steps, each from a stream of blocks to another."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sunglint.core import session
from sunglint.data._blocks.block import Block, BlockInfo, compact, resize
from sunglint.data._plan.step import Reader, Step
from sunglint.data.context import DataContext

_FAILED_STAGE = "_sunglint_stage"


class TaskInfo(NamedTuple):
    """Which of an operator's tasks is running. Only `attempt` differs in a retry."""

    operator: str = ""
    number: int = 0
    attempt: int = 0
    files: tuple[str, ...] = ()
    first_row: int | None = None
    """How many rows the operator's earlier tasks were given. None in a read that cannot tell."""


_running: contextvars.ContextVar[tuple[TaskInfo, list[Any]] | None] = contextvars.ContextVar(
    "data_task", default=None
)


def current_task() -> TaskInfo:
    """For a step's `apply`, and for a partition's `read`."""
    running = _running.get()
    return running[0] if running else TaskInfo()


def report(note: Any) -> None:
    """From a step's `apply`, send a small value to its operator's listeners, exactly once."""
    if running := _running.get():
        running[1].append(note)


class Program(NamedTuple):
    """What all of an operator's tasks share. It is stored once."""

    steps: tuple[Step, ...]
    context: DataContext

    def started(self) -> Program:
        return self._replace(steps=tuple(step.started() for step in self.steps))


class Work(NamedTuple):
    """One task's input: a run of rows in each block that it is passed, and what reads from them."""

    info: TaskInfo
    read: Reader | None
    whole: bool
    runs: Sequence[tuple[int, int]]
    skip_rows: int
    skip_notes: int
    """What earlier attempts have delivered."""
    announces: bool
    """It yields None first, to say that it has been given a worker."""


class Usage(NamedTuple):
    """What a task has done so far."""

    node_id: str
    cpu_s: float
    step_s: list[float]
    step_rows: list[int]


class Delivery(NamedTuple):
    """Follows each block, and so tells the executor that the block is whole."""

    block: BlockInfo | None
    """None follows a None, which stands in for a block when there is only news to give."""
    usage: Usage
    notes: list[Any]


Item = Block | Delivery | None


def run_task(program: Program, work: Work, *blocks: Block) -> Iterator[Item]:
    if work.announces:
        yield None
    # The process goes on to run other tasks, which must not inherit this dataset's settings.
    outer, DataContext._current = DataContext._current, program.context
    try:
        yield from _run(program.started(), work, blocks, contextlib.nullcontext())
    finally:
        DataContext._current = outer


class PoolWorker:
    def __init__(self, program: Program, one_at_a_time: bool) -> None:
        DataContext._current = program.context
        self._program = program.started()
        self._turn = threading.Lock() if one_at_a_time else contextlib.nullcontext()

    def run(self, work: Work, *blocks: Block) -> Iterator[Item]:
        yield from _run(self._program, work, blocks, self._turn)


def failed_stage(error: BaseException) -> int | None:
    """Which of a task's stages, its read and then its steps, an error began in."""
    return vars(error).get(_FAILED_STAGE)


class _Stage:
    """A stream of blocks that counts its rows, and the time spent in it and in those before it."""

    def __init__(
        self, number: int, start: Callable[[], Iterable[Block]], most_bytes: int | None
    ) -> None:
        self._number = number
        self.seconds = 0.0
        self.rows = 0
        self._start = start
        self._most_bytes = most_bytes
        self._blocks: Iterator[Block] | None = None

    def __iter__(self) -> _Stage:
        return self

    def __next__(self) -> Block:
        began = time.perf_counter()
        try:
            if self._blocks is None:
                blocks = self._start()
                self._blocks = (
                    resize(blocks, self._most_bytes) if self._most_bytes else iter(blocks)
                )
            block = next(self._blocks)
        except StopIteration:
            raise
        except Exception as error:
            vars(error).setdefault(_FAILED_STAGE, self._number)
            raise
        finally:
            self.seconds += time.perf_counter() - began
        self.rows += block.num_rows
        return block


def _stages(program: Program, work: Work, blocks: Sequence[Block]) -> list[_Stage]:
    context, read = program.context, work.read
    runs = [block.slice(*run) for block, run in zip(blocks, work.runs, strict=True)]
    stages = []
    if read is not None:
        stages.append(_Stage(0, lambda: read(*runs), None if work.whole else context._block_bytes))
    for step in program.steps:
        start = functools.partial(step.apply, stages[-1] if stages else runs, context)
        stages.append(
            _Stage(len(stages), start, None if step.shapes_blocks else context._block_bytes)
        )
    return stages


def _run(
    program: Program,
    work: Work,
    blocks: Sequence[Block],
    turn: contextlib.AbstractContextManager[Any],
) -> Iterator[Item]:
    node_id, began = session.engine().identity().node_id, time.process_time()
    stages, skip = _stages(program, work, blocks), work.skip_rows
    notes: list[Any] = []
    skip_notes, has_delivered = work.skip_notes, False

    def delivery(info: BlockInfo | None) -> Delivery:
        nonlocal skip_notes
        totals = itertools.pairwise([0.0, *(stage.seconds for stage in stages)])
        step_s = [max(0.0, after - before) for before, after in totals]
        usage = Usage(node_id, time.process_time() - began, step_s, [s.rows for s in stages])
        fresh, skip_notes = notes[skip_notes:], max(0, skip_notes - len(notes))
        notes.clear()
        return Delivery(info, usage, fresh)

    _running.set((work.info, notes))
    try:
        while True:
            with turn:
                block = next(stages[-1], None)
            if block is None:
                break
            if skip and skip >= block.num_rows:
                skip -= block.num_rows
                continue
            block, skip = compact(block.slice(skip) if skip else block), 0
            info, has_delivered = BlockInfo.of(block), True
            yield block
            del block  # The task may now be paused for a long time.
            yield delivery(info)
        if notes or not has_delivered:
            yield None
            yield delivery(None)
    finally:
        _running.set(None)
