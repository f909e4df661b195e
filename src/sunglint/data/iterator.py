"""Reads a dataset, or one shard of it, as batches or rows."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from sunglint.core import objects
from sunglint.data._arguments import no_such_attribute, optional_number, whole_number
from sunglint.data._blocks import batches, batching
from sunglint.data._blocks.block import Block, BlockInfo, Piece, concat
from sunglint.data._blocks.prefetching import Batches, prepared
from sunglint.data._blocks.schema import Schema
from sunglint.data._execution.errors import lost_blocks
from sunglint.data._ingest.position import Position, from_state, misfit, to_state
from sunglint.data._ingest.reading import Identity, Reading, Supply
from sunglint.data._plan.nodes import Stored
from sunglint.data.collate_fn import CollateFn
from sunglint.data.context import DataContext
from sunglint.exceptions import ObjectLostError

if TYPE_CHECKING:
    from sunglint.data.dataset import MaterializedDataset

__all__ = ["DataIterator"]

T = TypeVar("T")

_ROWS_AT_ONCE = 1024


class Epochs(Generic[T]):
    """Each loop over this reads the data again. Train's adapters for frameworks are handed one."""

    def __init__(
        self, start: Callable[[], Iterator[T]], batches_of: DataIterator | None = None
    ) -> None:
        self._start = start
        self.batches_of = batches_of
        """For a framework that is handed batches, and must save their position. None for rows."""

    def __iter__(self) -> Iterator[T]:
        return self._start()

    @property
    def may_be_uneven(self) -> bool:
        """Whether these are the batches of a shard, and another shard may have more or fewer."""
        if self.batches_of is None:
            return False
        split = self.batches_of._supply.upcoming().progress
        return split.consumers > 1 and not split.equal


@dataclass
class _Figures:
    epochs: int = 0
    rows: int = 0
    waiting_s: float = 0
    working_s: float = 0


