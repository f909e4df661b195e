"""Runs one epoch of a dataset, from any position in it."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

import pyarrow as pa

from sunglint.data._blocks.block import BlockInfo, Piece, compact
from sunglint.data._execution.executor import execute
from sunglint.data._execution.subcluster import Grain
from sunglint.data._execution.submitter import Submitter
from sunglint.data._ingest.chance import Chance
from sunglint.data._ingest.fingerprint import fingerprint
from sunglint.data._ingest.position import Edition, Position, Progress
from sunglint.data._ingest.reading import Identity
from sunglint.data._ingest.remainder import Mask, ahead_of
from sunglint.data._ingest.restart import Restart
from sunglint.data._plan.nodes import Node, Pieces, Stored
from sunglint.data.iterator import fetch


class Run(NamedTuple):
    position: Position
    """As was asked for, with the grain that it runs at."""
    pieces: Pieces


class Epochs:
    def __init__(self, plan: Node) -> None:
        self.plan = plan
        self.chance = Chance(plan)

    def identity(self, submitter: Submitter) -> Identity:
        return Identity(fingerprint(self.plan, submitter), self.chance.unseeded)

    def after(self, position: Position) -> Position:
        """The start of the next epoch."""
        (epoch, draws, grain), progress = position.edition, position.progress
        edition = Edition(epoch + 1, self.chance.following(draws), grain)
        return Position(edition, Progress(progress.consumers, progress.equal), rank=position.rank)

    def pinned(self, position: Position, submitter: Submitter) -> Position:
        if position.edition.grain is not None or isinstance(self.plan, Stored):
            return position
        return position._replace(edition=position.edition._replace(grain=submitter.grain))

    def run(self, position: Position, submitter: Submitter) -> Run:
        """Nothing starts until the first piece is asked for."""
        position = self.pinned(position, submitter)
        if position.edition.grain is not None:
            submitter.grain = Grain(*position.edition.grain)
        return Run(position, self._pieces(position, submitter))

    def _pieces(self, position: Position, submitter: Submitter) -> Pieces:
        plan = self.chance.drawn(position.edition.draws)
        restart = Restart(position.place.mark, submitter.context)
        if isinstance(plan, Stored):
            plan = restart.trimmed(plan)[0]
        with contextlib.closing(execute(plan, submitter, resume=restart.trimmed)) as pieces:
            select = functools.partial(_selected, submitter)
            yield from ahead_of(position.place, map(restart.completed, pieces), select)


def _selected(submitter: Submitter, piece: Piece, mask: Mask) -> Piece:
    block = compact(fetch(piece).filter(pa.array(mask)))
    return Piece(submitter.put(block), 0, *BlockInfo.of(block), piece.files)
