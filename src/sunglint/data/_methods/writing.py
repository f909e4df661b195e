"""The methods that write a dataset."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from sunglint.data._arguments import optional_number, refuse
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Node
from sunglint.data._sinks.arrays import ImageDatasink, NumpyDatasink
from sunglint.data._sinks.csv import CSVDatasink
from sunglint.data._sinks.job import WriteJob
from sunglint.data._sinks.json import JSONDatasink
from sunglint.data._sinks.modes import SaveMode
from sunglint.data._sinks.parquet import ParquetDatasink
from sunglint.data._sinks.sql import SQLDatasink
from sunglint.data._sinks.tables import Layout
from sunglint.data.datasource.datasink import Datasink
from sunglint.data.datasource.filename_provider import FilenameProvider

Path = str | os.PathLike[str]
Arguments = Mapping[str, Any]


class WritingMethods(DatasetBase):
    def write_parquet(
        self,
        path: Path,
        *,
        partition_cols: Sequence[str] | None = None,
        filesystem: Any = None,
        catalog: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Arguments | None = None,
        filename_provider: FilenameProvider | None = None,
        arrow_parquet_args_fn: Callable[[], Arguments] | None = None,
        min_rows_per_file: int | None = None,
        max_rows_per_file: int | None = None,
        min_bytes_per_file: int | None = None,
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        **arrow_parquet_args: Any,
    ) -> None:
        """Write Parquet files into the folder `path`. They appear once all have been written.

        `partition_cols` become `key=value` folders. `arrow_parquet_args` are `row_group_size`,
        `schema` and the options of `pyarrow.parquet.ParquetWriter`.
        """
        refuse("write_parquet", catalog=catalog)
        least = _least_rows(min_rows_per_file, num_rows_per_file)
        layout = Layout(
            least,
            optional_number(max_rows_per_file, "max_rows_per_file", least or 1),
            optional_number(min_bytes_per_file, "min_bytes_per_file"),
            _partition_columns(partition_cols),
        )
        files = _files(filesystem, try_create_dir, arrow_open_stream_args, filename_provider, mode)
        sink = ParquetDatasink(
            path, layout, arrow_parquet_args, arrow_parquet_args_fn, file_format="parquet", **files
        )
        self._write("write_parquet", sink, ray_remote_args, concurrency)

    def write_csv(
        self,
        path: Path,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Arguments | None = None,
        filename_provider: FilenameProvider | None = None,
        arrow_csv_args_fn: Callable[[], Arguments] | None = None,
        min_rows_per_file: int | None = None,
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        **arrow_csv_args: Any,
    ) -> None:
        """Write CSV files into the folder `path`. They appear once all have been written.

        `write_options` may be a `pyarrow.csv.WriteOptions`.
        """
        layout = Layout(_least_rows(min_rows_per_file, num_rows_per_file))
        files = _files(filesystem, try_create_dir, arrow_open_stream_args, filename_provider, mode)
        sink = CSVDatasink(
            path, layout, arrow_csv_args, arrow_csv_args_fn, file_format="csv", **files
        )
        self._write("write_csv", sink, ray_remote_args, concurrency)

    def write_json(
        self,
        path: Path,
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Arguments | None = None,
        filename_provider: FilenameProvider | None = None,
        pandas_json_args_fn: Callable[[], Arguments] | None = None,
        min_rows_per_file: int | None = None,
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
        **pandas_json_args: Any,
    ) -> None:
        """Write JSON Lines files into the folder `path`. They appear once all have been written.

        Numbers are exact, NaN and the infinities become null, and times are ISO 8601. With any
        `pandas_json_args`, the files are written by `DataFrame.to_json`, which rounds floats.
        """
        layout = Layout(_least_rows(min_rows_per_file, num_rows_per_file))
        files = _files(filesystem, try_create_dir, arrow_open_stream_args, filename_provider, mode)
        sink = JSONDatasink(
            path, layout, pandas_json_args, pandas_json_args_fn, file_format="json", **files
        )
        self._write("write_json", sink, ray_remote_args, concurrency)

    def write_numpy(
        self,
        path: Path,
        *,
        column: str,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Arguments | None = None,
        filename_provider: FilenameProvider | None = None,
        min_rows_per_file: int | None = None,
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
        num_rows_per_file: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
    ) -> None:
        """Write one column as `.npy` files in the folder `path`. The first axis is the rows."""
        least = _least_rows(min_rows_per_file, num_rows_per_file)
        files = _files(filesystem, try_create_dir, arrow_open_stream_args, filename_provider, mode)
        sink = NumpyDatasink(path, column, min_rows_per_file=least, **files)
        self._write("write_numpy", sink, ray_remote_args, concurrency)

    def write_images(
        self,
        path: Path,
        column: str,
        file_format: str = "png",
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        arrow_open_stream_args: Arguments | None = None,
        filename_provider: FilenameProvider | None = None,
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
    ) -> None:
        """Write each array of `column` as an image in the folder `path`, with Pillow."""
        files = _files(filesystem, try_create_dir, arrow_open_stream_args, filename_provider, mode)
        sink = ImageDatasink(path, column, file_format, **files)
        self._write("write_images", sink, ray_remote_args, concurrency)

    def write_sql(
        self,
        sql: str,
        connection_factory: Callable[[], Any],
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Run `sql` for each row, with the row's values as its parameters, in column order.

        Each task is one transaction. Delivery is at least once: a task whose worker dies just
        after committing is run again, and a job that fails keeps what its tasks committed.
        """
        sink = SQLDatasink(sql, connection_factory)
        self._write("write_sql", sink, ray_remote_args, concurrency)

    def write_datasink(
        self,
        datasink: Datasink[Any],
        *,
        ray_remote_args: Arguments | None = None,
        concurrency: int | None = None,
    ) -> None:
        """Write to a sink of your own: each row once to a file sink, at least once to another."""
        if not isinstance(datasink, Datasink):
            raise TypeError(f"datasink must be an instance of a Datasink, not {datasink!r}.")
        self._write("write_datasink", datasink, ray_remote_args, concurrency)

    def _write(
        self, call: str, sink: Datasink[Any], remote_args: Arguments | None, concurrency: int | None
    ) -> None:
        compute = TaskPoolStrategy(optional_number(concurrency, "concurrency"))
        request = Request.parse(call, compute, remote_args)
        WriteJob(sink, compute, request, self._submitter(), self._schema_of).run(self._plan)

    def _schema_of(self, plan: Node) -> pa.Schema | None:
        schema = (self if plan is self._plan else self._derived(plan))._schema(lent_cpus=0)
        return schema.base_schema if schema else None


def _files(
    filesystem: Any,
    try_create_dir: bool,
    stream_args: Arguments | None,
    provider: FilenameProvider | None,
    mode: SaveMode | str,
) -> dict[str, Any]:
    return {
        "filesystem": filesystem,
        "try_create_dir": try_create_dir,
        "open_stream_args": stream_args,
        "filename_provider": provider,
        "mode": mode,
    }


def _least_rows(min_rows_per_file: int | None, num_rows_per_file: int | None) -> int | None:
    if min_rows_per_file is not None and num_rows_per_file is not None:
        raise ValueError("num_rows_per_file is the old name of min_rows_per_file. Give only one.")
    least = optional_number(min_rows_per_file, "min_rows_per_file")
    return least or optional_number(num_rows_per_file, "num_rows_per_file")


def _partition_columns(given: Any) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(names, list | tuple) or not all(isinstance(n, str) and n for n in names):
        raise ValueError(f"partition_cols must be a list of column names, not {given!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"partition_cols names a column twice: {given!r}.")
    return tuple(names)
