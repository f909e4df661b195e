"""Deals one epoch's rows to its consumers. Pure.

Each round gives every consumer the same number of consecutive rows, about a block's worth. Rounds
go by counting rows, so who gets which row depends neither on timing nor on where blocks end.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sunglint.data._blocks.block import Piece, count_rows, divide, even_sizes
from sunglint.data._ingest.position import Chunks, Place

_SMALL_BYTES = 2**20
"""A consumer's share of a round grows until it is this large."""


class Share(NamedTuple):
    """One consumer's rows in one round."""

    pieces: list[Piece]
    place: Place
    after: Place | None
    """Where the next round begins. None after a short round, which is the last."""

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces)


class Dealer:
    def __init__(self, pieces: Iterator[Piece], consumers: int, equal: bool, place: Place) -> None:
        """`pieces` begin at `place`."""
        self._pieces = pieces
        self._consumers = consumers
        self._equal = equal
        self._place = place
        self._rows = 0
        self._ended = False
        self.undealt: list[Piece] = []
        """Read and not dealt. At the end, the rows that were dropped."""

    def deal(self) -> list[Share] | None:
        """The next round, by rank, or None at the end."""
        if self._consumers == 1:
            return self._passed_on()
        if self._ended:
            return None
        count = self._consumers
        while self._place.chunks is None and len(self.undealt) < count and self._read():
            pass
        size = self._chunks().at(self._place.start)
        while self._rows < count * size and self._read():
            pass
        if self._rows >= count * size:
            return self._round([size] * count, is_whole=True)
        rows = self._rows - self._rows % count if self._equal else self._rows
        self._ended = True
        return self._round(even_sizes(rows, count), is_whole=False) if rows else None

    def _passed_on(self) -> list[Share] | None:
        """A lone consumer waits for no round to fill. It gets empty pieces too, for the schema."""
        if (piece := next(self._pieces, None)) is None:
            return None
        if piece.rows and self._place.chunks is None:
            self._place = self._place._replace(chunks=_chunks_like([piece], 1))
        place = _reaching(self._place, piece)
        self._place = place._replace(skip=place.skip + piece.rows, start=place.start + piece.rows)
        return [Share([piece], place, self._place)]

    def _read(self) -> bool:
        piece = next(self._pieces, None)
        if piece is not None and piece.rows:
            self.undealt.append(piece)
            self._rows += piece.rows
        return piece is not None

    def _chunks(self) -> Chunks:
        chunks = self._place.chunks or _chunks_like(self.undealt, self._consumers)
        self._place = self._place._replace(chunks=chunks)
        return chunks

    def _round(self, sizes: list[int], is_whole: bool) -> list[Share]:
        self._rows -= sum(sizes)
        *hands, self.undealt = divide(self.undealt, [*sizes, self._rows])
        place = after = _reaching(self._place, hands[0][0])
        for piece in (piece for hand in hands for piece in hand):
            after = _reaching(after, piece)
            after = after._replace(skip=after.skip + piece.rows)
        after = after._replace(start=after.start + sizes[0])
        self._place = _reaching(after, self.undealt[0]) if self.undealt else after
        return [Share(hand, place, self._place if is_whole else None) for hand in hands]


def _reaching(place: Place, piece: Piece) -> Place:
    """The same place by a shorter way, if the piece that begins there has a mark."""
    return place if piece.mark is None else place._replace(mark=piece.mark, past=(), skip=0)


def _chunks_like(pieces: Sequence[Piece], consumers: int) -> Chunks:
    rows, nbytes = count_rows(pieces), sum(piece.nbytes for piece in pieces)
    first = max(1, rows // consumers)
    return Chunks(first, max(first, _SMALL_BYTES * rows // max(nbytes, rows, 1)))
