"""The physical operators. Each takes pieces in, and gives pieces out in the same order.

A task never pauses once it has started, because a paused task would keep its CPU from the work
that could unblock it. Back-pressure is applied by not starting the next one.

Retries are made here and not by the engine, which would pair a block of one attempt with the
description of another, and could not say which input it was that kept killing its worker.
"""

from __future__ import annotations

import logging
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sunglint.core import objects
from sunglint.core.refs import ObjectRef, ObjectRefGenerator, Waitable
from sunglint.data._blocks.block import Block, BlockInfo, Piece, count_rows, divide, even_sizes
from sunglint.data._execution.allocation import Allowance
from sunglint.data._execution.errors import explained, gave_up, on_files
from sunglint.data._execution.runners import LOST_WORKER, ActorPool, Runner, Tasks
from sunglint.data._execution.submitter import Submitter
from sunglint.data._execution.task import Program, Work
from sunglint.data._plan.compute import ActorPoolStrategy
from sunglint.data._plan.nodes import Map, Partition, Scan, name_of
from sunglint.exceptions import RayTaskError

logger = logging.getLogger("sunglint.data")

Handlers = dict[Waitable, Callable[[], None]]

_LOOKAHEAD = 4
"""How many rounds of tasks an operator may be ahead of its reader, however small their output."""


class Operator:
    """By itself, a source of pieces that exist already."""

    def __init__(self, name: str, pieces: Sequence[Piece] = ()) -> None:
        self.name = name
        self.output = deque(pieces)
        self.rows_out = count_rows(pieces)

    @property
    def finished(self) -> bool:
        """No more will be added to `output`."""
        return True

    @property
    def exhausted(self) -> bool:
        return self.finished and not self.output

    @property
    def cpus_in_flight(self) -> float:
        return 0

    def advance(self, spare_cpus: float) -> bool:
        """Do what can be done without waiting. Return whether anything was."""
        return False

    def handlers(self) -> Handlers:
        """What the operator is waiting for, and what to call when each is ready."""
        return {}

    def stop(self) -> list[Waitable]:
        """Give up all work, and return what is ready once that work has really ended."""
        self.output.clear()
        return []

    def _emit(self, piece: Piece) -> None:
        self.output.append(piece)
        self.rows_out += piece.rows


class LimitOperator(Operator):
    def __init__(self, name: str, upstream: Sequence[Operator], rows: int) -> None:
        super().__init__(name)
        self._upstream = list(upstream)
        self._rows = rows
        self._reached = False

    @property
    def finished(self) -> bool:
        return self._reached or self._upstream[-1].exhausted

    def advance(self, spare_cpus: float) -> bool:
        waiting = self._upstream[-1].output
        if self._reached or not waiting:
            return False
        piece = waiting[0]
        last = self.rows_out + piece.rows >= self._rows
        if len(self.output) >= _LOOKAHEAD and not last:
            return False
        # Even a limit of 0 passes on one piece, for its schema.
        self._emit(waiting.popleft().cut(0, min(piece.rows, self._rows - self.rows_out)))
        if last:
            self._reached = True
            for operator in self._upstream:
                operator.stop()
        return True


@dataclass(eq=False)
class _Task:
    partition: Partition | None
    inputs: list[Piece]
    files: tuple[str, ...]
    parts: int = 1
    """How many pieces to cut each of its blocks into."""
    stream: ObjectRefGenerator[Any] | None = None
    block: ObjectRef[Block] | None = None
    """A block whose description has not come yet."""
    pieces: list[Piece] = field(default_factory=list)
    rows: int = 0
    nbytes: int = 0
    failures: int = 0
    done: bool = False


