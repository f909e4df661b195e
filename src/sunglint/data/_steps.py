"""What runs inside a worker: a chain of steps, each from a stream of blocks to another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from sunglint.data import _batches, _batching
from sunglint.data._blocks import Block, BlockInfo, compact, resize
from sunglint.data.context import DataContext

Reader = Callable[[], Iterable[Block]]


class Step(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def min_rows(self) -> int:
        """How many rows a task should be given, where there are that many."""

    def started(self) -> Step:
        """The step, ready to apply. An actor calls this once, and a task each time."""

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterable[Block]: ...


@dataclass(frozen=True)
class MapBatches:
    fn: Callable[..., Any]
    batch_size: int | None
    batch_format: _batches.Format
    zero_copy: bool
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    constructor: tuple[tuple[Any, ...], Mapping[str, Any]] | None
    """The arguments for `fn`, if it is a class."""

    @property
    def name(self) -> str:
        fn = getattr(self.fn, "func", self.fn)
        return f"MapBatches({getattr(fn, '__name__', type(fn).__name__)})"

    @property
    def min_rows(self) -> int:
        return self.batch_size or 0

    def started(self) -> MapBatches:
        if self.constructor is None:
            return self
        args, kwargs = self.constructor
        return replace(self, fn=self.fn(*args, **kwargs), constructor=None)

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        arrow_dtypes = context.enable_arrow_backed_pandas_conversion
        for run in _batching.whole_batches(blocks, self.batch_size, drop_last=False):
            for block in _batching.slices(run, self.batch_size):
                batch = _batches.to_batch(
                    block, self.batch_format, arrow_dtypes, writable=not self.zero_copy
                )
                given = dict(batch) if self.batch_format == "numpy" else {}
                result = self.fn(batch, *self.args, **self.kwargs)
                for output in result if isinstance(result, Iterator) else (result,):
                    yield _batches.to_block(output, _passed_through(block, given, output))


def _passed_through(block: Block, given: dict[str, Any], output: Any) -> dict[str, pa.DataType]:
    if not isinstance(output, dict):
        return {}
    schema = block.schema
    return {
        name: schema.field(name).type for name, array in given.items() if output.get(name) is array
    }


class Program(NamedTuple):
    """What all of an operator's tasks share. It is stored once."""

    steps: tuple[Step, ...]
    context: DataContext

    def started(self) -> Program:
        return self._replace(steps=tuple(step.started() for step in self.steps))


class Work(NamedTuple):
    """One task's input: something to read, or a run of rows in each block that it is passed."""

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
    stream: Iterable[Block]
    if work.read is not None:
        stream = resize(work.read(), most_bytes)
    else:
        stream = [block.slice(*run) for block, run in zip(blocks, work.runs, strict=True)]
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
