"""Reads Parquet files. Every footer is read first, so the schema and the row count are exact."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.parquet as pq

from sunglint.core.spelling import suggestion
from sunglint.data._blocks import foreign, tensors
from sunglint.data._blocks.block import Block, conform
from sunglint.data._plan.pushdown import Bounds, Pushdown
from sunglint.data._sources.file_format import FileFormat, Fragment, Inspection, UnreadableError
from sunglint.data._sources.files import File, is_local
from sunglint.data._sources.streams import Span

_FRAGMENT_BYTES = 4 * 2**20
"""Row groups smaller than this are read together."""
_BATCH_BYTES = 32 * 2**20
"""Row groups larger than this are decoded a part at a time."""
_BUFFER_BYTES = 2**20
"""Pages pass through a buffer that stays in the cache, which is quicker than reading a column."""


@dataclass(frozen=True)
class ParquetFormat(FileFormat):
    columns: tuple[str, ...] | None = None
    row_filter: pc.Expression | None = None
    schema: pa.Schema | None = None
    """The user's types, which the files' columns are converted to."""
    tensor_columns: Mapping[str, tuple[Any, Sequence[int]]] = field(default_factory=dict)
    open_options: Mapping[str, Any] = field(default_factory=dict)
    name = "ReadParquet"
    advice = "Choose one with schema=, or leave the column out with columns=."

    def files_to_inspect(self, files: Sequence[File], most_bytes: int | None) -> int:
        return len(files)

    def inspect(self, filesystem: pafs.FileSystem, file: File, span: Span | None) -> Inspection:
        with self._opened(filesystem, file.path) as parquet:
            footer, schema = parquet.metadata, foreign.adopt_schema(parquet.schema_arrow)
        if len(set(schema.names)) < len(schema):
            raise UnreadableError(f"has columns of the same name: {schema.names}.")
        fragments = [Fragment(file.path, 0, 0, range(0))]
        for index in range(footer.num_row_groups):
            group = footer.row_group(index)
            if (last := fragments[-1]).nbytes >= _FRAGMENT_BYTES:
                position = last.position + (last.rows or 0)
                fragments.append(last := Fragment(file.path, 0, 0, range(index, index), position))
            # Encoded pages can be far smaller than the columns that they become.
            nbytes = max(group.total_byte_size, 4 * group.num_rows * group.num_columns)
            fragments[-1] = last._replace(
                nbytes=last.nbytes + nbytes,
                rows=(last.rows or 0) + group.num_rows,
                part=range(last.part.start, index + 1),
            )
        # The types of columns that are not read cannot clash, but their names are there to suggest.
        fields = [self._field(each) for each in schema if self._is_data(each.name)]
        return Inspection(pa.schema(fields), fragments)

    def select(self, schema: pa.Schema) -> pa.Schema:
        if self.columns is None:
            return schema
        for name in self.columns:
            if name not in schema.names:
                hint = f" {suggestion(name, schema.names)}" if schema.names else ""
                raise ValueError(f"No file has the column {name!r}.{hint}")
        return pa.schema(map(schema.field, self.columns))

    def finish(self, block: Block) -> Block:
        return block if self.row_filter is None else block.filter(self.row_filter)

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterator[Block]:
        return (block for _, block in self.scan(filesystem, fragment, Pushdown(), None))

    def scan(
        self,
        filesystem: pafs.FileSystem,
        fragment: Fragment,
        pushdown: Pushdown,
        schema: pa.Schema | None,
    ) -> Iterator[tuple[int, Block]]:
        with self._opened(filesystem, fragment.path) as parquet:
            footer = parquet.metadata
            stored = [name for name in parquet.schema_arrow.names if self._is_data(name)]
            names = [name for name in stored if self._reads(name) and pushdown.reads(name)]
            indices = fragment.part if fragment.part.stop <= footer.num_row_groups else ()
            groups = [footer.row_group(index) for index in indices]
            if sum(group.num_rows for group in groups) != fragment.rows:
                raise UnreadableError("has changed since this dataset first used it. Read it anew.")
            kept = self._may_match(parquet, groups, pushdown, schema)
            step = max(1, (fragment.rows or 0) * _BATCH_BYTES // max(fragment.nbytes, 1))
            position = fragment.position
            for wanted, run in itertools.groupby(zip(indices, kept, strict=True), lambda p: p[1]):
                chosen = [index for index, _ in run]
                rows = sum(footer.row_group(index).num_rows for index in chosen)
                for block in _decoded(parquet, chosen, names, rows, step) if wanted else ():
                    yield position, self._converted(foreign.adopt(block), names, stored)
                    position += block.num_rows
                position += 0 if wanted else rows

    def _is_data(self, name: str) -> bool:
        # pandas stores an unnamed index under this name, and it is not the user's data.
        return not name.startswith("__index_level_") or name in (self.columns or ())

    def _reads(self, name: str) -> bool:
        tested = self.row_filter is not None and name in str(self.row_filter)
        return self.columns is None or name in self.columns or tested

    def _field(self, stored: pa.Field) -> pa.Field:
        name = stored.name
        if not self._reads(name):
            return pa.field(name, pa.null())
        if name in self.tensor_columns:
            return pa.field(
                name, _tensors(pa.array([], pa.binary()), name, self.tensor_columns).type
            )
        return self.schema.field(name) if self.schema and name in self.schema.names else stored

    def _converted(self, block: Block, names: Sequence[str], stored: Sequence[str]) -> Block:
        """The block with its final types, and with nulls in the file's other columns."""
        if block.column_names != names:
            block = block.select(names)  # Asked for "a.b", Arrow also gives a struct "a".
        for name in self.tensor_columns.keys() & set(names):
            column = _tensors(block[name].combine_chunks(), name, self.tensor_columns)
            block = block.set_column(names.index(name), name, column)
        if self.schema is not None:
            try:
                block = conform(block, pa.schema(map(self._field, block.schema)), "the file")
            except ValueError as error:
                raise UnreadableError(f"does not fit schema=. {error}") from None
        if len(names) == len(stored):
            return block.replace_schema_metadata()
        present, nulls = set(names), pa.nulls(block.num_rows)
        return pa.table({name: block[name] if name in present else nulls for name in stored})

    def _may_match(
        self,
        parquet: pq.ParquetFile,
        groups: Sequence[pq.RowGroupMetaData],
        pushdown: Pushdown,
        schema: pa.Schema | None,
    ) -> list[bool]:
        if schema is None or not (pushdown.conditions and groups):
            return [True] * len(groups)
        # Statistics are ordered as the file's type is, so they say nothing of a converted column.
        usable = {
            each.name
            for each in parquet.schema_arrow
            if each.name in pushdown.tested
            and each.name in schema.names
            and schema.field(each.name).type == each.type
            and not pa.types.is_nested(each.type)
        }
        leaves = (parquet.schema.column(i) for i in range(groups[0].num_columns))
        places = {c.name: i for i, c in enumerate(leaves) if c.name in usable and c.path == c.name}
        parts = [
            {name: _bounds(group.column(i), schema.field(name).type) for name, i in places.items()}
            for group in groups
        ]
        return pushdown.may_match(schema, parts)

    @contextlib.contextmanager
    def _opened(self, filesystem: pafs.FileSystem, path: str) -> Iterator[pq.ParquetFile]:
        near = is_local(filesystem)
        options = {"pre_buffer": not near, "buffer_size": _BUFFER_BYTES * near, **self.open_options}
        with filesystem.open_input_file(path) as source:
            try:
                yield pq.ParquetFile(source, **options)
            except (pa.ArrowInvalid, OSError) as error:
                raise UnreadableError(f"cannot be read as Parquet: {error}") from None


