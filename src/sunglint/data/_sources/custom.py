"""The classes from which users derive sources of their own, and what runs them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import confinement, uris
from sunglint.data._arguments import refuse
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import Block
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Partition, Source, Summary
from sunglint.data._sources.file_format import FileFormat, Fragment
from sunglint.data._sources.file_shuffle import FileShuffleConfig, parse_shuffle, shuffled
from sunglint.data._sources.file_source import FileSource, Reading
from sunglint.data._sources.files import FileSet, PathFilter, Paths, group_evenly
from sunglint.data._sources.memory import block_count
from sunglint.data._sources.partitioning import Partitioning
from sunglint.data._sources.path_columns import PathColumns
from sunglint.data._sources.streams import open_by_name
from sunglint.data.block import BlockMetadata
from sunglint.data.context import DataContext


class ReadTask:
    """One task's share of a `Datasource`.

    `read_fn` runs on a worker, and returns or yields Arrow tables, DataFrames or dicts of arrays.
    It may run again after a failure, and must then give the same rows. Errors name the
    `input_files` in its metadata.
    """

    def __init__(
        self,
        read_fn: Callable[[], Iterable[Any]],
        metadata: BlockMetadata,
        schema: pa.Schema | None = None,
        per_task_row_limit: int | None = None,
    ) -> None:
        self.read_fn = read_fn
        self.metadata = metadata
        self.schema = schema
        self.per_task_row_limit = per_task_row_limit

    def __call__(self) -> Iterator[Block]:
        left = self.per_task_row_limit
        for block in _as_blocks(self.read_fn(), "A ReadTask's function"):
            yield block if left is None else block.slice(0, left)
            if left is not None and (left := left - block.num_rows) <= 0:
                return


class Datasource:
    """Derive from this, define `get_read_tasks`, and pass an instance to `read_datasource`."""

    def get_name(self) -> str:
        """What plans and statistics call it."""
        return type(self).__name__.removesuffix("Datasource")

    def estimate_inmemory_data_size(self) -> int | None:
        """Its size in bytes, if that is cheap to tell. A larger source is asked for more tasks."""
        return None

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        """About `parallelism` tasks, in the order of their rows. Called when the dataset runs."""
        raise NotImplementedError(f"{type(self).__name__} must define get_read_tasks.")

    @property
    def supports_distributed_reads(self) -> bool:
        """False if its tasks must run on the node that creates the dataset."""
        return True


class FileBasedDatasource(Datasource):
    """A source of files in a format of your own: define `_read_stream`.

    The arguments are those of `read_binary_files`.
    """

    _FILE_EXTENSIONS: ClassVar[str | Sequence[str] | None] = None

    def __init__(
        self,
        paths: Paths,
        *,
        filesystem: Any = None,
        schema: pa.Schema | None = None,
        open_stream_args: Mapping[str, Any] | None = None,
        meta_provider: None = None,
        partition_filter: PathFilter | None = None,
        partitioning: Partitioning | None = None,
        ignore_missing_paths: bool = False,
        shuffle: str | FileShuffleConfig | None = None,
        include_paths: bool = False,
        file_extensions: Sequence[str] | None = None,
    ) -> None:
        refuse("FileBasedDatasource", meta_provider=meta_provider)
        self._files = FileSet.parse(
            paths, filesystem, file_extensions, ignore_missing_paths, partition_filter
        )
        self._filesystem = self._files.filesystem
        self._schema = schema
        self._open_stream_args = dict(open_stream_args or {})
        self._path_columns = PathColumns.parse(partitioning, include_paths)
        self._shuffle = parse_shuffle(shuffle)

    def _read_stream(self, f: pa.NativeFile, path: str) -> Iterable[Any]:
        """Yield the rows of one open file, as Arrow tables, DataFrames or dicts of arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define _read_stream.")

    def _open_input_source(
        self, filesystem: pafs.FileSystem, path: str, **open_args: Any
    ) -> pa.NativeFile:
        """Open a file as a decompressed stream. Override this for a format that needs to seek."""
        return open_by_name(filesystem, path, open_args)

    def get_read_tasks(
        self,
        parallelism: int,
        per_task_row_limit: int | None = None,
        data_context: DataContext | None = None,
    ) -> list[ReadTask]:
        """For a subclass that adjusts the tasks. Otherwise the files are listed on a worker."""
        fragments = [Fragment(*file) for file in self._files.list()]
        fragments = shuffled(fragments, self._shuffle, 0) if self._shuffle else fragments
        reading = Reading(self._filesystem, _UserFormat(self), self._path_columns)
        tasks = []
        for group in group_evenly(fragments, [each.nbytes for each in fragments], parallelism):
            size, paths = sum(each.nbytes for each in group), [each.path for each in group]
            metadata = BlockMetadata(None, size, None, paths)
            read = functools.partial(reading.read, group)
            tasks.append(ReadTask(read, metadata, per_task_row_limit=per_task_row_limit))
        return tasks


