"""Supplies an iterator with a whole dataset, which runs in the reader's own process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from sunglint.data._ingest.dealer import Dealer, Share
from sunglint.data._ingest.epochs import Epochs
from sunglint.data._ingest.position import Edition, Position, Progress
from sunglint.data._ingest.reading import Identity

if TYPE_CHECKING:
    from sunglint.data._blocks.schema import Schema
    from sunglint.data._methods.base import DatasetBase
    from sunglint.data._sharing.claims import Lent


class Whole:
    rank = 0

    def __init__(self, dataset: DatasetBase) -> None:
        self._dataset = dataset
        self._epochs = Epochs(dataset._plan)
        self._lent: Lent = 0
        self._begun = 0
        self._loaded: Position | None = None
        """Without it, each epoch draws from the dataset's seeds, as any other execution does."""

    def schema(self) -> Schema | None:
        return self._dataset._schema(self._lent)

    def identity(self) -> Identity:
        return self._epochs.identity(self._dataset._submitter(self._lent))

    def lend(self, cpus: Lent) -> None:
        self._lent = cpus

    def upcoming(self) -> Position:
        return self._epochs.pinned(self._next(), self._dataset._submitter(self._lent))

    def load(self, position: Position) -> None:
        self._loaded = position.handed_to(self.rank, 1, False)

    @contextlib.contextmanager
    def epoch(self, seed: int | None) -> Iterator[tuple[Position, Iterator[Share]]]:
        position, pieces = self._epochs.run(self._next(), self._dataset._submitter(self._lent))
        if self._loaded is None:
            self._begun += 1
            self._epochs.chance.count_execution()
        else:
            self._loaded = self._epochs.after(position)
        with contextlib.closing(pieces):
            rounds = iter(Dealer(pieces, 1, False, position.place).deal, None)
            yield position, map(list.pop, rounds)

    def seeds(self, epoch: int) -> dict[int, int | None]:
        return {}

    def _next(self) -> Position:
        fresh = Edition(self._begun, self._epochs.chance.draws())
        return self._loaded or Position(fresh, Progress())