class DataIterator:
    """Made by `Dataset.iterator`, `streaming_split` and Train. Each loop over it is one epoch."""

    def __init__(self, supply: Supply, context: DataContext) -> None:
        self._supply = supply
        self._context = context
        self._figures = _Figures()
        self._reading: Reading | None = None
        """The latest loop."""
        self._identity: Identity | None = None

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        _collate_fn: Callable[[Any], Any] | None = None,
    ) -> Iterable[Any]:
        """Batches of `batch_size` rows, the last perhaps smaller; with None, whole blocks.

        NumPy batches may be read-only. Blocks are always made ahead of their reader, so
        `prefetch_batches` only says how far ahead a collate function runs, on another thread.
        """
        whole_number(prefetch_batches, "prefetch_batches", least=0)
        size = optional_number(batch_size, "batch_size")
        buffer_rows = optional_number(local_shuffle_buffer_size, "local_shuffle_buffer_size")
        if buffer_rows and size is None:
            raise ValueError("local_shuffle_buffer_size needs a batch_size.")
        form = batches.parse_format(batch_format)
        arrow_dtypes = self._context.enable_arrow_backed_pandas_conversion
        window = 2 * max(buffer_rows, size or 0) if buffer_rows else 0
        seed = optional_number(local_shuffle_seed, "local_shuffle_seed", least=0)

        def cut(blocks: Iterable[Block], sizes: deque[int]) -> Batches:
            for run in batching.whole_batches(blocks, size, drop_last):
                step = min(size or run.num_rows, run.num_rows)
                sizes += [step] * (run.num_rows // step)
                if form == "numpy":
                    yield from batching.numpy_batches(run, size)
                else:
                    for block in batching.slices(run, size):
                        yield batches.to_batch(block, form, arrow_dtypes)

        def epoch() -> Batches:
            with self._loop(window, seed if window else None) as (reading, shares):
                # Batches are made ahead, and count only as they are handed over.
                sizes: deque[int] = deque()
                made = cut(reading.arranged(self._blocks(shares, joined=size is None)), sizes)
                if _collate_fn is not None:
                    made = prepared(made, _collate_fn, prefetch_batches)
                with contextlib.closing(made):
                    for batch in made:
                        reading.taken += sizes.popleft()
                        yield batch

        return Epochs(epoch, self)

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Iterable[Any]:
        """Batches as dicts of tensors, or as `collate_fn` makes them.

        `dtypes` is one torch dtype, or a dict with one for each column. The device "auto" is the
        training worker's own, and the CPU anywhere else. `collate_fn` is given dicts of arrays,
        unless its class in `sunglint.data.collate_fn` asks for another form.
        """
        from sunglint.data._blocks.torch_batches import Converter

        converter = Converter(dtypes, device, collate_fn, pin_memory)
        ahead = whole_number(prefetch_batches, "prefetch_batches", least=0)
        collated = self.iter_batches(
            prefetch_batches=ahead if converter.is_slow else 0,
            batch_size=batch_size,
            batch_format=collate_fn._format if isinstance(collate_fn, CollateFn) else "numpy",
            drop_last=drop_last,
            local_shuffle_buffer_size=local_shuffle_buffer_size,
            local_shuffle_seed=local_shuffle_seed,
            _collate_fn=converter.collate,
        )
        return Epochs(lambda: (converter.place(batch) for batch in collated), self)

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        """Each row as a dict."""

        def epoch() -> Iterator[dict[str, Any]]:
            with self._loop() as (reading, shares):
                for block in self._blocks(shares):
                    for part in batching.slices(block, _ROWS_AT_ONCE):
                        for row in batches.to_rows(part):
                            reading.taken += 1
                            yield row

        return Epochs(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where this iterator is, as a few values that JSON holds, for `load_state_dict`.

        It counts what the latest loop has been handed. Once that loop has run to its end, it is
        the start of the next epoch. In mid-epoch, every shuffle must have a seed.
        """
        identity, reading = self._identified(), self._reading
        if reading is None or reading.has_ended:
            return to_state(self._supply.upcoming(), identity.fingerprint)
        position, unseeded = reading.position, identity.unseeded
        if position.progress.window and position.progress.seeds == (None,):
            unseeded = [*unseeded, "the local shuffle (local_shuffle_seed)"]
        if unseeded and position.is_mid_epoch:
            raise ValueError(
                f"This epoch could not be resumed, because {' and '.join(unseeded)} would give "
                "another order. Pass a seed, or take the state_dict between epochs."
            )
        return to_state(self._with_all_seeds(position), identity.fingerprint)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next loop give the rest of the epoch in which `state_dict()` was taken.

        The shards of a split each take their own state, or all take that of one of them. If they
        are now more or fewer, they share the rows that were left.
        """
        position, fingerprint = from_state(state_dict)
        if fingerprint != self._identified().fingerprint:
            raise misfit("its operators, their seeds, or its files, rows or blocks have changed")
        self._supply.load(position)
        self._reading = None

    def schema(self) -> Schema | None:
        """The schema of the dataset that this reads."""
        return self._supply.schema()

    def materialize(self) -> MaterializedDataset:
        """Read one epoch, and keep its rows as a dataset."""
        from sunglint.data._methods.base import DatasetBase

        with self._loop() as (_, shares):
            pieces = [piece for share in shares for piece in share]
        if not pieces and (schema := self.schema()) is not None:
            empty = schema.base_schema.empty_table()  # A shard with no rows keeps its columns.
            pieces = [Piece(objects.put(empty), 0, *BlockInfo.of(empty))]
        return DatasetBase(Stored([]), self._context)._holding(pieces)

    def get_context(self) -> DataContext:
        """The settings of the dataset that this reads."""
        return self._context

    def stats(self) -> str:
        """How long this iterator's consumer has waited for data, and how long it has worked."""
        figures = self._figures
        return (
            f"Epochs: {figures.epochs}. Rows: {figures.rows:,}. "
            f"Waiting for blocks: {figures.waiting_s:.2f} s. "
            f"Batching and consuming: {figures.working_s:.2f} s."
        )

    def _identified(self) -> Identity:
        self._identity = self._identity or self._supply.identity()
        return self._identity

    def _with_all_seeds(self, position: Position) -> Position:
        """Another number of consumers must know what each of these took from its last window."""
        progress = position.progress
        if not progress.window:
            return position
        known = self._supply.seeds(position.edition.epoch)
        seeds = tuple(known.get(rank, progress.seeds[0]) for rank in range(progress.consumers))
        if len(set(seeds)) == 1:
            return position
        return position._replace(progress=progress._replace(seeds=seeds))

    @contextlib.contextmanager
    def _loop(
        self, window: int = 0, seed: int | None = None
    ) -> Iterator[tuple[Reading, Iterator[list[Piece]]]]:
        with self._supply.epoch(seed) as (position, shares):
            try:
                reading = self._reading = Reading(position, self._supply.rank, window, seed)
            except ValueError:
                self._supply.load(position)  # A loop with the right arguments may follow.
                raise
            self._figures.epochs += 1
            yield reading, reading.needed(shares)
        reading.has_ended = True

    def _blocks(self, shares: Iterable[list[Piece]], joined: bool = False) -> Iterator[Block]:
        """`joined` makes one block of each share, so that all consumers get as many."""
        figures = self._figures
        asked = time.perf_counter()
        for pieces in shares:
            blocks: Iterable[Block] = map(fetch, pieces)
            for block in [concat([*blocks])] if joined and len(pieces) > 1 else blocks:
                given = time.perf_counter()
                figures.waiting_s += given - asked
                figures.rows += block.num_rows
                try:
                    yield block
                finally:
                    asked = time.perf_counter()
                    figures.working_s += asked - given

    def __iter__(self) -> NoReturn:
        raise TypeError("A DataIterator is not iterable itself. Use iter_batches() or iter_rows().")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_attribute(self, name)


def fetch(piece: Piece) -> Block:
    try:
        return objects.get(piece.ref).slice(piece.start, piece.rows)
    except ObjectLostError as error:
        raise lost_blocks("The dataset's reader") from error
