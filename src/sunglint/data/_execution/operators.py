"""What all physical operators share, and those that only pass pieces on. Order is always kept."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from sunglint.core.refs import Waitable
from sunglint.data._blocks.block import Piece, Tap, count_rows
from sunglint.data._execution.budget import Room
from sunglint.data._execution.figures import OperatorFigures

Handlers = dict[Waitable, Callable[[], None]]


class Outbox:
    """The pieces that wait for an operator's reader."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Piece, bool]] = deque()
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def first(self) -> Piece:
        return self._waiting[0][0]

    @property
    def is_late(self) -> bool:
        """Whether the first piece is from the last round of its source's partitions."""
        return self._waiting[0][1]

    def add(self, piece: Piece, late: bool) -> None:
        self._waiting.append((piece, late))
        self.nbytes += piece.nbytes

    def take(self, most_rows: int | None = None) -> Piece:
        """The first piece. Any rows past `most_rows` stay."""
        piece, late = self._waiting.popleft()
        self.nbytes -= piece.nbytes
        if most_rows is None or piece.rows <= most_rows:
            return piece
        rest = piece.cut(most_rows, piece.rows)
        self._waiting.appendleft((rest, late))
        self.nbytes += rest.nbytes
        return piece.cut(0, most_rows)

    def clear(self) -> None:
        self._waiting.clear()
        self.nbytes = 0


class Operator:
    def __init__(self, name: str, inputs: Sequence[Operator] = ()) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.output = Outbox()
        self.figures = OperatorFigures(name)
        self.tap: Tap | None = None
        self.finished = False
        """No more will be added to `output`."""

    @property
    def exhausted(self) -> bool:
        return self.finished and not self.output

    @property
    def active_inputs(self) -> Sequence[Operator]:
        """The inputs that should be running now."""
        return self.inputs

    @property
    def held_bytes(self) -> int:
        """What counts against the memory budget."""
        return self.output.nbytes

    def advance(self, room: Room) -> bool:
        """Do something that needs no waiting. Return whether there was anything."""
        return False

    def stop(self) -> list[Waitable]:
        """Give up all work, and return what is ready once that work has really ended."""
        self.output.clear()
        self._finish()
        return []

    def _finish(self) -> None:
        self.finished = self.figures.finished = True

    def _finish_early(self) -> None:
        self._finish()
        for source in self.inputs:
            for operator in tree(source):
                operator.stop()

    def _emit(self, piece: Piece, late: bool) -> None:
        if self.tap:
            if (tapped := self.tap(piece)) is None:
                return
            piece = tapped
        self.output.add(piece, late)
        self.figures.rows_out += piece.rows
        self.figures.bytes_out += piece.nbytes
        self.figures.blocks_out += 1


def tree(last: Operator, active_only: bool = False) -> Iterator[Operator]:
    """An operator and all that feed it, each before its inputs."""
    pending = [last]
    while pending:
        operator = pending.pop()
        yield operator
        pending += reversed(operator.active_inputs) if active_only else operator.inputs


class StoredOperator(Operator):
    def __init__(self, name: str, pieces: Sequence[Piece], parallelism: int) -> None:
        super().__init__(name)
        for number, piece in enumerate(pieces):
            self._emit(piece, late=number >= len(pieces) - parallelism)
        self.figures.rows_expected = count_rows(pieces)
        self._finish()

    @property
    def held_bytes(self) -> int:
        return 0  # Holding work back would not free them.


class LimitOperator(Operator):
    def __init__(self, name: str, source: Operator, rows: int) -> None:
        super().__init__(name, [source])
        self._left = rows
        if (expected := source.figures.rows_expected) is not None:
            self.figures.rows_expected = min(expected, rows)

    def advance(self, room: Room) -> bool:
        if self.finished:
            return False
        source = self.inputs[0]
        if source.exhausted:
            self._finish()
            return True
        if not source.output:
            return False
        last = source.output.first.rows >= self._left
        if self.output and not last:
            return False
        late = last or source.output.is_late
        # Even a limit of 0 passes on one piece, for its schema.
        piece = source.output.take(self._left)
        self._left -= piece.rows
        self.figures.rows_in += piece.rows
        self._emit(piece, late)
        if last:
            self._finish_early()
        return True
