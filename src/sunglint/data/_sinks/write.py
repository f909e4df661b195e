"""Writes files in two phases, so that each row appears once and a failure leaves nothing.

Tasks write into a hidden folder, and report the files that they finished. Only when all have
succeeded are the reported files moved into place; those of a task that died are never reported.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from sunglint.core import objects
from sunglint.data._arguments import optional_number, refuse
from sunglint.data._blocks.block import Block, conform, widen
from sunglint.data._execution.executor import execute
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Map, Node
from sunglint.data._plan.step import Step
from sunglint.data._sources.files import is_local
from sunglint.data.context import DataContext

logger = logging.getLogger("sunglint.data")

_STAGING = "_sunglint_staging_"
_DICTIONARY_SAMPLE = 4096
_REPORT = pa.schema({"name": pa.string(), "rows": pa.int64(), "schema": pa.binary()})


class SaveMode(str, enum.Enum):
    """What a write does when its folder already holds files."""

    APPEND = "append"
    OVERWRITE = "overwrite"
    IGNORE = "ignore"
    ERROR = "error"
    CREATE = "create"


def parse_mode(mode: Any) -> SaveMode:
    try:
        return SaveMode(mode)
    except ValueError:
        choices = ", ".join(repr(each.value) for each in SaveMode)
        raise ValueError(f"mode must be one of {choices}, not {mode!r}.") from None


def check_writer(options: Mapping[str, Any]) -> dict[str, Any]:
    """Try the writer's options here, before the dataset has been computed for nothing."""
    known = {*inspect.signature(pq.ParquetWriter).parameters, "row_group_size"}
    known -= {"where", "schema", "options"}
    refuse("write_parquet", **{k: v for k, v in options.items() if k not in known})
    options = {name: value for name, value in options.items() if name in known}
    optional_number(options.get("row_group_size"), "row_group_size")
    if isinstance(codec := options.get("compression"), str):
        try:
            pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([]), compression=codec).close()
        except pa.ArrowException as error:
            raise ValueError(f"write_parquet cannot use compression={codec!r}: {error}") from None
    return options


@dataclass(frozen=True)
class WriteParquet(Step):
    """A step whose output is one block that lists the files that it wrote."""

    filesystem: pafs.FileSystem
    staging: str
    least_rows: int
    max_rows: int | None
    stream_options: Mapping[str, Any]
    writer_options: Mapping[str, Any]
    name = "Write"

    @property
    def min_rows(self) -> int:
        return self.least_rows

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        options = dict(self.writer_options)
        row_group_size = options.pop("row_group_size", None)
        files: list[dict[str, Any]] = []
        with contextlib.ExitStack() as open_file:
            writer = schema = None
            for block in blocks:
                while block.num_columns:
                    full = files and files[-1]["rows"] == self.max_rows
                    if writer is None or full or not block.schema.equals(schema):
                        open_file.close()
                        encoded = block.schema.serialize().to_pybytes()
                        files.append({"name": _staged_name(), "rows": 0, "schema": encoded})
                        writer = self._open(files[-1]["name"], block, options, open_file)
                        schema = block.schema
                    room = self.max_rows and self.max_rows - files[-1]["rows"]
                    part = block.slice(0, room)
                    writer.write_table(part, row_group_size=row_group_size)
                    files[-1]["rows"] += part.num_rows
                    block = block.slice(part.num_rows)
                    if not block.num_rows:
                        break
        yield pa.Table.from_pylist(files, _REPORT)

    def rewrite(self, name: str, schema: pa.Schema, context: DataContext) -> str:
        """Copy a staged file with a wider schema, and return the copy's name."""
        with self.filesystem.open_input_file(f"{self.staging}/{name}") as source:
            parquet = pq.ParquetFile(source)
            groups = map(parquet.read_row_group, range(parquet.num_row_groups))
            (report,) = self.apply((conform(group, schema) for group in groups), context)
        return str(report["name"][0])

    def _open(
        self, name: str, first: Block, options: dict[str, Any], stack: contextlib.ExitStack
    ) -> pq.ParquetWriter:
        path = f"{self.staging}/{name}"
        stream = stack.enter_context(
            self.filesystem.open_output_stream(path, **self.stream_options)
        )
        if not any(pa.types.is_nested(getattr(t, "storage_type", t)) for t in first.schema.types):
            options = {"use_dictionary": _repetitive_columns(first), **options}
        return stack.enter_context(pq.ParquetWriter(stream, first.schema, **options))


def _staged_name() -> str:
    return f"{os.urandom(8).hex()}.staged"


