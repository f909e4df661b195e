"""The actor behind `streaming_split`: it runs the dataset once an epoch, for all consumers."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from sunglint.data._blocks.block import count_rows
from sunglint.data._execution.submitter import Submitter
from sunglint.data._ingest.dealer import Dealer, Share
from sunglint.data._ingest.epochs import Epochs
from sunglint.data._ingest.position import Edition, Position, Progress
from sunglint.data._ingest.reading import Identity
from sunglint.data._plan.nodes import Node, Pieces, Stored
from sunglint.data.context import DataContext

if TYPE_CHECKING:
    from sunglint.data._sharing.claims import Lent

REPORT_AFTER_S = 10.0


class HeldUp(NamedTuple):
    """There is no share yet, because these consumers have not taken theirs."""

    ranks: list[int]


class Left:
    """The consumer is no longer in the pass that it asked about."""


@dataclass
class _Pass:
    """One execution. An epoch has several only if consumers resume it from different rounds."""

    position: Position
    stream: Pieces
    dealer: Dealer
    hands: dict[int, deque[Share]]
    """What waits for each consumer that has not left."""
    budget: float
    round_bytes: int = 0
    """The most that one consumer has been dealt in a round."""
    pulling: bool = False
    ended: bool = False
    error: Exception | None = None

    def serves(self, wanted: Position) -> bool:
        own, edition = self.position, wanted.edition
        same_rows = edition in (own.edition, own.edition._replace(grain=None))
        return same_rows and own.place.start <= wanted.place.start


@dataclass
class _Consumer:
    upcoming: Position
    current: int = -1
    """The number of its latest pass."""
    has_loaded: bool = False
    resumed: bool | None = None
    """Whether its first loop began from a state. None before that loop."""
    resized_from: tuple[int, int] | None = None
    """The epoch and the row, if its next loop takes over from another number of consumers."""
    finished: bool = False


class SplitCoordinator:
    """Whichever consumer runs out first drives the executor, on the thread of its own call."""

    def __init__(
        self, plan: Node, context: DataContext, name: str | None, consumers: int, equal: bool
    ) -> None:
        self._epochs = Epochs(plan)
        self._context = context
        self._name = name
        self._equal = equal
        self._lent: Lent = 0
        first = Position(Edition(0, self._epochs.chance.draws()), Progress(consumers, equal))
        self._consumers = [_Consumer(first._replace(rank=rank)) for rank in range(consumers)]
        self._passes: dict[int, _Pass] = {}
        self._numbers = itertools.count()
        self._seeds: dict[int, dict[int, int | None]] = defaultdict(dict)
        self._dropped: dict[int, int] = {}
        self._editions: dict[Edition, Edition] = {}
        self._changed = threading.Condition()
        self._identity: Identity | None = None
        self._identifying = threading.Lock()

    def lend(self, cpus: Lent) -> None:
        self._lent = cpus

    def identity(self) -> Identity:
        with self._identifying:
            self._identity = self._identity or self._epochs.identity(self._submitter())
            return self._identity

    def upcoming(self, rank: int) -> Position:
        with self._changed:
            return self._pinned(self._consumers[rank].upcoming)

    def seeds(self, epoch: int) -> dict[int, int | None]:
        with self._changed:
            return dict(self._seeds.get(epoch, {}))

    def dropped_rows(self) -> int:
        """Over the epochs that some consumer has read to the end."""
        with self._changed:
            return sum(self._dropped.values())

    def load(self, rank: int, saved: Position) -> None:
        with self._changed:
            consumer = self._consumers[rank]
            position = saved.handed_to(rank, len(self._consumers), self._equal)
            at = None if position is saved else (saved.edition.epoch, saved.progress.taken)
            for other, each in enumerate(self._consumers):
                if at and other != rank and each.resized_from not in (None, at):
                    raise ValueError(
                        f"Shards {other} and {rank} were given states from different moments: "
                        f"(epoch, rows) are {each.resized_from} and {at}. With another number "
                        "of workers, all must be given the same state_dict."
                    )
            consumer.upcoming, consumer.has_loaded, consumer.resized_from = position, True, at

    def begin(self, rank: int, seed: int | None) -> tuple[int, Position]:
        """Leave any pass that this consumer was in. Return its next, and its position in that."""
        with self._changed:
            consumer = self._consumers[rank]
            self._check_all_resume_or_none(rank)
            self.leave(rank, consumer.current)
            wanted = consumer.upcoming
            number = self._waiting_pass(rank, wanted)
            consumer.current = self._open(rank, wanted) if number is None else number
            consumer.upcoming = self._epochs.after(wanted)._replace(rank=rank)
            if seed is not None:
                self._seeds[wanted.edition.epoch][rank] = seed
            edition = self._passes[consumer.current].position.edition
            return consumer.current, wanted._replace(edition=edition)

    def next(self, rank: int, number: int) -> Share | HeldUp | Left | None:
        """The consumer's next share, or None at the epoch's end."""
        with self._changed:
            while True:
                current = self._passes.get(number)
                if current is None or rank not in current.hands or self._consumers[rank].finished:
                    return Left()
                if hand := current.hands[rank]:
                    self._changed.notify_all()
                    return hand.popleft()
                if current.error is not None:
                    raise current.error
                if current.ended:
                    if dropped := count_rows(current.dealer.undealt):
                        self._dropped[current.position.edition.epoch] = dropped
                    self.leave(rank, number)
                    return None
                if current.pulling:
                    self._changed.wait()
                elif not (behind := self._behind(rank, number)):
                    self._pull(number, current)
                elif not self._changed.wait(min(REPORT_AFTER_S, self._context._patience_s)):
                    return HeldUp(behind)

    def leave(self, rank: int, number: int) -> None:
        with self._changed:
            if (current := self._passes.get(number)) is not None:
                current.hands.pop(rank, None)
                self._close_if_deserted(number, current)
            self._changed.notify_all()

    def finish(self, rank: int) -> None:
        """This consumer will never read again."""
        with self._changed:
            self._consumers[rank].finished = True
            for number in list(self._passes):
                self.leave(rank, number)

    def _submitter(self) -> Submitter:
        return Submitter(self._context, self._lent, self._name)

    def _pinned(self, position: Position) -> Position:
        """All consumers get one grain for an epoch, though nodes come and go as they reach it."""
        if position.edition not in self._editions:
            pinned = self._epochs.pinned(position, self._submitter())
            self._editions[position.edition] = pinned.edition
        return position._replace(edition=self._editions[position.edition])

    def _check_all_resume_or_none(self, rank: int) -> None:
        consumer = self._consumers[rank]
        if consumer.resumed is not None:
            return
        for other, each in enumerate(self._consumers):
            if each.resumed not in (None, consumer.has_loaded):
                given, not_given = (other, rank) if each.resumed else (rank, other)
                raise ValueError(
                    f"Shard {given} was given a state_dict, and shard {not_given} was not. Give "
                    "each its own, or all the same one."
                )
        consumer.resumed = consumer.has_loaded

    def _waiting_pass(self, rank: int, wanted: Position) -> int | None:
        """The pass that has kept this consumer's shares. It leaves those that it will not read."""
        found = None
        for number, each in list(self._passes.items()):
            if rank in each.hands and found is None and each.serves(wanted):
                found = number
            elif each.position.edition.epoch <= wanted.edition.epoch:
                self.leave(rank, number)
        return found

    def _open(self, asking: int, wanted: Position) -> int:
        epoch, submitter = wanted.edition.epoch, self._submitter()
        same_epoch = [p for p in self._passes.values() if p.position.edition.epoch == epoch]
        hands = {
            rank: deque[Share]()
            for rank, each in enumerate(self._consumers)
            if not each.finished
            and each.upcoming.edition.epoch <= epoch
            and not any(rank in other.hands for other in same_epoch)
        }
        position, stream = self._epochs.run(self._pinned(wanted), submitter)
        dealer = Dealer(stream, len(self._consumers), self._equal, position.place)
        # Holding a consumer up would free none of the rows that are stored anyway.
        budget = math.inf if isinstance(self._epochs.plan, Stored) else submitter.memory_budget
        number = next(self._numbers)
        self._passes[number] = _Pass(position, stream, dealer, hands | {asking: deque()}, budget)
        return number

    def _behind(self, asking: int, number: int) -> list[int]:
        """The other consumers for which so much is waiting that no more should be read."""
        current = self._passes[number]
        # Later passes are left out: their rows cannot be taken until this one has been read.
        passes = [each for n, each in self._passes.items() if n <= number]
        # Consumers that train in lock-step can be two rounds apart, whatever the budget.
        most = max(current.budget / len(self._consumers), 2 * current.round_bytes)
        return [
            rank
            for rank in current.hands
            if rank != asking
            and sum(share.nbytes for each in passes for share in each.hands.get(rank, ())) > most
        ]

    def _pull(self, number: int, current: _Pass) -> None:
        current.pulling = True
        try:
            with self._unlocked():
                shares = current.dealer.deal()
            current.ended = shares is None
            for rank, share in enumerate(shares or ()):
                current.round_bytes = max(current.round_bytes, share.nbytes)
                if rank in current.hands:
                    current.hands[rank].append(share)
        except Exception as error:
            current.error = error
        finally:
            current.pulling = False
            self._close_if_deserted(number, current)
            self._changed.notify_all()

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._changed.release()
        try:
            yield
        finally:
            self._changed.acquire()

    def _close_if_deserted(self, number: int, current: _Pass) -> None:
        if not current.hands and not current.pulling:
            del self._passes[number]
            current.stream.close()
