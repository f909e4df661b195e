"""What Parquet, CSV and JSON share: streaming a task's blocks into as many files as they need."""

from __future__ import annotations

import abc
import collections
import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from sunglint.data._blocks.block import Block
from sunglint.data._sinks import hive, names
from sunglint.data._sinks.staging import StagedFile
from sunglint.data.datasource.datasink import TaskContext
from sunglint.data.datasource.file_datasink import FileDatasink

Append = Callable[[Block], Any]
Options = Mapping[str, Any]

_MOST_OPEN_FILES = 64


@dataclass(frozen=True)
class Layout:
    """How rows are divided among files."""

    min_rows: int | None = None
    max_rows: int | None = None
    min_bytes: int | None = None
    partition_cols: Sequence[str] = ()


@dataclass
class _OpenFile:
    append: Append
    close: Callable[[], None]
    schema: pa.Schema
    rows: int = 0


class TableSink(FileDatasink, abc.ABC):
    def __init__(
        self,
        path: str | os.PathLike[str],
        layout: Layout,
        options: Options,
        options_fn: Callable[[], Options] | None,
        **file_arguments: Any,
    ) -> None:
        super().__init__(path, **file_arguments)
        self.check(options)
        self._layout = layout
        self._options = options
        self._options_fn = options_fn

    @abc.abstractmethod
    def check(self, options: Options) -> None:
        """Refuse bad options here, before the dataset has been computed for nothing."""

    @abc.abstractmethod
    def encoder(
        self, file: pa.NativeFile, first: Block, options: Options
    ) -> AbstractContextManager[Append]:
        """What adds blocks to `file`. They all have the schema of `first`."""

    def describe(self, file: StagedFile, first: Block) -> None:
        file.is_empty = not first.num_rows

    @property
    def min_rows_per_write(self) -> int | None:
        return self._layout.min_rows

    @property
    def min_bytes_per_write(self) -> int | None:
        return self._layout.min_bytes

    def options(self) -> Options:
        if self._options_fn is None:
            return self._options
        options = {**self._options, **self._options_fn()}
        self.check(options)
        return options

    def write(self, blocks: Iterable[Block], ctx: TaskContext) -> None:
        name, options, most = self._task_name(ctx), self.options(), self._layout.max_rows
        files: dict[str, _OpenFile] = {}
        opened: collections.Counter[str] = collections.Counter()

        def file_for(folder: str, rows: Block) -> _OpenFile:
            if file := files.get(folder):
                if file.rows != most and rows.schema.equals(file.schema):
                    return file
                files.pop(folder).close()
            elif len(files) == _MOST_OPEN_FILES:
                # The newest: each block visits the folders in turn, so the oldest comes up next.
                files.popitem()[1].close()
            files[folder] = self._open(folder + _nth(name, opened[folder]), rows, options)
            opened[folder] += 1
            return files[folder]

        try:
            for block in (block for block in blocks if block.num_columns):
                for folder, rows in hive.partitions(block, self._layout.partition_cols):
                    while True:
                        file = file_for(folder, rows)
                        part = rows.slice(0, most and most - file.rows)
                        file.append(part)
                        file.rows += part.num_rows
                        if not (rows := rows.slice(part.num_rows)).num_rows:
                            break
        finally:
            with contextlib.ExitStack() as closing:
                for file in files.values():
                    closing.callback(file.close)

    def _open(self, name: str, first: Block, options: Options) -> _OpenFile:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.open_output_stream(f"{self.path}/{name}"))
            append = stack.enter_context(self.encoder(stream, first, options))
            assert self._stage is not None
            self.describe(self._stage.files[-1], first)
            return _OpenFile(append, stack.pop_all().close, first.schema)


def _nth(name: str, number: int) -> str:
    if "{i}" in name:
        return name.replace("{i}", str(number))
    return names.numbered(name, number) if number else name
