"""The methods that write a dataset."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sunglint.data._arguments import optional_number
from sunglint.data._execution.submitter import Submitter
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._sinks.write import Destination, SaveMode, WriteParquet, check_writer, parse_mode
from sunglint.data._sources.files import locate

if TYPE_CHECKING:
    pass


class WritingMethods(DatasetBase):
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