def source_of(datasource: Any) -> Source:
    if not isinstance(datasource, Datasource):
        hint = " Call it, to make one." if isinstance(datasource, type) else ""
        raise TypeError(f"read_datasource needs a Datasource, not {datasource!r}.{hint}")
    if type(datasource).get_read_tasks is not FileBasedDatasource.get_read_tasks:
        return _UserSource(datasource)
    assert isinstance(datasource, FileBasedDatasource)
    if not hasattr(datasource, "_files"):
        raise TypeError(f"{type(datasource).__name__}.__init__ must call super().__init__(paths).")
    file_format = _UserFormat(datasource)
    return FileSource(datasource._files, file_format, datasource._path_columns, datasource._shuffle)


class _UserFormat(FileFormat):
    is_tabular = False
    is_thread_safe = False

    def __init__(self, datasource: FileBasedDatasource) -> None:
        self.name = f"Read{datasource.get_name()}"
        self._datasource = datasource

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        source, path = self._datasource, fragment.path
        with source._open_input_source(filesystem, path, **source._open_stream_args) as stream:
            yield from _as_blocks(source._read_stream(stream, path), "_read_stream")


@dataclass(frozen=True, eq=False)
class _UserSource:
    datasource: Datasource

    @property
    def name(self) -> str:
        return f"Read{self.datasource.get_name()}"

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        # What a source holds may depend on how many tasks it is asked for, so it is not asked here.
        return Summary()

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        source, plan = self.datasource, self.datasource.get_read_tasks
        wants_context = "data_context" in inspect.signature(plan).parameters
        with confinement.within(submitter.selector):
            count = count or block_count(source.estimate_inmemory_data_size() or 0, submitter)
            tasks = plan(count, data_context=submitter.context) if wants_context else plan(count)
            tasks = list(tasks) if isinstance(tasks, Iterable) else [tasks]
        if not all(isinstance(task, ReadTask) for task in tasks):
            raise TypeError(f"{self.name}: get_read_tasks must return a list of ReadTask objects.")
        partitions = [
            Partition(
                functools.partial(_run, task),
                files=tuple(map(uris.scrub, getattr(task.metadata, "input_files", None) or ())),
            )
            for task in tasks
        ]
        return partitions or [Partition(lambda: [pa.table({})], 0)]


def _run(task: ReadTask) -> Iterator[Block]:
    if isinstance(task.schema, pa.Schema):
        yield task.schema.empty_table()  # Kept only if no rows follow.
    yield from _as_blocks(task(), "A ReadTask")


def _as_blocks(result: Any, what: str) -> Iterator[Block]:
    if (
        isinstance(result, Mapping)
        or hasattr(result, "columns")
        or not isinstance(result, Iterable)
    ):
        raise TypeError(
            f"{what} must yield blocks, or return a list of them. It returned a "
            f"{type(result).__name__}."
        )
    for batch in result:
        yield batch if isinstance(batch, pa.Table) else batches.to_block(batch)
