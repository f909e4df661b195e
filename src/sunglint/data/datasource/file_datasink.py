"""The classes to derive from, to write a file format of your own."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from sunglint.core.storage.location import Location
from sunglint.data._arguments import optional_number
from sunglint.data._blocks.block import concat
from sunglint.data._sinks import names
from sunglint.data._sinks.modes import SaveMode, parse_mode
from sunglint.data._sinks.staging import Stage
from sunglint.data._sources.files import CODECS, locate
from sunglint.data.block import BlockAccessor
from sunglint.data.datasource.datasink import Datasink, TaskContext
from sunglint.data.datasource.filename_provider import FilenameProvider

__all__ = ["BlockBasedFileDatasink", "RowBasedFileDatasink"]


class FileDatasink(Datasink[None]):
    """A sink whose files appear in `path` together, once every task has succeeded."""

    _stage: Stage | None = None
    """Set in each write task."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        try_create_dir: bool = True,
        open_stream_args: Mapping[str, Any] | None = None,
        filename_provider: FilenameProvider | None = None,
        dataset_uuid: str | None = None,
        file_format: str | None = None,
        mode: SaveMode | str = SaveMode.APPEND,
    ) -> None:
        self.filesystem, self.path = locate(path, filesystem)
        self.try_create_dir = try_create_dir
        self.open_stream_args = dict(open_stream_args or {})
        self.dataset_uuid = dataset_uuid
        self.file_format = file_format
        self.mode = parse_mode(mode)
        if filename_provider is None:
            # Readers know a compressed file by its name.
            codec = self.open_stream_args.get("compression")
            suffixes = [suffix for suffix, known in CODECS.items() if known == codec]
            extension = ".".join(filter(None, [file_format, *suffixes[:1]]))
            filename_provider = FilenameProvider(dataset_uuid, extension or None)
        self.filename_provider = names.check_provider(filename_provider)

    def open_output_stream(self, path: str) -> pa.NativeFile:
        """Open the file that will be at `path`, below `self.path`, once the write has committed."""
        name = names.check_name(path.removeprefix(f"{self.path}/"))
        options = {"compression": names.codec_of(name), **self.open_stream_args}
        if self._stage is not None:
            path = self._stage.reserve(name)
        else:
            # Another sink is calling this one, and nothing would commit a staged file.
            Location.parse(path, self.filesystem).parent.make_folder()
        return self.filesystem.open_output_stream(path, **options)

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> None:
        """Join the task's rows into one block, and write that."""
        if with_rows := [block for block in blocks if block.num_rows]:
            self.write_block(BlockAccessor.for_block(concat(with_rows)), 0, ctx)

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        """Write a block to files opened with `open_output_stream`."""
        raise NotImplementedError

    def _task_name(self, ctx: TaskContext) -> str:
        name = self.filename_provider.get_filename_for_task(ctx.kwargs["write_uuid"], ctx.task_idx)
        return names.check_name(name)


class RowBasedFileDatasink(FileDatasink):
    """Writes a file for each row. Define `write_row_to_file`."""

    def write_row_to_file(self, row: dict[str, Any], file: pa.NativeFile) -> None:
        """Put one row's bytes in `file`."""
        raise NotImplementedError(f"{type(self).__name__} must define write_row_to_file.")

    def write(self, blocks: Iterable[pa.Table], ctx: TaskContext) -> None:
        """Write each block as it comes."""
        for index, block in enumerate(block for block in blocks if block.num_rows):
            self.write_block(BlockAccessor.for_block(block), index, ctx)

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        """Call `write_row_to_file` for each row."""
        name = self._task_name(ctx)
        for index, row in enumerate(block.iter_rows(public_row_format=True)):
            path = f"{self.path}/{names.numbered(name, block_index, index)}"
            with self.open_output_stream(path) as file:
                self.write_row_to_file(dict(row), file)


class BlockBasedFileDatasink(FileDatasink):
    """Writes a file for each task. Define `write_block_to_file`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        min_rows_per_file: int | None = None,
        **file_datasink_kwargs: Any,
    ) -> None:
        super().__init__(path, **file_datasink_kwargs)
        self._min_rows_per_file = optional_number(min_rows_per_file, "min_rows_per_file")

    def write_block_to_file(self, block: BlockAccessor, file: pa.NativeFile) -> None:
        """Put a block's bytes in `file`."""
        raise NotImplementedError(f"{type(self).__name__} must define write_block_to_file.")

    def write_block(self, block: BlockAccessor, block_index: int, ctx: TaskContext) -> None:
        """Call `write_block_to_file` on a new file."""
        name = self._task_name(ctx)
        name = names.numbered(name, block_index) if block_index else name
        with self.open_output_stream(f"{self.path}/{name}") as file:
            self.write_block_to_file(block, file)

    @property
    def min_rows_per_write(self) -> int | None:
        """The `min_rows_per_file` that the sink was made with."""
        return self._min_rows_per_file
