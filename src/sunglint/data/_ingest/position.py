"""Where a consumer is in its dataset, and that as the plain values of `state_dict()`. Pure."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from sunglint.data._blocks.block import Mark

_VERSION = 1
_ROUNDS_OF_A_SIZE = 32


class Chunks(NamedTuple):
    """How many rows a consumer is dealt in a round. It grows, in case the first blocks mislead."""

    first: int
    most: int

    def at(self, start: int) -> int:
        size, edge = self.first, _ROUNDS_OF_A_SIZE * self.first
        while size < self.most and start >= edge:
            size = min(2 * size, self.most)
            edge += _ROUNDS_OF_A_SIZE * size
        return size


class Progress(NamedTuple):
    """What each of some consumers has been handed."""

    consumers: int = 1
    equal: bool = False
    taken: int = 0
    window: int = 0
    """The rows that a local shuffle mixes at a time, or 0 without one."""
    seeds: tuple[int | None, ...] = (None,)
    """Of the local shuffle: one for all consumers, or one for each."""

    @property
    def floor(self) -> int:
        """Every row of a consumer's before this one has been handed over."""
        return self.taken - self.taken % self.window if self.window else self.taken

    def seed(self, rank: int) -> int | None:
        return self.seeds[rank % len(self.seeds)]


class Place(NamedTuple):
    """The start of a round: run from `mark`, take out what `past` took, and drop `skip` rows."""

    mark: Mark = Mark()
    past: tuple[Stint, ...] = ()
    skip: int = 0
    start: int = 0
    """How many rows each consumer was dealt before."""
    chunks: Chunks | None = None
    """None until the first blocks have been seen."""


class Stint(NamedTuple):
    """The part that an earlier set of consumers had in this epoch, from one of their rounds on."""

    skip: int
    start: int
    chunks: Chunks
    progress: Progress


class Edition(NamedTuple):
    """All that decides an epoch's sequence of rows, beside the dataset itself."""

    epoch: int
    draws: tuple[int, ...]
    """How often each seed that changes with the epoch has been drawn from before."""
    grain: tuple[int, int] | None = None
    """As `Submitter.grain`. None takes that of the cluster, when the epoch begins."""


class Position(NamedTuple):
    edition: Edition
    progress: Progress
    place: Place = Place()
    rank: int = 0

    @property
    def is_mid_epoch(self) -> bool:
        place = self.place
        return bool(self.progress.taken or place.past or place.skip or place.mark.row)

    def handed_to(self, rank: int, consumers: int, equal: bool) -> Position:
        """Where one of these consumers goes on from."""
        place, progress = self.place, self.progress
        if (progress.consumers, progress.equal) == (consumers, equal):
            return self
        if progress.taken:
            assert place.chunks is not None
            stint = Stint(place.skip, place.start, place.chunks, progress)
            place = Place(place.mark, (*place.past, stint), chunks=place.chunks)
        return Position(self.edition, Progress(consumers, equal), place, rank)


def to_state(position: Position, dataset: str) -> dict[str, Any]:
    """`dataset` is the fingerprint of the dataset that the position is in."""
    edition, progress = position.edition, position.progress
    state = {
        "version": _VERSION,
        "dataset": dataset,
        "epoch": edition.epoch,
        "rows": progress.taken,
        "rank": position.rank,
        "order": edition[1:],
        "split": (*progress[:2], *progress[3:]),
        "place": position.place,
    }
    plain: dict[str, Any] = json.loads(json.dumps(state))
    return plain | {"check": _checksum(plain)}


def from_state(state: object) -> tuple[Position, str]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state_dict must be what DataIterator.state_dict() returned, not a "
            f"{type(state).__name__}."
        )
    if isinstance(version := state.get("version"), int) and version > _VERSION:
        raise ValueError(
            f"This state_dict has version {version}, and this Sunglint reads up to {_VERSION}. "
            "Upgrade Sunglint."
        )
    try:
        body = {key: value for key, value in state.items() if key != "check"}
        if state["check"] != _checksum(body):
            raise ValueError
        (draws, grain), (consumers, equal, *shuffle) = state["order"], state["split"]
        mark, past, skip, start, chunks = state["place"]
        stints = tuple(Stint(a, b, Chunks(*c), _progress(*d)) for a, b, c, d in past)
        position = Position(
            Edition(state["epoch"], tuple(draws), grain and tuple(grain)),
            _progress(consumers, equal, state["rows"], *shuffle),
            Place(Mark(*mark), stints, skip, start, chunks and Chunks(*chunks)),
            state["rank"],
        )
        return position, state["dataset"]
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            "This state_dict is not one that DataIterator.state_dict() returned, or has been "
            f"changed since. Pass it back whole. Its keys are {list(state)[:12]}."
        ) from None


def _progress(*fields: Any) -> Progress:
    progress = Progress(*fields)
    return progress._replace(seeds=tuple(progress.seeds))


def _checksum(body: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def misfit(what: str) -> ValueError:
    return ValueError(
        f"The state_dict does not fit this dataset: {what}. Build the dataset as it was, or leave "
        "the state_dict out to begin at the first epoch."
    )
