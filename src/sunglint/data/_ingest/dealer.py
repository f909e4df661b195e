"""Deals one epoch's pieces to the consumers of a split. Pure.

Pieces are dealt a round at a time, and each consumer gets the same number of rows in a round. So
who gets which row never depends on timing, and no consumer has to wait for another to begin.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from sunglint.data._blocks.block import Piece, count_rows, divide, even_sizes


class Dealer:
    def __init__(self, consumers: int, equal: bool, absent: Iterable[int] = ()) -> None:
        self._consumers = consumers
        self._equal = equal
        self._undealt: list[Piece] = []
        self._fresh = 0
        self.hands = {rank: deque[Piece]() for rank in set(range(consumers)) - set(absent)}
        """The pieces that wait for each consumer that has not left."""
        self.ended = False
        self.dropped_rows = 0
        self.round_bytes = 0
        """The most that one consumer has been dealt in a round."""

    def add(self, piece: Piece) -> None:
        self._undealt.append(piece)
        self._fresh += 1
        if self._fresh == self._consumers:
            self._deal(exactly_equal=True)

    def end(self) -> None:
        self._deal(exactly_equal=self._equal)
        self.dropped_rows, self._undealt = count_rows(self._undealt), []
        self.ended = True

    def leave(self, rank: int) -> None:
        self.hands.pop(rank, None)

    def waiting_bytes(self, rank: int) -> int:
        return sum(piece.nbytes for piece in self.hands.get(rank, ()))

    def _deal(self, exactly_equal: bool) -> None:
        rows = count_rows(self._undealt)
        spare = rows % self._consumers if exactly_equal else 0
        sizes = even_sizes(rows - spare, self._consumers)
        *shares, self._undealt = divide(self._undealt, [*sizes, spare])
        self._fresh = 0
        self.round_bytes = max(self.round_bytes, *(sum(p.nbytes for p in s) for s in shares))
        for rank, hand in self.hands.items():
            hand.extend(shares[rank])
