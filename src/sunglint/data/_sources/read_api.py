"""The functions that create a dataset from files, a database or a source of the user's.

Each takes the options of its read tasks as `remote_options`: `num_cpus`, `num_gpus`, `memory`,
`label_selector`, `runtime_env`, `ray_remote_args` and so on.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
import pyarrow.json as pajson

from sunglint.core import context
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.data._arguments import optional_number, refuse, whole_number
from sunglint.data._expressions.expr import Expr
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Read, Source
from sunglint.data._sources.binary import BinaryFormat
from sunglint.data._sources.csv import CsvFormat
from sunglint.data._sources.csv_file import CsvOptions
from sunglint.data._sources.custom import Datasource, source_of
from sunglint.data._sources.file_shuffle import FileShuffleConfig, parse_shuffle
from sunglint.data._sources.file_source import FileSource
from sunglint.data._sources.files import FileSet, PathFilter, Paths
from sunglint.data._sources.images import ImageFormat
from sunglint.data._sources.json import JsonFormat
from sunglint.data._sources.npy import NumpyFormat
from sunglint.data._sources.parquet import ParquetFormat
from sunglint.data._sources.partitioning import Partitioning
from sunglint.data._sources.path_columns import PathColumns
from sunglint.data._sources.sql import Connection, SqlSource
from sunglint.data._sources.streams import check_encoding
from sunglint.data._sources.text import TextFormat
from sunglint.data.context import DataContext
from sunglint.data.dataset import Dataset

Shuffle = Literal["files"] | FileShuffleConfig | None

_HIVE = Partitioning("hive")
_REMOTE_OPTIONS = (
    *("num_cpus", "num_gpus", "memory", "label_selector", "fallback_strategy", "max_calls"),
    *("resources", "accelerator_type", "runtime_env"),
)
_SCANNER_TUNING = ("batch_size", "batch_readahead", "fragment_readahead", "use_threads")
"""Arrow's own settings for speed, which change no row. The reader chooses these for itself."""
_PARQUET_OPTIONS = ("coerce_int96_timestamp_unit", "read_dictionary")


def read_parquet(
    paths: Paths,
    *,
    filesystem: Any = None,
    columns: Sequence[str] | None = None,
    parallelism: int = -1,
    tensor_column_schema: Mapping[str, tuple[Any, Sequence[int]]] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = _HIVE,
    merge_schema: bool = False,
    shuffle: Shuffle = None,
    include_paths: bool = False,
    include_row_hash: bool = False,
    file_extensions: Sequence[str] | None = ("parquet", "parq", "pq"),
    ignore_missing_paths: bool = False,
    skip_paths: Paths | None = None,
    filter: pc.Expression | Expr | None = None,
    schema: pa.Schema | None = None,
    dataset_kwargs: Mapping[str, Any] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """Read Parquet files, folders of them or globs.

    The schemas of all files are merged, whatever `merge_schema` says; `schema` chooses the columns
    and their types instead. A later `select_columns` or `filter(expr=...)` keeps the columns, row
    groups and files that it does not need from being read. `tensor_column_schema` gives the dtype
    and shape of columns that hold `ndarray.tobytes()`.
    """
    if columns is not None and (
        isinstance(columns, str) or not columns or not all(isinstance(c, str) for c in columns)
    ):
        raise ValueError(f"columns must be a list of one or more names, not {columns!r}.")
    _check_type("filter", filter, pc.Expression | Expr, "a Sunglint or pyarrow.compute expression")
    _check_type("schema", schema, pa.Schema, "a pyarrow.Schema")
    open_options = dict(dataset_kwargs or {})
    refuse("read_parquet", **{k: v for k, v in open_options.items() if k not in _PARQUET_OPTIONS})
    remote_options = {k: v for k, v in remote_options.items() if k not in _SCANNER_TUNING}
    if (names := columns or (schema.names if schema else None)) is not None:
        names = tuple(dict.fromkeys([*names, *(["path"] if include_paths else [])]))
    row_filter = filter if isinstance(filter, pc.Expression) else None
    file_format = ParquetFormat(
        None if isinstance(filter, Expr) else names,
        *(row_filter, schema, tensor_column_schema or {}),
        {name: value for name, value in open_options.items() if name in _PARQUET_OPTIONS},
    )
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter, skip_paths
    )
    from_paths = PathColumns.parse(partitioning, include_paths, include_row_hash, schema)
    source = FileSource(files, file_format, from_paths, parse_shuffle(shuffle), row_filter is None)
    rows = _read(
        "read_parquet", source, parallelism, override_num_blocks, concurrency, remote_options
    )
    if not isinstance(filter, Expr):
        return rows
    rows = rows.filter(expr=filter)
    hashes = ["row_hash"] if include_row_hash else []
    return rows.select_columns(list(dict.fromkeys([*names, *hashes]))) if names else rows