def _decoded(
    parquet: pq.ParquetFile, groups: list[int], names: list[str], rows: int, step: int
) -> Iterator[Block]:
    # A task holds one CPU, so it uses one thread.
    if not names:
        yield pa.table({"": pa.nulls(rows)}).select([])
    elif rows <= step * 1.5:
        yield parquet.read_row_groups(groups, columns=names, use_threads=False)
    else:
        for batch in parquet.iter_batches(step, groups, names, use_threads=False):
            yield pa.Table.from_batches([batch])


def _bounds(chunk: pq.ColumnChunkMetaData, data_type: pa.DataType) -> Bounds:
    if (found := chunk.statistics) is None:
        return Bounds()
    nulls = not found.has_null_count or found.null_count > 0
    if not found.has_min_max or data_type == pa.float16():
        return Bounds(nulls=nulls)
    if getattr(data_type, "unit", None) == "ns":  # Python's times have no nanoseconds.
        exact = json.loads(found.logical_type.to_json()).get("timeUnit") == "nanoseconds"
        return Bounds(found.min_raw, found.max_raw, nulls) if exact else Bounds(nulls=nulls)
    try:
        low, high = found.min, found.max
    except (ValueError, OverflowError):
        return Bounds(nulls=nulls)  # A text that was cut inside a character, or a year above 9999.
    return Bounds(nulls=nulls) if low != low or high != high else Bounds(low, high, nulls)


def _tensors(
    column: pa.Array, name: str, layouts: Mapping[str, tuple[Any, Sequence[int]]]
) -> pa.Array:
    """Arrays from the bytes that `tobytes()` gave."""
    dtype, shape = layouts[name]
    width = np.dtype(dtype).itemsize * math.prod(shape)
    try:
        packed = column.cast(pa.binary(width))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        packed = None
    if packed is None or packed.null_count:
        raise UnreadableError(
            f"has a row in {name!r} that is not {width} bytes, as tensor_column_schema implies."
        )
    data = memoryview(packed.buffers()[1] or b"")[packed.offset * width :][: len(packed) * width]
    return tensors.from_numpy(np.frombuffer(data, dtype).reshape(len(packed), *shape))