def _with_one_schema(
    files: Sequence[Mapping[str, Any]], step: WriteParquet, request: Request, submitter: Submitter
) -> list[str]:
    """The names to commit, after writing again any file whose types came out narrower.

    Most readers take a folder's schema from its first file, where a column may hold only nulls.
    """
    names = [file["name"] for file in files]
    encodings = dict.fromkeys(file["schema"] for file in files)
    schemas = {each: pa.ipc.read_schema(pa.py_buffer(each)) for each in encodings}
    if len(schemas) < 2:
        return names
    try:
        widest = functools.reduce(widen, schemas.values())
        narrow = [file["name"] for file in files if not schemas[file["schema"]].equals(widest)]
        calls = [(step, name, widest, submitter.context) for name in narrow]
        copies = submitter.run_each(WriteParquet.rewrite, "Rewrite", request, calls)
    except ValueError as error:
        logger.warning("The files were written with different schemas. %s", error)
        return names
    renamed = dict(zip(narrow, copies, strict=True))
    return [renamed.get(name, name) for name in names]


def _repetitive_columns(block: Block) -> list[str]:
    """Building a dictionary for numbers that are all different is most of the time of a write."""
    sample = block.slice(0, _DICTIONARY_SAMPLE)
    return [
        field.name
        for field, column in zip(sample.schema, sample.columns, strict=True)
        if not (pa.types.is_integer(field.type) or field.type in (pa.float32(), pa.float64()))
        or len(column.unique()) < 0.99 * len(column)
    ]


class Destination:
    """One write's folder."""

    def __init__(self, filesystem: pafs.FileSystem, folder: str, mode: SaveMode) -> None:
        self._filesystem = filesystem
        self._folder = folder
        self._mode = mode
        # Folders are read in name order, so the time puts appended rows after the earlier ones.
        self._id = f"{time.time_ns():016x}{os.urandom(8).hex()}"
        self.staging = f"{folder}/{_STAGING}{self._id}"

    def write(
        self,
        plan: Node,
        step: WriteParquet,
        compute: TaskPoolStrategy,
        request: Request,
        submitter: Submitter,
        create_folder: bool,
    ) -> None:
        kind = self._filesystem.get_file_info(self._folder).type
        if kind == pafs.FileType.File:
            raise NotADirectoryError(f"{self._folder} is a file, and a write needs a folder.")
        existed = kind == pafs.FileType.Directory
        if not existed and not create_folder and is_local(self._filesystem):
            raise FileNotFoundError(f"There is no folder {self._folder}, and try_create_dir=False.")
        old = self._entries() if existed else []
        if old and self._mode is SaveMode.IGNORE:
            return
        if old and self._mode in (SaveMode.ERROR, SaveMode.CREATE):
            raise ValueError(
                f"{self._folder} already exists and holds files, and mode={self._mode.value!r}."
            )

        self._filesystem.create_dir(self.staging)
        committed = False
        try:
            if is_local(self._filesystem):
                submitter.require_shared_folder(self.staging, "The output folder")
            writing = Map(plan, (step,), compute, request, needs_min_rows=step.min_rows > 0)
            files: list[dict[str, Any]] = []
            with contextlib.closing(execute(writing, submitter, writes=True)) as reports:
                for piece in reports:
                    files += objects.get(piece.ref).slice(piece.start, piece.rows).to_pylist()
            # One file with no rows keeps the schema of an empty dataset.
            files = [file for file in files if file["rows"]] or files[:1]
            self._commit(_with_one_schema(files, step, request, submitter))
            committed = True
        finally:
            with contextlib.suppress(OSError):
                self._filesystem.delete_dir(self.staging)
                if not (committed or existed) and is_local(self._filesystem):
                    os.rmdir(self._folder)
        for entry in old if self._mode is SaveMode.OVERWRITE else ():
            with contextlib.suppress(FileNotFoundError):
                remove = (
                    self._filesystem.delete_file if entry.is_file else self._filesystem.delete_dir
                )
                remove(entry.path)

    def _entries(self) -> list[pafs.FileInfo]:
        entries = self._filesystem.get_file_info(pafs.FileSelector(self._folder))
        return [entry for entry in entries if not entry.base_name.startswith(_STAGING)]

    def _commit(self, names: Sequence[str]) -> None:
        moved = []
        try:
            for index, name in enumerate(names):
                moved.append(f"{self._folder}/{self._id}_{index:06}.parquet")
                self._filesystem.move(f"{self.staging}/{name}", moved[-1])
        except BaseException:
            for path in moved:
                with contextlib.suppress(OSError):
                    self._filesystem.delete_file(path)
            raise
