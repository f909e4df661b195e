"""Where an operator's tasks get their input. No boundary between two tasks depends on timing."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import pyarrow as pa

from sunglint.data._blocks.block import Block, Piece, count_rows, divide, even_sizes
from sunglint.data._execution.operators import Operator
from sunglint.data._plan.nodes import Map, Partition
from sunglint.data._plan.step import Reader

_TAIL_PARTS = 16


class Job(NamedTuple):
    """The input of one task."""

    inputs: Sequence[Piece]
    files: tuple[str, ...]
    rows: int | None
    late: bool
    read: Reader | None = None
    whole: bool = False
    parts: int = 1
    """How many pieces to cut each block of its output into."""


class Feed(Protocol):
    def gather(self) -> bool:
        """Take what the next job needs from upstream. Return whether anything was taken."""

    @property
    def backlog(self) -> int:
        """About how many jobs could start now. After `gather`, any means that `take` has one."""

    @property
    def ended(self) -> bool: ...
    def take(self) -> Job: ...
    def clear(self) -> None: ...


class Partitions:
    """With fewer than `min_blocks` of them, their output is cut up for the next operator."""

    def __init__(self, partitions: Sequence[Partition], min_blocks: int, parallelism: int) -> None:
        count = len(partitions)
        parts = even_sizes(max(min_blocks, count), count) if count else []
        self._unread = deque(zip(partitions, parts, strict=True))
        self._parallelism = parallelism

    def gather(self) -> bool:
        return False

    @property
    def backlog(self) -> int:
        return len(self._unread)

    @property
    def ended(self) -> bool:
        return not self._unread

    def take(self) -> Job:
        each, parts = self._unread.popleft()
        late = len(self._unread) < self._parallelism
        return Job(each.inputs, each.files, each.rows, late, each.read, each.whole, parts)

    def clear(self) -> None:
        self._unread.clear()


class Bundles:
    """An operator's output, in bundles that are as large as a node's first step asks for.

    In a pool of several actors the last ones are cut into a few batches each, so that the actors
    finish together. The batches are the same as they would have been.
    """

    def __init__(self, source: Operator, node: Map) -> None:
        self.is_for_several_actors = False
        self._source = source
        self._exact_rows = node.exact_rows
        self._min_rows = node.exact_rows or node.steps[0].min_rows
        self._min_bytes = node.steps[0].min_bytes
        self._may_cut = not (node.needs_min_rows or node.exact_rows)
        self._bundle: list[Piece] = []
        self._rows = self._nbytes = 0
        self._late = False
        self._has_sealed = False
        self._ready: deque[Job] = deque()

    def gather(self) -> bool:
        waiting, moved = self._source.output, False
        while waiting and not self._ready:
            self._late, moved = waiting.is_late, True
            piece = waiting.take(self._exact_rows and self._exact_rows - self._rows)
            if self._min_rows and not piece.rows and (self._bundle or self._has_sealed):
                continue  # The columns are known without it.
            self._bundle.append(piece)
            self._rows += piece.rows
            self._nbytes += piece.nbytes
            if self._rows >= self._min_rows and self._nbytes >= self._min_bytes:
                self._seal()
        if self._bundle and self._source.exhausted:
            self._seal()
        return moved

    def _seal(self) -> None:
        runs = [self._bundle]
        cuts = self.is_for_several_actors and self._may_cut and self._late
        if cuts and 0 < self._min_rows < self._rows:
            size = self._min_rows * math.ceil(self._rows / (self._min_rows * _TAIL_PARTS))
            sizes = [min(size, self._rows - start) for start in range(0, self._rows, size)]
            runs = divide(self._bundle, sizes)
        self._ready += (Job(run, _files_of(run), count_rows(run), self._late) for run in runs)
        self._bundle, self._rows, self._nbytes, self._has_sealed = [], 0, 0, True

    @property
    def backlog(self) -> int:
        return len(self._ready) and len(self._ready) + len(self._source.output)

    @property
    def ended(self) -> bool:
        return self._source.exhausted and not (self._ready or self._bundle)

    def take(self) -> Job:
        return self._ready.popleft()

    def clear(self) -> None:
        self._ready.clear()
        self._bundle = []


class Abreast:
    """The same rows of several operators, for `zip`. A job ends where any of their pieces does."""

    def __init__(self, sources: Sequence[Operator]) -> None:
        self._sources = sources
        self._rows = 0
        self._empty: dict[int, Piece] = {}
        """What gives each source's columns, should there be no rows at all."""
        self._ready: Job | None = None

    def gather(self) -> bool:
        if self._ready:
            return False
        moved = False
        for position, source in enumerate(self._sources):
            while source.output and not source.output.first.rows:
                self._empty[position], moved = source.output.take(), True
        outputs = [source.output for source in self._sources]
        run_out = [source.exhausted for source in self._sources]
        if all(outputs):
            rows, late = min(output.first.rows for output in outputs), outputs[0].is_late
            pieces = [output.take(rows) for output in outputs]
            self._ready = Job(pieces, _files_of(pieces), rows, late, side_by_side, whole=True)
            self._rows += rows
            return True
        if any(run_out) and any(outputs):
            longer = next(position for position, output in enumerate(outputs) if output)
            raise ValueError(
                "zip needs datasets with the same number of rows. Dataset "
                f"{run_out.index(True) + 1} has {self._rows}, and dataset {longer + 1} has more."
            )
        if all(run_out) and self._empty:
            pieces = [self._empty.pop(position) for position in sorted(self._empty)]
            self._ready = None if self._rows else Job(pieces, (), 0, True, side_by_side)
        return moved

    @property
    def backlog(self) -> int:
        return int(self._ready is not None)

    @property
    def ended(self) -> bool:
        return all(source.exhausted for source in self._sources) and not self._ready

    def take(self) -> Job:
        job, self._ready = self._ready, None
        assert job is not None
        return job

    def clear(self) -> None:
        self._ready = None
        self._empty.clear()


def side_by_side(*blocks: Block) -> Iterator[Block]:
    """A name that is taken gets the first suffix, of _1, _2 and so on, that is not."""
    fields: dict[str, pa.Field] = {}
    for block in blocks:
        for field in block.schema:
            suffixed = (f"{field.name}_{number}" for number in itertools.count(1))
            name = next(n for n in itertools.chain([field.name], suffixed) if n not in fields)
            fields[name] = field.with_name(name)
    columns = [column for block in blocks for column in block.columns]
    yield pa.Table.from_arrays(columns, schema=pa.schema(fields.values()))


def _files_of(pieces: Sequence[Piece]) -> tuple[str, ...]:
    if all(piece.files is pieces[0].files for piece in pieces):
        return pieces[0].files  # There may be thousands, and as many jobs that share them.
    return tuple(dict.fromkeys(path for piece in pieces for path in piece.files))
