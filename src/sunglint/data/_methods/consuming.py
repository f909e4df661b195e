"""The methods that run a dataset and hand over its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sunglint.core.refs import ObjectRef
from sunglint.data._arguments import whole_number
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import Block, compact, concat
from sunglint.data._blocks.schema import Schema
from sunglint.data._execution.placement import check_operators
from sunglint.data._execution.submitter import Submitter
from sunglint.data._ingest.whole import Whole
from sunglint.data._methods.base import DatasetBase
from sunglint.data._methods.presumed_schema import presumed_schema
from sunglint.data._plan.compute import Request
from sunglint.data._sharing.claims import Lent
from sunglint.data.block import BlockAccessor
from sunglint.data.iterator import DataIterator, fetch

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset, MaterializedDataset


class ConsumingMethods(DatasetBase):
    def iterator(self) -> DataIterator:
        """An iterator over the whole dataset, which can be sent to a task or an actor."""
        return DataIterator(Whole(self), self._context)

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
        """See `DataIterator.iter_batches`."""
        return self.iterator().iter_batches(
            prefetch_batches=prefetch_batches,
            batch_size=batch_size,
            batch_format=batch_format,
            drop_last=drop_last,
            local_shuffle_buffer_size=local_shuffle_buffer_size,
            local_shuffle_seed=local_shuffle_seed,
            _collate_fn=_collate_fn,
        )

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
        return list(self._first(limit).iter_rows())

    def take_batch(self, batch_size: int = 20, *, batch_format: str | None = "default") -> Any:
        """The first `batch_size` rows, as one batch. Raises ValueError if there are none."""
        first = self._first(whole_number(batch_size, "batch_size"))
        taken = list(first.iter_batches(batch_size=batch_size, batch_format=batch_format))
        if not taken:
            raise ValueError("The dataset is empty, so it has no batch to take.")
        return taken[0]

    def show(self, limit: int = 20) -> None:
        """Print the first `limit` rows, one on each line."""
        for row in self.take(limit):
            print(row)

    def take_all(self, limit: int | None = None) -> list[dict[str, Any]]:
        """Every row. Raises ValueError if there are more than `limit`."""
        if limit is None:
            return list(self.iter_rows())
        rows = self.take(whole_number(limit, "limit", least=0) + 1)
        _check_limit(len(rows), limit)
        return rows

    def to_pandas(self, limit: int | None = None) -> Any:
        """Every row in one DataFrame. Raises ValueError if there are more than `limit`."""
        source = self if limit is None else self._first(whole_number(limit, "limit", least=0) + 1)
        blocks = [fetch(piece) for piece in source._execute()]
        block = concat(blocks) if blocks else (self._presumed(0) or pa.schema([])).empty_table()
        _check_limit(block.num_rows, limit)
        arrow_dtypes = self._context.enable_arrow_backed_pandas_conversion
        return batches.to_batch(block, "pandas", arrow_dtypes, writable=True)

    def materialize(self) -> MaterializedDataset:
        """Run the dataset and keep its blocks, so that later uses do not run it again."""
        return self._holding(list(self._execute()))

    def to_arrow_refs(self) -> list[ObjectRef[pa.Table]]:
        """Run the dataset, and return a ref to each block as an Arrow table."""
        return self._refs("ToArrow", compact)

    def to_pandas_refs(self) -> list[ObjectRef[Any]]:
        """Run the dataset, and return a ref to each block as a DataFrame."""
        arrow_dtypes = self._context.enable_arrow_backed_pandas_conversion
        return self._refs("ToPandas", lambda block: batches.to_pandas(compact(block), arrow_dtypes))

    def to_numpy_refs(self, *, column: str | None = None) -> list[ObjectRef[Any]]:
        """Run the dataset, and return a ref to each block as a dict of arrays, or to one column."""
        return self._refs("ToNumpy", lambda block: BlockAccessor(block).to_numpy(column))

    def _refs(self, name: str, convert: Callable[[Block], Any]) -> list[ObjectRef[Any]]:
        check_operators([(name, Request(), self._context)])
        calls = [(convert, piece.ref, piece.start, piece.rows) for piece in self._execute()]
        results = Submitter(self._context).finish_each(_converted, name, Request(), calls, 2)
        return [ref for ref, _ in results]

    def _first(self, rows: int) -> Dataset:
        """As `limit`, but its run is the one that this dataset's `stats` describes."""
        first = self.limit(rows)
        first._last_run = self._last_run
        return first

    def _schema(self, lent_cpus: Lent) -> Schema | None:
        if (schema := super()._schema(lent_cpus)) is not None:
            return schema
        self._known_schema = self._presumed(lent_cpus)
        return Schema(self._known_schema) if self._known_schema else None

    def _presumed(self, lent_cpus: Lent) -> pa.Schema | None:
        return presumed_schema(self._emptied_plan or self._plan, self._context, lent_cpus)


def _converted(
    convert: Callable[[Block], Any], block: Block, start: int, rows: int
) -> tuple[Any, None]:
    """The None is fetched to see whether the task failed, so that the result need not be."""
    return convert(block.slice(start, rows)), None


def _check_limit(rows: int, limit: int | None) -> None:
    if limit is not None and rows > limit:
        raise ValueError(f"The dataset has more than the limit of {limit} rows.")
