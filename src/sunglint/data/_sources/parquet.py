"""Reads Parquet files. Every footer is read first, so the schema and the row count are exact."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from sunglint.core.spelling import suggestion
from sunglint.data._blocks.block import Block
from sunglint.data._sources.file_source import Fragment, Inspection
from sunglint.data._sources.files import File, is_local

_FRAGMENT_BYTES = 4 * 2**20
"""Row groups smaller than this are read together."""


@dataclass(frozen=True)
class ParquetFormat:
    columns: tuple[str, ...] | None
    include_paths: bool
    name = "ReadParquet"
    advice = "Read those files separately, or leave the column out with columns=."

    def files_to_inspect(self, files: Sequence[File]) -> int:
        return len(files)

    def inspect(self, filesystem: pafs.FileSystem, file: File) -> Inspection:
        with _opened(filesystem, file.path) as parquet:
            footer, schema = parquet.metadata, parquet.schema_arrow
        fragments = [Fragment(file.path, 0, 0, range(0))]
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            if fragments[-1].nbytes >= _FRAGMENT_BYTES:
                fragments.append(Fragment(file.path, 0, 0, range(index, index)))
            _, nbytes, rows, part = fragments[-1]
            # Encoded pages can be far smaller than the columns that they become.
            nbytes += max(group.total_byte_size, 4 * group.num_rows * group.num_columns)
            rows = (rows or 0) + group.num_rows
            fragments[-1] = Fragment(file.path, nbytes, rows, range(part.start, index + 1))
        wanted = self._names(schema)
        fields = [schema.field(name) for name in wanted]
        if self.columns is not None:
            # The others' types cannot clash, but their names are there to suggest.
            fields += [pa.field(name, pa.null()) for name in schema.names if name not in wanted]
        return Inspection(pa.schema(fields), fragments)

    def select(self, schema: pa.Schema) -> pa.Schema:
        if self.columns is None:
            return schema
        for name in self.columns:
            if name not in schema.names:
                hint = f" {suggestion(name, schema.names)}" if schema.names else ""
                raise ValueError(f"No file has the column {name!r}.{hint}")
        names = dict.fromkeys([*self.columns, *(["path"] if self.include_paths else [])])
        return pa.schema(map(schema.field, names))

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        with _opened(filesystem, fragment.path) as parquet:
            names = self._names(parquet.schema_arrow)
            # A task holds one CPU, so it uses one thread.
            block = parquet.read_row_groups(list(fragment.part), columns=names, use_threads=False)
        yield block

    def _names(self, schema: pa.Schema) -> list[str]:
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"A Parquet file's columns must have different names: {schema.names}.")
        if self.columns is None:
            # pandas stores an unnamed index under this name, and it is not the user's data.
            return [name for name in schema.names if not name.startswith("__index_level_")]
        return [name for name in self.columns if name in schema.names]


@contextlib.contextmanager
def _opened(filesystem: pafs.FileSystem, path: str) -> Iterator[pq.ParquetFile]:
    with filesystem.open_input_file(path) as source:
        try:
            yield pq.ParquetFile(source, pre_buffer=not is_local(filesystem))
        except (pa.ArrowInvalid, OSError) as error:
            raise ValueError(f"{path} cannot be read as Parquet: {error}") from None
