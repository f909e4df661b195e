"""Divides a dataset among consumers, for `streaming_split` and for Train."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sunglint.core import objects, session
from sunglint.core.actor_handle import ActorHandle
from sunglint.data._blocks.block import Piece
from sunglint.data._execution.submitter import NO_RESOURCES, ExecutionTimeoutError, Submitter
from sunglint.data._ingest.coordinator import HeldUp, Left, SplitCoordinator
from sunglint.data._ingest.dealer import Dealer
from sunglint.data._plan.nodes import Pieces, Stored
from sunglint.data.iterator import DataIterator
from sunglint.exceptions import RayActorError, RayError, RayTaskError

if TYPE_CHECKING:
    from sunglint.data._methods.base import DatasetBase

logger = logging.getLogger("sunglint.data")

_Coordinator = ActorHandle[SplitCoordinator]


class Shards:
    """One iterator for each consumer, and the means to end the work behind them."""

    def __init__(
        self,
        iterators: list[DataIterator],
        coordinator: _Coordinator | None = None,
        submitter: Submitter | None = None,
    ) -> None:
        self.iterators = iterators
        self._coordinator = coordinator
        self._submitter = submitter

    def finish(self, rank: int) -> None:
        """Say that a consumer will never read again, so that the others do not wait for it."""
        if self._coordinator and self._submitter and self._submitter.connected:
            with contextlib.suppress(RayError):
                self._coordinator.finish.remote(rank)

    def release(self) -> None:
        coordinator, self._coordinator = self._coordinator, None
        if coordinator and self._submitter:
            with contextlib.suppress(RayError):
                self._submitter.kill(coordinator)


def make_shards(
    dataset: DatasetBase, count: int, *, equal: bool = True, borrowed_cpus: float = 0
) -> Shards:
    """`borrowed_cpus` is what the consumers hold together, for the dataset's work to run on."""
    context = dataset.context._checked()
    schema = functools.partial(dataset._schema, borrowed_cpus / count)
    if isinstance(dataset._plan, Stored):
        # The rows exist, so each consumer's share is known now and nothing has to coordinate.
        dealer = Dealer(count, equal)
        for piece in dataset._plan.pieces:
            dealer.add(piece)
        dealer.end()
        hands = [functools.partial(_replay, dealer.hands[rank]) for rank in range(count)]
        return Shards([DataIterator(hand, schema, context) for hand in hands])

    submitter = Submitter(context, borrowed_cpus)
    coordinator = submitter.actor(
        SplitCoordinator,
        "SplitCoordinator",
        NO_RESOURCES,
        *(dataset._plan, context, count, equal, borrowed_cpus),
        # A consumer has one request waiting, one perhaps abandoned, and must be able to leave.
        max_concurrency=3 * count + 1,
    )
    epochs = (functools.partial(_epoch, coordinator, r, context._patience_s) for r in range(count))
    return Shards([DataIterator(each, schema, context) for each in epochs], coordinator, submitter)


def _replay(hand: Sequence[Piece]) -> Pieces:
    yield from hand


def _epoch(coordinator: _Coordinator, rank: int, patience_s: float) -> Pieces:
    engine, number = session.engine(), None
    try:
        number = objects.get(coordinator.begin.remote(rank))
        asked, request = time.monotonic(), coordinator.next.remote(rank, number)
        next_warning_s = 0.0
        while (answer := objects.get(request)) is not None:
            if isinstance(answer, Left):
                raise RuntimeError(
                    f"Shard {rank} has left this epoch. A shard can be read by only one loop at a "
                    "time, and not after its worker has finished."
                )
            request = coordinator.next.remote(rank, number)
            if not isinstance(answer, HeldUp):
                yield answer
                asked, next_warning_s = time.monotonic(), 0.0
                continue
            waited = time.monotonic() - asked
            message = (
                f"Shard {rank} has waited {waited:.0f} s for shard "
                f"{' and '.join(map(str, answer.ranks))}, whose rows fill the memory budget and "
                "are not being read. Its consumer may have died or stalled. The shards of a "
                "streaming_split must all be read at the same time."
            )
            if waited >= patience_s:
                raise ExecutionTimeoutError(message)
            if waited >= next_warning_s:
                logger.warning(message)
                next_warning_s = 2 * waited
    except RayActorError as error:
        if isinstance(error, RayTaskError):
            raise  # It is one of the dataset's actors that died, not the coordinator.
        raise RuntimeError(
            f"Shard {rank} can no longer be read, because its split has ended: {error}"
        ) from None
    finally:
        if number is not None and session.current is engine:
            with contextlib.suppress(RayError):
                coordinator.leave.remote(rank, number)