def read_csv(
    paths: Paths,
    *,
    encoding: str | None = None,
    read_options: pacsv.ReadOptions | None = None,
    parse_options: pacsv.ParseOptions | None = None,
    convert_options: pacsv.ConvertOptions | None = None,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = _HIVE,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """Read CSV files, folders of them or globs, compressed or not.

    The delimiter, a byte-order mark, a title above the header and decimal commas are detected,
    unless one of the `pyarrow.csv` options says otherwise. A file that could be read in more than
    one way is an error that names the option to pass.
    """
    _check_type("read_options", read_options, pacsv.ReadOptions, "a pyarrow.csv.ReadOptions")
    _check_type("parse_options", parse_options, pacsv.ParseOptions, "a pyarrow.csv.ParseOptions")
    _check_type(
        "convert_options", convert_options, pacsv.ConvertOptions, "a pyarrow.csv.ConvertOptions"
    )
    file_format = CsvFormat(
        CsvOptions(
            *(read_options, parse_options, convert_options, arrow_open_stream_args or {}),
            None if encoding is None else check_encoding(encoding),
        )
    )
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
    )
    columns = PathColumns.parse(partitioning, include_paths)
    source = FileSource(files, file_format, columns, parse_shuffle(shuffle))
    return _read("read_csv", source, parallelism, override_num_blocks, concurrency, remote_options)


def read_json(
    paths: Paths,
    *,
    lines: bool = False,
    encoding: str = "utf-8",
    read_options: pajson.ReadOptions | None = None,
    parse_options: pajson.ParseOptions | None = None,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = _HIVE,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = ("json", "jsonl", "ndjson"),
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """Read files of JSON objects, a row for each: JSON Lines, an array, or pretty-printed.

    The form is detected, and a row may be of any length, so neither `lines` nor `read_options` is
    needed. Text stays text, even if it looks like a date, unless `parse_options` gives its type.
    """
    _check_type("read_options", read_options, pajson.ReadOptions, "a pyarrow.json.ReadOptions")
    _check_type("parse_options", parse_options, pajson.ParseOptions, "a pyarrow.json.ParseOptions")
    file_format = JsonFormat(parse_options, check_encoding(encoding), arrow_open_stream_args or {})
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
    )
    columns = PathColumns.parse(partitioning, include_paths)
    source = FileSource(files, file_format, columns, parse_shuffle(shuffle))
    return _read("read_json", source, parallelism, override_num_blocks, concurrency, remote_options)


def read_text(
    paths: Paths,
    *,
    encoding: str = "utf-8",
    drop_empty_lines: bool = True,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """A row for each line, in the column "text". A line ends at LF, CRLF or CR."""
    file_format = TextFormat(
        check_encoding(encoding), drop_empty_lines, arrow_open_stream_args or {}
    )
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
    )
    columns = PathColumns.parse(partitioning, include_paths)
    source = FileSource(files, file_format, columns, parse_shuffle(shuffle))
    return _read("read_text", source, parallelism, override_num_blocks, concurrency, remote_options)


def read_binary_files(
    paths: Paths,
    *,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """A row for each file, in the column "bytes".

    A file whose name says that it is compressed is unpacked, unless `arrow_open_stream_args` is
    `{"compression": None}`.
    """
    file_format = BinaryFormat(arrow_open_stream_args or {})
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
    )
    columns = PathColumns.parse(partitioning, include_paths)
    source = FileSource(files, file_format, columns, parse_shuffle(shuffle))
    return _read(
        "read_binary_files", source, parallelism, override_num_blocks, concurrency, remote_options
    )


def read_images(
    paths: Paths,
    *,
    size: tuple[int, int] | None = None,
    mode: str | None = None,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_file_args: Mapping[str, Any] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = ("png", "jpg", "jpeg", "tif", "tiff", "bmp", "gif"),
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """A row for each image, as an array in the column "image". Needs Pillow.

    `size` is (height, width), and `mode` is one of Pillow's, such as "RGB". Without them each image
    keeps its own, and a batch of different shapes is an array of arrays.
    """
    file_format = ImageFormat.parse(size, mode, arrow_open_file_args or {})
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
    )
    columns = PathColumns.parse(partitioning, include_paths)
    source = FileSource(files, file_format, columns, parse_shuffle(shuffle))
    return _read(
        "read_images", source, parallelism, override_num_blocks, concurrency, remote_options
    )


