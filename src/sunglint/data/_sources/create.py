"""The functions that create a dataset."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.csv as pacsv

from sunglint.data._arguments import optional_number, refuse, whole_number
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Read, Source
from sunglint.data._sources.csv import CsvFormat
from sunglint.data._sources.file_source import FileSource
from sunglint.data._sources.files import FileSet, Paths
from sunglint.data._sources.parquet import ParquetFormat
from sunglint.data.context import DataContext
from sunglint.data.dataset import Dataset

_REMOTE_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "label_selector", "fallback_strategy", "max_calls"),
    *("resources", "accelerator_type", "runtime_env"),
)


def read_csv(
    paths: Paths,
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    partitioning: str | None = "hive",
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    read_options: pacsv.ReadOptions | None = None,
    parse_options: pacsv.ParseOptions | None = None,
    convert_options: pacsv.ConvertOptions | None = None,
    **remote_options: Any,
) -> Dataset:
    """Read CSV files, folders of them or local globs, compressed or not.

    The delimiter, a byte-order mark, a title above the header and decimal commas are detected,
    unless one of the `pyarrow.csv` options says otherwise. `remote_options` are those of the read
    tasks: `num_cpus`, `label_selector`, `ray_remote_args` and so on.
    """
    for name, value, expected in (
        ("read_options", read_options, pacsv.ReadOptions),
        ("parse_options", parse_options, pacsv.ParseOptions),
        ("convert_options", convert_options, pacsv.ConvertOptions),
    ):
        if value is not None and not isinstance(value, expected):
            raise TypeError(f"{name} must be a pyarrow.csv.{expected.__name__}, not {value!r}.")
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partitioning, include_paths
    )
    csv = CsvFormat(read_options, parse_options, convert_options, arrow_open_stream_args or {})
    count = _num_blocks(parallelism, override_num_blocks)
    return _read("read_csv", FileSource(files, csv), count, concurrency, remote_options)


def read_parquet(
    paths: Paths,
    *,
    filesystem: Any = None,
    columns: Sequence[str] | None = None,
    parallelism: int = -1,
    partitioning: str | None = "hive",
    merge_schema: bool = False,
    include_paths: bool = False,
    file_extensions: Sequence[str] | None = ("parquet", "parq", "pq"),
    ignore_missing_paths: bool = False,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """Read Parquet files, folders of them or local globs.

    The schemas of all files are merged, whatever `merge_schema` says. `remote_options` are those
    of the read tasks: `num_cpus`, `label_selector`, `ray_remote_args` and so on.
    """
    if columns is not None and (
        isinstance(columns, str) or not columns or not all(isinstance(c, str) for c in columns)
    ):
        raise ValueError(f"columns must be a list of one or more names, not {columns!r}.")
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partitioning, include_paths
    )
    parquet = ParquetFormat(None if columns is None else tuple(columns), include_paths)
    count = _num_blocks(parallelism, override_num_blocks)
    return _read("read_parquet", FileSource(files, parquet), count, concurrency, remote_options)


def _num_blocks(parallelism: int, override_num_blocks: int | None) -> int | None:
    """`parallelism` is the older name, and -1 leaves the choice to us."""
    if override_num_blocks not in (None, -1):
        return whole_number(override_num_blocks, "override_num_blocks")
    return None if parallelism == -1 else whole_number(parallelism, "parallelism")


def _read(
    call: str, source: Source, count: int | None, concurrency: int | None, others: dict[str, Any]
) -> Dataset:
    named = {name: others.pop(name, None) for name in _REMOTE_OPTIONS}
    extra = others.pop("ray_remote_args", None)
    refuse(call, **others)
    compute = TaskPoolStrategy(optional_number(concurrency, "concurrency"))
    plan = Read(source, compute, Request.parse(call, compute, extra, **named), count)
    return Dataset(plan, DataContext.get_current().copy())
