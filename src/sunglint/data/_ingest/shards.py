"""Divides a dataset among consumers, for `streaming_split` and so for Train."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from sunglint.core import actor_handle, objects, session
from sunglint.core.actor_handle import ActorHandle
from sunglint.data._execution.placement import check_operators
from sunglint.data._execution.submitter import NO_RESOURCES, ExecutionTimeoutError, Submitter
from sunglint.data._ingest.coordinator import HeldUp, Left, SplitCoordinator
from sunglint.data._ingest.dealer import Share
from sunglint.data._ingest.position import Position
from sunglint.data._ingest.reading import Identity
from sunglint.data.iterator import DataIterator
from sunglint.exceptions import RayActorError, RayError, RayTaskError

if TYPE_CHECKING:
    from sunglint.data._blocks.schema import Schema
    from sunglint.data._methods.base import DatasetBase
    from sunglint.data._sharing.claims import Lent

logger = logging.getLogger("sunglint.data")

_LAST_ANSWER_S = 5.0


def make_shards(dataset: DatasetBase, count: int, *, equal: bool) -> list[DataIterator]:
    dataset._check_placement()
    context = dataset.context._checked()
    check_operators([("streaming_split", NO_RESOURCES, context)])
    coordinator = Submitter(context).actor(
        SplitCoordinator,
        "SplitCoordinator",
        NO_RESOURCES,
        *(dataset._plan, context, dataset._name, count, equal),
        # A consumer has a request waiting, one perhaps abandoned, a question, and a way to leave.
        max_concurrency=4 * count + 1,
        # It sits on the dataset's nodes, but may run operands that are bound to others.
        _within=None,
    )
    split = Split(dataset, coordinator, context._patience_s)
    return [DataIterator(Shard(split, rank), context) for rank in range(count)]


class Split:
    """What the shards of a dataset share, and the means to end the work behind them."""

    def __init__(
        self, dataset: DatasetBase, coordinator: ActorHandle[SplitCoordinator], patience_s: float
    ) -> None:
        self.dataset = dataset
        self.coordinator = coordinator
        self.patience_s = patience_s
        self.lent: Lent = 0
        self._session = session.engine().session.name

    @property
    def connected(self) -> bool:
        """False once the session has ended, when any remote call would start another."""
        return session.current is not None and session.current.session.name == self._session

    def dropped_rows(self) -> int:
        """0 if the coordinator can no longer say."""
        if self.connected:
            with contextlib.suppress(RayError):
                question = self.coordinator.dropped_rows.remote()
                return int(objects.get(question, timeout=_LAST_ANSWER_S))
        return 0

    def release(self) -> None:
        if self.connected:
            with contextlib.suppress(RayError):
                actor_handle.kill(self.coordinator)


class Shard:
    """Supplies an iterator with one consumer's rows."""

    def __init__(self, split: Split, rank: int) -> None:
        self.split = split
        self.rank = rank

    def schema(self) -> Schema | None:
        return self.split.dataset._schema(self.split.lent)

    def identity(self) -> Identity:
        identity: Identity = self._ask("identity")
        return identity

    def lend(self, cpus: Lent) -> None:
        if cpus != self.split.lent:
            self.split.lent = cpus
            self._ask("lend", cpus)

    def upcoming(self) -> Position:
        position: Position = self._ask("upcoming", self.rank)
        return position

    def load(self, position: Position) -> None:
        self._ask("load", self.rank, position)

    def seeds(self, epoch: int) -> dict[int, int | None]:
        return dict(self._ask("seeds", epoch))

    def finish(self) -> None:
        """Say that this shard will never be read again, so that the others do not wait for it."""
        self._tell("finish", self.rank)

    @contextlib.contextmanager
    def epoch(self, seed: int | None) -> Iterator[tuple[Position, Iterator[Share]]]:
        number, position = self._ask("begin", self.rank, seed)
        try:
            yield position, self._shares(number)
        finally:
            self._tell("leave", self.rank, number)

    def _shares(self, number: int) -> Iterator[Share]:
        coordinator, rank = self.split.coordinator, self.rank
        with self._explaining_the_end():
            asked, request = time.monotonic(), coordinator.next.remote(rank, number)
            next_warning_s = 0.0
            while (answer := objects.get(request)) is not None:
                if isinstance(answer, Left):
                    raise RuntimeError(
                        f"Shard {rank} has left this epoch. A shard can be read by only one loop "
                        "at a time, and not after its worker has finished."
                    )
                request = coordinator.next.remote(rank, number)
                if not isinstance(answer, HeldUp):
                    yield answer
                    asked, next_warning_s = time.monotonic(), 0.0
                    continue
                waited = time.monotonic() - asked
                message = (
                    f"Shard {rank} has waited {waited:.0f} s for shard "
                    f"{' and '.join(map(str, answer.ranks))}, whose rows fill the memory budget "
                    "and are not being read. Its consumer may have died or stalled. The shards of "
                    "a split must all be read at the same time; in Train, a rank that reads alone "
                    "should use get_dataset_shard(name, split=False)."
                )
                if waited >= self.split.patience_s:
                    raise ExecutionTimeoutError(message)
                if waited >= next_warning_s:
                    logger.warning(message)
                    next_warning_s = 2 * waited

    def _ask(self, method: str, *args: Any) -> Any:
        with self._explaining_the_end():
            return objects.get(getattr(self.split.coordinator, method).remote(*args))

    def _tell(self, method: str, *args: Any) -> None:
        if self.split.connected:
            with contextlib.suppress(RayError):
                getattr(self.split.coordinator, method).remote(*args)

    @contextlib.contextmanager
    def _explaining_the_end(self) -> Iterator[None]:
        try:
            yield
        except RayActorError as error:
            if isinstance(error, RayTaskError):
                raise  # It is one of the dataset's actors that died, not the coordinator.
            ended = RuntimeError(
                f"Shard {self.rank} can no longer be read, because its split has ended: {error}"
            )
            vars(ended)["_death"] = error  # Train then blames that, and not the reader's code.
            raise ended from None