def read_numpy(
    paths: Paths,
    *,
    allow_pickle: bool = False,
    filesystem: Any = None,
    parallelism: int = -1,
    arrow_open_stream_args: Mapping[str, Any] | None = None,
    partition_filter: PathFilter | None = None,
    partitioning: Partitioning | None = None,
    include_paths: bool = False,
    ignore_missing_paths: bool = False,
    shuffle: Shuffle = None,
    file_extensions: Sequence[str] | None = ("npy",),
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """A row for each item along the first axis of .npy files, in the column "data".

    `allow_pickle` lets a file of Python objects run code, so use it only on files that you trust.
    """
    for_numpy = ("encoding", "fix_imports", "max_header_size")
    load_options = {name: remote_options.pop(name) for name in for_numpy if name in remote_options}
    file_format = NumpyFormat(allow_pickle, load_options, arrow_open_stream_args or {})
    files = FileSet.parse(
        paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
    )
    columns = PathColumns.parse(partitioning, include_paths)
    source = FileSource(files, file_format, columns, parse_shuffle(shuffle))
    return _read(
        "read_numpy", source, parallelism, override_num_blocks, concurrency, remote_options
    )


def read_sql(
    sql: str,
    connection_factory: Callable[[], Connection],
    *,
    sql_params: Any = None,
    shard_keys: Sequence[str] | None = None,
    shard_hash_fn: str = "MD5",
    parallelism: int = -1,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """The rows of a query, read through the DB-API 2 connections that `connection_factory` opens.

    `sql_params` go to the driver, for the query's placeholders. With `shard_keys`, each task runs
    the query for the rows where `MOD(ABS(shard_hash_fn(keys)), tasks)` is its number, so an ORDER
    BY is lost. If the database cannot do that, one task reads everything, with a warning.
    """
    source = SqlSource(sql, connection_factory, sql_params, shard_keys, shard_hash_fn)
    return _read("read_sql", source, parallelism, override_num_blocks, concurrency, remote_options)


def read_datasource(
    datasource: Datasource,
    *,
    parallelism: int = -1,
    compute: TaskPoolStrategy | None = None,
    concurrency: int | None = None,
    override_num_blocks: int | None = None,
    **remote_options: Any,
) -> Dataset:
    """Read a `Datasource` of your own."""
    source = source_of(datasource)
    _check_type("compute", compute, TaskPoolStrategy, "a TaskPoolStrategy, as reads run on tasks")
    if concurrency is None and compute is not None:
        concurrency = compute.size
    if not datasource.supports_distributed_reads:
        here = context.get_runtime_context().get_node_id()
        pinned = {"scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=False)}
        remote_options["ray_remote_args"] = (remote_options.get("ray_remote_args") or {}) | pinned
    return _read(
        "read_datasource", source, parallelism, override_num_blocks, concurrency, remote_options
    )


def _check_type(name: str, value: Any, expected: Any, description: str) -> None:
    if value is not None and not isinstance(value, expected):
        raise TypeError(f"{name} must be {description}, not {value!r}.")


def _read(
    call: str,
    source: Source,
    parallelism: int,
    override_num_blocks: int | None,
    concurrency: int | None,
    others: dict[str, Any],
) -> Dataset:
    named = {name: others.pop(name, None) for name in _REMOTE_OPTIONS}
    extra = others.pop("ray_remote_args", None)
    refuse(call, **{name: others.pop(name, None) for name in ("catalog", "meta_provider")})
    refuse(call, **dict.fromkeys(others, True))  # Even a None may mean something, as header= does.
    compute = TaskPoolStrategy(optional_number(concurrency, "concurrency"))
    request = Request.parse(call, compute, extra, **named)
    plan = Read(source, compute, request, requested_blocks(parallelism, override_num_blocks))
    return Dataset(plan, DataContext.get_current().copy())


def requested_blocks(parallelism: int, override_num_blocks: int | None) -> int | None:
    """`parallelism` is the older name, and -1 leaves the choice to us."""
    if override_num_blocks not in (None, -1):
        return whole_number(override_num_blocks, "override_num_blocks")
    return None if parallelism == -1 else whole_number(parallelism, "parallelism")
