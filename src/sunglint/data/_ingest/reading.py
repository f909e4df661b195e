"""One loop over an iterator, which knows at each moment where it could be resumed. Pure."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, Protocol

from sunglint.data._blocks.block import Block, Piece, count_rows, divide
from sunglint.data._ingest import local_shuffle
from sunglint.data._ingest.dealer import Share
from sunglint.data._ingest.position import Position, misfit
from sunglint.data._ingest.remainder import TOO_SHORT

if TYPE_CHECKING:
    from sunglint.data._blocks.schema import Schema
    from sunglint.data._sharing.claims import Lent


class Identity(NamedTuple):
    fingerprint: str
    unseeded: list[str]
    """The operators that give another order each time."""


class Supply(Protocol):
    """What is behind an iterator: a whole dataset, or a shard of one."""

    @property
    def rank(self) -> int: ...
    def schema(self) -> Schema | None: ...
    def identity(self) -> Identity: ...
    def lend(self, cpus: Lent) -> None:
        """The dataset may run on these, which its consumers hold."""

    def upcoming(self) -> Position:
        """Where the next loop will begin."""

    def load(self, position: Position) -> None:
        """Have the next loop begin at a position, which other consumers may have reached."""

    def epoch(self, seed: int | None) -> AbstractContextManager[tuple[Position, Iterable[Share]]]:
        """Begin a loop, whose local shuffle has this seed."""

    def seeds(self, epoch: int) -> dict[int, int | None]:
        """Those that the consumers have begun an epoch with, by rank."""


class Reading:
    def __init__(self, begun_at: Position, rank: int, window: int, seed: int | None) -> None:
        saved = begun_at.progress
        if saved.taken:
            # Another rank's state may not know this one's seed. Its own rank will object.
            knows_seed = begun_at.rank == rank or len(saved.seeds) > 1
            if bool(window) != bool(saved.window) or (knows_seed and seed != saved.seed(rank)):
                raise ValueError(
                    f"The state_dict was taken in a loop {_shuffle(saved.window, saved.seed(rank))}"
                    f", and this loop is one {_shuffle(window, seed)}. Pass the same arguments."
                )
            window = saved.window
        self.taken = saved.taken
        """How many rows the user's loop has been handed. Its iterator counts them."""
        self.has_ended = False
        self._start = begun_at._replace(
            progress=saved._replace(window=window, seeds=(seed,)), rank=rank
        )
        self._places = deque([begun_at.place])

    @property
    def position(self) -> Position:
        progress = self._start.progress._replace(taken=self.taken)
        place = [each for each in [*self._places] if each.start <= progress.floor][-1]
        return self._start._replace(progress=progress, place=place)

    def needed(self, shares: Iterable[Share]) -> Iterator[list[Piece]]:
        """Each share's pieces, without those that were used up before this loop began."""
        progress, places = self._start.progress, self._places
        dealt = places[0].start
        for pieces, place, after in shares:
            rows = count_rows(pieces)
            dealt = place.start + rows
            places += (each for each in (place, after) if each and each.start >= places[-1].start)
            floor = progress._replace(taken=self.taken).floor
            while len(places) > 1 and places[1].start <= floor:
                places.popleft()
            if (used := progress.floor - place.start) <= 0:
                yield pieces
            elif used < rows:
                yield divide(pieces, [used, rows - used])[1]
            del pieces
        # An unequal split may have dealt one more row to the rank whose state this was.
        if dealt + (progress.consumers > 1 and not progress.equal) < progress.taken:
            raise misfit(TOO_SHORT)

    def arranged(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Given the blocks of `needed`, the rows to hand over, in order."""
        progress = self._start.progress
        if not progress.window:
            yield from blocks
            return
        used, seed = progress.taken - progress.floor, progress.seeds[0]
        for block in local_shuffle.shuffled(blocks, progress.window, seed, progress.floor):
            yield block.slice(min(used, block.num_rows))
            used = 0


def _shuffle(window: int, seed: int | None) -> str:
    return f"with local_shuffle_seed={seed}" if window else "with no local shuffle"
