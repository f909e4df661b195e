"""The rows of an epoch that lie ahead of a place, less those that earlier consumers took. Pure."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from sunglint.data._blocks.block import Piece, count_rows
from sunglint.data._ingest import local_shuffle
from sunglint.data._ingest.dealer import Dealer
from sunglint.data._ingest.position import Place, Stint, misfit

Mask = NDArray[np.bool_]
Select = Callable[[Piece, Mask], Piece]
"""Makes a piece of some of another's rows."""

TOO_SHORT = "it now ends before the row at which the state was taken"


def ahead_of(place: Place, pieces: Iterator[Piece], select: Select) -> Iterator[Piece]:
    """`pieces` begin at the place's mark."""
    for stint in place.past:
        pieces = _left_by(stint, _after(pieces, stint.skip), select)
    return _after(pieces, place.skip)


def _after(pieces: Iterator[Piece], rows: int) -> Iterator[Piece]:
    while rows:
        if (piece := next(pieces, None)) is None:
            raise misfit(TOO_SHORT)
        if piece.rows > rows:
            yield piece.cut(rows, piece.rows)
        rows -= min(rows, piece.rows)
    yield from pieces


def _left_by(stint: Stint, pieces: Iterator[Piece], select: Select) -> Iterator[Piece]:
    """Deal their last rounds again. Yield what each was not handed, and then all that follows."""
    progress = stint.progress
    place = Place(start=stint.start, chunks=stint.chunks)
    dealer = Dealer(pieces, progress.consumers, progress.equal, place)
    horizon = progress.floor + (progress.window if progress.taken > progress.floor else 0)
    hands: list[list[Piece]] = [[] for _ in range(progress.consumers)]
    dealt = stint.start
    while dealt < horizon and (shares := dealer.deal()):
        dealt += count_rows(shares[0].pieces)
        for hand, share in zip(hands, shares, strict=True):
            hand += share.pieces
    if dealt < progress.taken:
        raise misfit(TOO_SHORT)
    for rank, hand in enumerate(hands):
        left = _not_handed(stint, rank, count_rows(hand))
        for piece in hand:
            own, left = left[: piece.rows], left[piece.rows :]
            if kept := int(own.sum()):
                is_tail = own[-kept:].all()
                rest = piece.cut(piece.rows - kept, piece.rows) if is_tail else select(piece, own)
                # From its mark, the execution would give the rows that were taken out, too.
                yield rest._replace(mark=None)
    yield from dealer.undealt
    yield from pieces


def _not_handed(stint: Stint, rank: int, rows: int) -> Mask:
    """For each of the first `rows` that one consumer was dealt from the stint's start on."""
    progress = stint.progress
    before, begun = progress.floor - stint.start, progress.taken - progress.floor
    left = np.arange(rows) >= before
    if begun and (width := min(progress.window, rows - before)) > 0:
        order = local_shuffle.order(progress.floor, width, progress.window, progress.seed(rank))
        left[before + order[:begun]] = False
    return left
