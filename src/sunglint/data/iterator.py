"""Reads a dataset, or one shard of it, as batches or rows."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from sunglint.core import objects
from sunglint.data._arguments import no_such_attribute, optional_number, whole_number
from sunglint.data._blocks import batches, batching
from sunglint.data._blocks.block import Block, Piece
from sunglint.data._blocks.prefetching import Batches, prepared
from sunglint.data._blocks.schema import Schema
from sunglint.data._execution.errors import lost_blocks
from sunglint.data._plan.nodes import Stored
from sunglint.data.collate_fn import CollateFn
from sunglint.data.context import DataContext
from sunglint.exceptions import ObjectLostError

if TYPE_CHECKING:
    from sunglint.data.dataset import MaterializedDataset

__all__ = ["DataIterator"]

T = TypeVar("T")

_ROWS_AT_ONCE = 1024


class _Epochs(Generic[T]):
    """Each loop over this reads the data again."""

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return self._start()


@dataclass
class _Figures:
    epochs: int = 0
    rows: int = 0
    waiting_s: float = 0
    working_s: float = 0


class DataIterator:
    """Made by `Dataset.iterator`, `streaming_split` and Train. Each loop over it is one epoch."""

    def __init__(
        self,
        pieces: Callable[[], Generator[Piece, None, None]],
        schema: Callable[[], Schema | None],
        context: DataContext,
    ) -> None:
        self._pieces = pieces
        self._schema = schema
        self._context = context
        self._figures = _Figures()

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

        def epoch() -> Batches:
            with contextlib.closing(self._blocks()) as stream:
                blocks: Iterable[Block] = stream
                if buffer_rows:
                    blocks = batching.shuffled(blocks, buffer_rows, local_shuffle_seed)
                for run in batching.whole_batches(blocks, size, drop_last):
                    if form == "numpy":
                        yield from batching.numpy_batches(run, size)
                    else:
                        for block in batching.slices(run, size):
                            yield batches.to_batch(block, form, arrow_dtypes)

        if _collate_fn is None:
            return _Epochs(epoch)
        return _Epochs(lambda: prepared(epoch(), _collate_fn, prefetch_batches))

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
        return _Epochs(lambda: (converter.place(batch) for batch in collated))

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        """Each row as a dict."""

        def epoch() -> Iterator[dict[str, Any]]:
            with contextlib.closing(self._blocks()) as blocks:
                for block in blocks:
                    for part in batching.slices(block, _ROWS_AT_ONCE):
                        yield from batches.to_rows(part)

        return _Epochs(epoch)

    def schema(self) -> Schema | None:
        """The schema of the dataset that this reads."""
        return self._schema()

    def materialize(self) -> MaterializedDataset:
        """Read one epoch, and keep its rows as a dataset."""
        from sunglint.data._methods.base import DatasetBase

        return DatasetBase(Stored([]), self._context)._holding(list(self._pieces()))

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

    def _blocks(self) -> Generator[Block, None, None]:
        figures = self._figures
        figures.epochs += 1
        asked = time.perf_counter()
        with contextlib.closing(self._pieces()) as pieces:
            for block in map(fetch, pieces):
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
