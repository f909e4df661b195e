"""The methods that run a dataset and hand over its rows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sunglint.data._arguments import whole_number
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import concat
from sunglint.data._methods.base import DatasetBase
from sunglint.data.iterator import DataIterator, fetch

if TYPE_CHECKING:
    from sunglint.data.dataset import MaterializedDataset


class ConsumingMethods(DatasetBase):
    def iterator(self) -> DataIterator:
        """An iterator over the whole dataset, which can be sent to a task or an actor."""
        return DataIterator(self._execute, functools.partial(self._schema, 0), self._context)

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
        """See `DataIterator.iter_batches`."""
        return self.iterator().iter_batches(
            prefetch_batches=prefetch_batches,
            batch_size=batch_size,
            batch_format=batch_format,
            drop_last=drop_last,
            local_shuffle_buffer_size=local_shuffle_buffer_size,
            local_shuffle_seed=local_shuffle_seed,
        )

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
        """See `DataIterator.iter_torch_batches`."""
        return self.iterator().iter_torch_batches(
            prefetch_batches=prefetch_batches,
            batch_size=batch_size,
            dtypes=dtypes,
            device=device,
            collate_fn=collate_fn,
            drop_last=drop_last,
            local_shuffle_buffer_size=local_shuffle_buffer_size,
            local_shuffle_seed=local_shuffle_seed,
            pin_memory=pin_memory,
        )

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        """Each row as a dict."""
        return self.iterator().iter_rows()

    def take(self, limit: int = 20) -> list[dict[str, Any]]:
        """The first `limit` rows."""
        return list(self.limit(limit).iter_rows())

    def take_all(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Every row. Raises ValueError if there are more than `limit`."""
        if limit is None:
            return list(self.iter_rows())
        rows = self.take(whole_number(limit, "limit", least=0) + 1)
        _check_limit(len(rows), limit)
        return rows

    def to_pandas(self, limit: int | None = None) -> Any:
        """Every row in one DataFrame. Raises ValueError if there are more than `limit`."""
        source = self if limit is None else self.limit(whole_number(limit, "limit", least=0) + 1)
        block = concat([fetch(piece) for piece in source._execute()] or [pa.table({})])
        _check_limit(block.num_rows, limit)
        arrow_dtypes = self._context.enable_arrow_backed_pandas_conversion
        return batches.to_batch(block, "pandas", arrow_dtypes, writable=True)

    def materialize(self) -> MaterializedDataset:
        """Run the dataset and keep its blocks, so that later uses do not run it again."""
        return self._holding(list(self._execute()))


def _check_limit(rows: int, limit: int | None) -> None:
    if limit is not None and rows > limit:
        raise ValueError(f"The dataset has more than the limit of {limit} rows.")
