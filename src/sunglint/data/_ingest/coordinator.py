"""The actor behind `streaming_split`: it runs the dataset once an epoch, for all consumers."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sunglint.data._blocks.block import Piece
from sunglint.data._execution.executor import execute
from sunglint.data._execution.submitter import Submitter
from sunglint.data._ingest.dealer import Dealer
from sunglint.data._plan.nodes import Node, Pieces
from sunglint.data.context import DataContext

REPORT_AFTER_S = 10.0


class HeldUp(NamedTuple):
    """There is no piece yet, because these consumers have not taken theirs."""

    ranks: list[int]


class Left:
    """The consumer is no longer in the epoch that it asked about."""


@dataclass
class _Epoch:
    dealer: Dealer
    stream: Pieces
    pulling: bool = False
    error: Exception | None = None


@dataclass
class _Consumer:
    epoch: int = -1
    finished: bool = False


class SplitCoordinator:
    """Whichever consumer runs out first drives the executor, on the thread of its own call."""

    def __init__(
        self, plan: Node, context: DataContext, consumers: int, equal: bool, lent_cpus: float
    ) -> None:
        self._plan = plan
        self._context = context
        self._equal = equal
        self._lent_cpus = lent_cpus
        self._budget = Submitter(context, lent_cpus).memory_budget
        self._consumers = [_Consumer() for _ in range(consumers)]
        self._epochs: dict[int, _Epoch] = {}
        self._changed = threading.Condition()

    def begin(self, rank: int) -> int:
        """Leave any epoch that this consumer was in, and return the number of its next."""
        with self._changed:
            consumer = self._consumers[rank]
            self.leave(rank, consumer.epoch)
            consumer.epoch += 1
            if consumer.epoch not in self._epochs:
                absent = [i for i, each in enumerate(self._consumers) if each.finished]
                dealer = Dealer(len(self._consumers), self._equal, absent)
                stream = execute(self._plan, Submitter(self._context, self._lent_cpus))
                self._epochs[consumer.epoch] = _Epoch(dealer, stream)
            return consumer.epoch

    def next(self, rank: int, number: int) -> Piece | HeldUp | Left | None:
        """The consumer's next piece, or None at the epoch's end."""
        with self._changed:
            while True:
                epoch = self._epochs.get(number)
                if epoch is None or rank not in epoch.dealer.hands:
                    return Left()
                if hand := epoch.dealer.hands[rank]:
                    self._changed.notify_all()
                    return hand.popleft()
                if epoch.error is not None:
                    raise epoch.error
                if epoch.dealer.ended:
                    self.leave(rank, number)
                    return None
                if epoch.pulling:
                    self._changed.wait()
                elif not (behind := self._behind(rank, number)):
                    self._pull(number, epoch)
                elif not self._changed.wait(min(REPORT_AFTER_S, self._context._patience_s)):
                    return HeldUp(behind)

    def leave(self, rank: int, number: int) -> None:
        with self._changed:
            if (epoch := self._epochs.get(number)) is not None:
                epoch.dealer.leave(rank)
                self._close_if_deserted(number, epoch)
            self._changed.notify_all()

    def finish(self, rank: int) -> None:
        """This consumer will never read again."""
        with self._changed:
            self._consumers[rank].finished = True
            for number in list(self._epochs):
                self.leave(rank, number)

    def _behind(self, asking: int, number: int) -> list[int]:
        """The other consumers for which so much is waiting that no more should be read."""
        # Later epochs are left out: their rows cannot be taken until this one has been read.
        dealers = [epoch.dealer for each, epoch in self._epochs.items() if each <= number]
        # Consumers that train in lock-step can be two rounds apart, whatever the budget.
        share = max(
            self._budget / len(self._consumers), 2 * self._epochs[number].dealer.round_bytes
        )
        return [
            rank
            for rank in range(len(self._consumers))
            if rank != asking and sum(dealer.waiting_bytes(rank) for dealer in dealers) > share
        ]

    def _pull(self, number: int, epoch: _Epoch) -> None:
        epoch.pulling = True
        try:
            with self._unlocked():
                piece = next(epoch.stream, None)
            if piece is None:
                epoch.dealer.end()
            else:
                epoch.dealer.add(piece)
        except Exception as error:
            epoch.error = error
        finally:
            epoch.pulling = False
            self._close_if_deserted(number, epoch)
            self._changed.notify_all()

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._changed.release()
        try:
            yield
        finally:
            self._changed.acquire()

    def _close_if_deserted(self, number: int, epoch: _Epoch) -> None:
        if not epoch.dealer.hands and not epoch.pulling:
            del self._epochs[number]
            epoch.stream.close()