class MapOperator(Operator):
    """Runs a node's steps on each partition that it reads, or on each bundle of its input."""

    def __init__(
        self,
        node: Scan | Map,
        upstream: Operator | None,
        submitter: Submitter,
        allowance: Allowance,
        budget: int,
    ) -> None:
        super().__init__(name_of(node))
        self._upstream = upstream
        self._request = node.request
        self._budget = budget
        self._min_rows = node.steps[0].min_rows if isinstance(node, Map) else 0
        self._unread: deque[_Task] = deque(_read_tasks(node) if isinstance(node, Scan) else ())
        self._bundle: list[Piece] = []
        self._bundle_rows = 0
        self._tasks: deque[_Task] = deque()
        self._largest_output: int | None = None
        self._stopped = False
        try:
            program = submitter.put(Program(node.steps, submitter.context))
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"{self.name} cannot be sent to a worker: {error}. Create such objects inside the "
                "function, or in a class's constructor."
            ) from None
        self._runner: Runner
        if isinstance(node.compute, ActorPoolStrategy):
            self._runner = ActorPool(
                self.name, submitter, node.request, allowance, program, node.compute
            )
        else:
            self._runner = Tasks(self.name, submitter, node.request, allowance, program)

    @property
    def finished(self) -> bool:
        return self._stopped or not (self._tasks or self._unread or self._bundle or self._fed)

    @property
    def _fed(self) -> bool:
        return self._upstream is not None and not self._upstream.exhausted

    @property
    def cpus_in_flight(self) -> float:
        return self._runner.cpus_in_flight

    def advance(self, spare_cpus: float) -> bool:
        if self._stopped:
            return False
        if self.finished:
            self._stopped = True
            self._runner.stop()
            return True
        task = next((t for t in self._tasks if t.stream is None and not t.done), None)
        moved = task is None and self._gather()
        if task is None and not (self._has_input() and self._has_room()):
            return moved
        if not self._runner.can_start(spare_cpus):
            self._runner.grow()
            return moved
        if task is None:
            task = self._unread.popleft() if self._unread else self._take_bundle()
            self._tasks.append(task)
        read = task.partition.read if task.partition else None
        work = Work(read, [(piece.start, piece.rows) for piece in task.inputs], task.rows)
        task.stream = self._runner.start(work, [piece.ref for piece in task.inputs])
        return True

    def _gather(self) -> bool:
        waiting = self._upstream.output if self._upstream else None
        moved = False
        while waiting and (not self._bundle or self._bundle_rows < self._min_rows):
            self._bundle.append(waiting.popleft())
            self._bundle_rows += self._bundle[-1].rows
            moved = True
        return moved

    def _has_input(self) -> bool:
        full = self._bundle_rows >= self._min_rows
        return bool(self._unread or (self._bundle and (full or not self._fed)))

    def _take_bundle(self) -> _Task:
        inputs, self._bundle, self._bundle_rows = self._bundle, [], 0
        files = dict.fromkeys(path for piece in inputs for path in piece.files)
        return _Task(None, inputs, tuple(files))

    def _has_room(self) -> bool:
        """Whether the output of one more task would fit. An idle operator always has room."""
        if not self._tasks and not self.output:
            return True
        if len(self._tasks) + len(self.output) >= _LOOKAHEAD * self._runner.width:
            return False
        # Until a task has finished, nothing is known of the size of its output.
        expected = self._largest_output or 0
        held = sum(piece.nbytes for piece in self.output)
        for task in self._tasks:
            held += sum(piece.nbytes for piece in task.pieces)
            held += 0 if task.done else max(0, expected - task.nbytes)
        return held + expected <= self._budget

    def handlers(self) -> Handlers:
        handlers = self._runner.handlers()
        for task in self._tasks:
            if task.stream is not None:
                handlers[task.stream] = lambda task=task: self._receive(task)  # type: ignore[misc]
        return handlers

    def _receive(self, task: _Task) -> None:
        stream = task.stream
        assert stream is not None
        try:
            ref = next(stream, None)
            if ref is None:
                # A failed task's last ref holds its error, and may have been taken for a block.
                objects.get(task.block or stream.completed())
                self._runner.ended(stream, lost=False)
                task.stream, task.inputs, task.done = None, [], True
                self._largest_output = max(self._largest_output or 0, task.nbytes)
            elif task.block is None:
                task.block = ref
            else:
                self._accept(task, task.block, objects.get(ref))
        except RayTaskError as error:
            raise explained(error, self.name, task.files) from None
        except LOST_WORKER as error:
            self._retry(task, error, blamed=self._runner.ended(stream, lost=True))
        self._release()

    def _accept(self, task: _Task, block: ObjectRef[Block], info: BlockInfo) -> None:
        piece = Piece(block, 0, info.rows, info.nbytes, info.schema, task.files)
        runs = divide([piece], even_sizes(info.rows, task.parts))
        task.pieces += [part for run in runs for part in run] or [piece]
        task.block = None
        task.rows += info.rows
        task.nbytes += info.nbytes

    def _retry(self, task: _Task, error: Exception, blamed: bool) -> None:
        task.stream = task.block = None
        if not blamed:
            return
        task.failures += 1
        if task.failures > self._request.retries:
            raise gave_up(error, self.name, task.files, task.failures) from None
        logger.warning("%s lost a worker%s, and is trying again.", self.name, on_files(task.files))

    def _release(self) -> None:
        while self._tasks:
            first = self._tasks[0]
            for piece in first.pieces:
                self._emit(piece)
            first.pieces = []
            if not first.done:
                return
            self._tasks.popleft()

    def stop(self) -> list[Waitable]:
        super().stop()
        self._stopped = True
        self._tasks.clear()
        self._unread.clear()
        self._bundle = []
        return self._runner.stop()


def _read_tasks(scan: Scan) -> list[_Task]:
    count = len(scan.partitions)
    parts = even_sizes(max(scan.min_blocks, count), count) if count else []
    return [
        _Task(partition, list(partition.inputs), partition.files, cuts)
        for partition, cuts in zip(scan.partitions, parts, strict=True)
    ]
