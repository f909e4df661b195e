"""Reads a dataset, or one shard of it, as batches or rows."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from sunglint.core import objects
from sunglint.data._arguments import no_such_attribute, optional_number, whole_number
from sunglint.data._blocks import batches, batching
from sunglint.data._blocks.block import Block, Piece
from sunglint.data._blocks.schema import Schema
from sunglint.data.context import DataContext

__all__ = ["DataIterator"]

T = TypeVar("T")

_ROWS_AT_ONCE = 1024


class _Epochs(Generic[T]):
    """Each loop over this reads the data again."""

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return self._start()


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

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> Iterable[Any]:
        """Batches of `batch_size` rows, the last perhaps smaller; with None, whole blocks.

        NumPy batches may be read-only. `prefetch_batches` has no effect, since blocks are always
        made ahead of their reader.
        """
        whole_number(prefetch_batches, "prefetch_batches", least=0)
        size = optional_number(batch_size, "batch_size")
        buffer_rows = optional_number(local_shuffle_buffer_size, "local_shuffle_buffer_size")
        if buffer_rows and size is None:
            raise ValueError("local_shuffle_buffer_size needs a batch_size.")
        form = batches.parse_format(batch_format)
        arrow_dtypes = self._context.enable_arrow_backed_pandas_conversion

        def epoch() -> Iterator[Any]:
            with contextlib.closing(self._pieces()) as pieces:
                blocks: Iterable[Block] = map(fetch, pieces)
                if buffer_rows:
                    blocks = batching.shuffled(blocks, buffer_rows, local_shuffle_seed)
                for run in batching.whole_batches(blocks, size, drop_last):
                    if form == "numpy":
                        yield from batching.numpy_batches(run, size)
                    else:
                        for block in batching.slices(run, size):
                            yield batches.to_batch(block, form, arrow_dtypes)

        return _Epochs(epoch)

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: Any = None,
        device: Any = "auto",
        collate_fn: Callable[[dict[str, Any]], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> Iterable[Any]:
        """Batches as dicts of tensors, or as `collate_fn` makes them from dicts of arrays.

        `dtypes` is one torch dtype, or a dict with one for each column. The device "auto" is the
        training worker's own, and the CPU anywhere else.
        """
        from sunglint.data._blocks import torch_batches

        convert = torch_batches.converter(dtypes, device, collate_fn, pin_memory)
        arrays = self.iter_batches(
            prefetch_batches=prefetch_batches,
            batch_size=batch_size,
            drop_last=drop_last,
            local_shuffle_buffer_size=local_shuffle_buffer_size,
            local_shuffle_seed=local_shuffle_seed,
        )
        return _Epochs(lambda: (convert(batch) for batch in arrays))

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        """Each row as a dict."""

        def epoch() -> Iterator[dict[str, Any]]:
            with contextlib.closing(self._pieces()) as pieces:
                for piece in pieces:
                    for block in batching.slices(fetch(piece), _ROWS_AT_ONCE):
                        yield from batches.to_rows(block)

        return _Epochs(epoch)

    def schema(self) -> Schema | None:
        """The schema of the dataset that this reads."""
        return self._schema()

    def __iter__(self) -> NoReturn:
        raise TypeError("A DataIterator is not iterable itself. Use iter_batches() or iter_rows().")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_attribute(self, name)


def fetch(piece: Piece) -> Block:
    return objects.get(piece.ref).slice(piece.start, piece.rows)
