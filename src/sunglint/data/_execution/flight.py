"""One task as its operator sees it: over all its attempts, and as its stream is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from sunglint.core import objects
from sunglint.core.refs import ObjectRef
from sunglint.data._blocks.block import Block, Mark, Piece, divide, even_sizes
from sunglint.data._execution.budget import Room
from sunglint.data._execution.feeds import Job
from sunglint.data._execution.runners import Call, Runner
from sunglint.data._execution.task import Delivery, TaskInfo, Usage, Work

News = tuple[Sequence[Piece], Sequence[Any]]
"""Pieces of a task's output, and notes for its operator's listeners."""


@dataclass(eq=False)
class Flight:
    job: Job
    info: TaskInfo
    input_bytes: int
    call: Call | None = None
    began: bool = False
    """False while it may be waiting for CPUs that paused tasks or pools keep."""
    unbound: bool = False
    """It is never held back: it has ended, or an earlier task may be queued behind it."""
    done: bool = False
    pieces: list[Piece] = field(default_factory=list)
    """Its output that waits for that of earlier tasks."""
    usage: Usage | None = None
    blocks: int = 0
    nbytes: int = 0
    deaths: int = 0
    errors: int = 0
    _rows: int = 0
    _notes: int = 0
    _block: ObjectRef[Block] | None = None
    """A block whose description has not come yet."""

    @property
    def may_be_held(self) -> bool:
        return self.began and self._block is None and not self.unbound

    def start(self, runner: Runner, room: Room) -> None:
        job = self.job
        runs = [(piece.start, piece.rows) for piece in job.inputs]
        work = Work(self.info, job.read, job.whole, runs, self._rows, self._notes, announces=False)
        self.call = runner.start(work, [piece.ref for piece in job.inputs], room)
        self.began, self.unbound = not self.call.announces, False

    def read(self) -> News | None:
        """Take the stream's next item. Return None at its end, and raise the task's error."""
        assert self.call is not None
        ref = next(self.call.stream, None)
        if ref is None:
            # A failed task's last ref holds its error, and may have been taken for a block.
            objects.get(self._block or self.call.stream.completed())
            return None
        if not self.began:
            objects.get(ref)
            self.began = True
        elif self._block is None:
            self._block = ref
        else:
            return self._delivered(self._block, objects.get(ref))
        return (), ()

    def _delivered(self, block: ObjectRef[Block], delivery: Delivery) -> News:
        info, self.usage, notes = delivery
        self._block = None
        self._notes += len(notes)
        if info is None:
            return (), notes
        mark = None if self.blocks else self._first_mark()
        self._rows += info.rows
        self.blocks += 1
        self.nbytes += info.nbytes
        pieces = [Piece(block, 0, info.rows, info.nbytes, info.schema, self.job.files, mark)]
        if self.job.parts > 1 and info.rows:
            runs = divide(pieces, even_sizes(info.rows, self.job.parts))
            pieces = [part for run in runs for part in run]
        return pieces, notes

    def _first_mark(self) -> Mark | None:
        return Mark(self.info.number) if self.job.read else self.job.inputs[0].mark

    def rewind(self) -> None:
        """Prepare for another attempt, which will skip what has been delivered."""
        self.call = self._block = None
        self.info = self.info._replace(attempt=self.info.attempt + 1)

    def land(self) -> None:
        self.call, self._block, self.input_bytes, self.done = None, None, 0, True
        self.job = self.job._replace(inputs=(), read=None)
