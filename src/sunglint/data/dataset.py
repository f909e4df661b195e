"""The dataset: a lazy plan, with the methods that extend it and those that run it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import pyarrow as pa

from sunglint.data import _batches
from sunglint.data._arguments import no_such_attribute, optional_number, refuse, whole_number
from sunglint.data._blocks import Piece, concat, count_rows, divide, widen
from sunglint.data._compute import Compute, Request, TaskPoolStrategy, choose_compute
from sunglint.data._executor import Pieces, execute
from sunglint.data._files import locate
from sunglint.data._ingest import make_shards
from sunglint.data._plan import Limit, Map, Node, Read, Stored, Summary, chain, name_of
from sunglint.data._schema import Schema
from sunglint.data._shuffle import shuffle as shuffle_pieces
from sunglint.data._steps import MapBatches
from sunglint.data._stratify import stratified_split
from sunglint.data._submitter import Submitter
from sunglint.data._write import Destination, SaveMode, WriteParquet, check_writer, parse_mode
from sunglint.data.context import DataContext
from sunglint.data.iterator import DataIterator, fetch

__all__ = ["Dataset", "MaterializedDataset", "Schema"]


class Dataset:
    """Rows in blocks. Nothing runs until they are consumed, and then again each time.

    Create one with `read_csv`, `read_parquet`, `range` or `from_items`. Rows keep their order.
    """

    def __init__(self, plan: Node, context: DataContext) -> None:
        self._plan = plan
        self._context = context
        self._known_schema: pa.Schema | None = None

    @property
    def context(self) -> DataContext:
        """This dataset's own settings. Those derived from it start with a copy."""
        return self._context

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        batch_size: int | None = None,
        compute: Compute | None = None,
        batch_format: str | None = "default",
        zero_copy_batch: bool = True,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
        udf_modifying_row_count: bool = True,
        ray_remote_args_fn: None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Apply `fn` to batches of at most `batch_size` rows, or with None to whole blocks.

        `fn` returns or yields dicts of arrays, DataFrames or Arrow tables. A function runs on
        tasks. A class is constructed once in each actor of a pool, and its instance is called.
        Batches are read-only unless `zero_copy_batch` is False.
        """
        refuse("map_batches", ray_remote_args_fn=ray_remote_args_fn)
        is_class = _check_callable(fn)
        if not is_class and (fn_constructor_args or fn_constructor_kwargs):
            raise ValueError("fn_constructor_args and fn_constructor_kwargs need fn to be a class.")
        size = optional_number(batch_size, "batch_size")
        if num_gpus and size is None:
            raise ValueError("With num_gpus, give a batch_size: a whole block may not fit a GPU.")
        chosen = choose_compute(is_class, compute, concurrency)
        resources = {"num_cpus": num_cpus, "num_gpus": num_gpus, "memory": memory}
        request = Request.parse("map_batches", chosen, ray_remote_args, **resources)
        constructor = tuple(fn_constructor_args or ()), dict(fn_constructor_kwargs or {})
        step = MapBatches(
            fn,
            size,
            _batches.parse_format(batch_format),
            zero_copy_batch,
            tuple(fn_args or ()),
            dict(fn_kwargs or {}),
            constructor if is_class else None,
        )
        return Dataset(Map(self._plan, (step,), chosen, request), self._context.copy())

    def limit(self, limit: int) -> Dataset:
        """The first `limit` rows. The work behind them stops once they exist."""
        rows = whole_number(limit, "limit", least=0)
        return Dataset(Limit(self._plan, rows), self._context.copy())

    def train_test_split(
        self,
        test_size: int | float,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        stratify: str | None = None,
    ) -> tuple[MaterializedDataset, MaterializedDataset]:
        """Run the dataset, and split off its last rows: `test_size` of them, or that fraction.

        With `stratify`, each value of that column gives the same fraction of its rows.
        """
        if stratify is not None and shuffle:
            raise ValueError("Pass either stratify or shuffle=True, not both.")
        optional_number(seed, "seed", least=0)
        is_count = isinstance(test_size, numbers.Integral)
        if is_count:
            whole_number(test_size, "test_size")
        elif not isinstance(test_size, numbers.Real):
            raise TypeError(f"test_size must be an int or a float, not {test_size!r}.")
        elif not 0 < test_size < 1:
            raise ValueError(f"As a fraction, test_size must be between 0 and 1, not {test_size}.")
        pieces = list(self._execute())
        rows = count_rows(pieces)
        kept = rows - int(test_size) if is_count else int(rows * (1 - test_size))
        if not 0 < kept < rows:
            raise ValueError(f"test_size={test_size} leaves one side of {rows} rows empty.")
        if shuffle:
            pieces = shuffle_pieces(pieces, seed, Submitter(self._context))
        if stratify is None:
            train, test = divide(pieces, [kept, rows - kept])
        else:
            fraction = test_size / rows if is_count else test_size
            train, test = stratified_split(pieces, stratify, fraction, Submitter(self._context))
        return self._holding(train), self._holding(test)

    def streaming_split(
        self, n: int, *, equal: bool = False, locality_hints: Any = None
    ) -> list[DataIterator]:
        """`n` iterators over different rows, to be read at the same time by different workers.

        The dataset runs once an epoch for all of them. With `equal`, each gets the same number of
        rows, and up to `n - 1` rows are dropped. `locality_hints` has no effect.
        """
        return make_shards(self, whole_number(n, "n"), equal=equal).iterators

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
        return _batches.to_batch(block, "pandas", arrow_dtypes, writable=True)

    def count(self) -> int:
        """The number of rows. Where the source knows it, no row is read."""
        rows = self._summary(self._plan).rows
        return count_rows(self._execute()) if rows is None else rows

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """The columns, or None if there are none. It may run the dataset up to its first row."""
        if fetch_if_missing or isinstance(self._plan, Stored):
            return self._schema(lent_cpus=0)
        return None if self._known_schema is None else Schema(self._known_schema)

    def materialize(self) -> MaterializedDataset:
        """Run the dataset and keep its blocks, so that later uses do not run it again."""
        return self._holding(list(self._execute()))

    def write_parquet(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Mapping[str, Any] | None = None,
        min_rows_per_file: int | None = None,
        max_rows_per_file: int | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        **arrow_parquet_args: Any,
    ) -> None:
        """Write Parquet files into the folder `path`. They appear only once all are complete.

        `arrow_parquet_args` are `row_group_size` and those of `pyarrow.parquet.ParquetWriter`.
        """
        least = optional_number(min_rows_per_file, "min_rows_per_file") or 0
        most = optional_number(max_rows_per_file, "max_rows_per_file", max(least, 1))
        compute = TaskPoolStrategy(optional_number(concurrency, "concurrency"))
        request = Request.parse("write_parquet", compute, ray_remote_args)
        writer_options = check_writer(arrow_parquet_args)
        filesystem, folder = locate(path, filesystem)
        destination = Destination(filesystem, folder, parse_mode(mode))
        stream_options = arrow_open_stream_args or {}
        step = WriteParquet(
            filesystem, destination.staging, least, most, stream_options, writer_options
        )
        submitter = Submitter(self._context)
        destination.write(self._plan, step, compute, request, submitter, try_create_dir)

    def _execute(self, lent_cpus: float = 0) -> Pieces:
        return execute(self._plan, Submitter(self._context, lent_cpus))

    def _holding(self, pieces: list[Piece]) -> MaterializedDataset:
        kept = [piece for piece in pieces if piece.rows] or pieces[:1]
        return MaterializedDataset(Stored(kept), self._context.copy())

    def _summary(self, node: Node, lent_cpus: float = 0) -> Summary:
        if isinstance(node, Read):
            return node.source.summary(Submitter(self._context, lent_cpus), node.request)
        if isinstance(node, Stored):
            schemas = [piece.schema for piece in node.pieces]
            try:
                schema = functools.reduce(widen, schemas) if schemas else None
            except ValueError:
                schema = schemas[0]  # As for a dataset that has not run.
            return Summary(count_rows(node.pieces), schema)
        if isinstance(node, Limit):
            rows, schema = self._summary(node.input, lent_cpus)
            return Summary(None if rows is None else min(rows, node.rows), schema)
        return Summary()

    def _schema(self, lent_cpus: float) -> Schema | None:
        if self._known_schema is None:
            self._known_schema = self._summary(self._plan, lent_cpus).schema
        if self._known_schema is None:
            with contextlib.closing(self._execute(lent_cpus)) as pieces:
                for piece in pieces:
                    self._known_schema = piece.schema
                    if piece.rows:
                        break
        return Schema(self._known_schema) if self._known_schema else None

    def __repr__(self) -> str:
        return f"Dataset({' -> '.join(map(name_of, chain(self._plan)))})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise AttributeError("A Dataset has no len(), since that may run it. Use count().")

    def __iter__(self) -> NoReturn:
        raise TypeError("A Dataset is not iterable itself. Use iter_batches() or iter_rows().")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_attribute(self, name)


class MaterializedDataset(Dataset):
    """A dataset whose blocks exist. They are freed when nothing refers to them."""

    _plan: Stored

    def num_blocks(self) -> int:
        return len(self._plan.pieces)

    def __repr__(self) -> str:
        rows, schema = self._summary(self._plan)
        columns = ", ".join(f"{field.name}: {field.type}" for field in schema or ())
        return (
            f"MaterializedDataset(num_blocks={self.num_blocks()}, num_rows={rows}, "
            f"schema={{{columns}}})"
        )


def _check_callable(fn: Any) -> bool:
    """Return whether `fn` is a class."""
    is_class = inspect.isclass(fn)
    call = inspect.getattr_static(fn, "__call__", None) if is_class else fn
    if not callable(fn) or (is_class and not any("__call__" in vars(c) for c in fn.__mro__)):
        raise ValueError(f"fn must be a function, or a class with a __call__ method, not {fn!r}.")
    if inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call):
        raise ValueError("Sunglint does not support an async fn. Call asyncio.run() inside it.")
    return is_class


def _check_limit(rows: int, limit: int | None) -> None:
    if limit is not None and rows > limit:
        raise ValueError(f"The dataset has more than the limit of {limit} rows.")
