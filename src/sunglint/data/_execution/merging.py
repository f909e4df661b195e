"""The operators that make one stream of several. No choice of theirs depends on timing."""

from __future__ import annotations

import abc
import heapq
import itertools
from collections import deque
from collections.abc import Sequence

from sunglint.data._blocks.block import Piece
from sunglint.data._execution.budget import Room
from sunglint.data._execution.operators import Operator


class _Merge(Operator, abc.ABC):
    """Passes on the pieces of the input whose turn it is, and waits if that one has none yet."""

    @abc.abstractmethod
    def _turn(self) -> Operator | None: ...

    @abc.abstractmethod
    def _drop_turn(self) -> None:
        """The input whose turn it is has run out."""

    def _took(self, piece: Piece) -> None:
        return

    def advance(self, room: Room) -> bool:
        if self.finished:
            return False
        if (source := self._turn()) is None:
            self._finish_early()
        elif source.exhausted:
            self._drop_turn()
        elif source.output and not self.output:
            late = source.output.is_late
            piece = source.output.take()
            self.figures.rows_in += piece.rows
            self._emit(piece, late)
            self._took(piece)
        else:
            return False
        return True


class Concatenation(_Merge):
    """One input after another. Only the next few run, so there can be thousands."""

    def __init__(self, name: str, inputs: Sequence[Operator], parallelism: int) -> None:
        super().__init__(name, inputs)
        self._unfinished = deque(inputs)
        self._at_once = max(2, parallelism)
        counts = [source.figures.rows_expected for source in inputs]
        self.figures.rows_expected = None if None in counts else sum(filter(None, counts))

    @property
    def active_inputs(self) -> Sequence[Operator]:
        return list(itertools.islice(self._unfinished, self._at_once))

    def _turn(self) -> Operator | None:
        return self._unfinished[0] if self._unfinished else None

    def _drop_turn(self) -> None:
        self._unfinished.popleft()


class Interleaving(_Merge):
    """Takes from the input that is furthest behind its share of the rows.

    Without weights, it takes one piece from each in turn.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Operator],
        weights: Sequence[float] | None = None,
        stops_on_shortest: bool = False,
    ) -> None:
        super().__init__(name, inputs)
        self._weights = weights
        self._stops_on_shortest = stops_on_shortest
        self._taken = [0] * len(inputs)
        self._behind = [(0.0, position) for position in range(len(inputs))]

    def _turn(self) -> Operator | None:
        return self.inputs[self._behind[0][1]] if self._behind else None

    def _drop_turn(self) -> None:
        heapq.heappop(self._behind)
        if self._stops_on_shortest:
            self._behind.clear()

    def _took(self, piece: Piece) -> None:
        position = self._behind[0][1]
        self._taken[position] += piece.rows if self._weights else 1
        weight = self._weights[position] if self._weights else 1
        heapq.heapreplace(self._behind, (self._taken[position] / weight, position))
