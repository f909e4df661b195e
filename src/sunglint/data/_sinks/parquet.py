"""Writes Parquet files, all with one schema."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from sunglint.data._arguments import optional_number, refuse
from sunglint.data._blocks.block import Block, conform, widen
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._sinks.staging import Stage, StagedFile
from sunglint.data._sinks.tables import Append, Options, TableSink

logger = logging.getLogger("sunglint.data")

_DICTIONARY_SAMPLE = 4096


class ParquetDatasink(TableSink):
    def check(self, options: Options) -> None:
        known = {*inspect.signature(pq.ParquetWriter).parameters, "row_group_size"}
        known -= {"where", "options"}
        refuse("write_parquet", **{k: True for k in options if k not in known})
        optional_number(options.get("row_group_size"), "row_group_size")
        if not isinstance(options.get("schema"), pa.Schema | None):
            raise TypeError(f"schema must be a pyarrow.Schema, not {options['schema']!r}.")
        if self.open_stream_args.get("compression") not in (None, "detect"):
            raise ValueError(
                "A compressed stream would hide a Parquet file from its readers. "
                "Pass compression= to write_parquet itself, not in arrow_open_stream_args."
            )
        if isinstance(codec := options.get("compression"), str):
            try:
                pq.ParquetWriter(pa.BufferOutputStream(), pa.schema([]), compression=codec).close()
            except pa.ArrowException as error:
                message = f"write_parquet cannot use compression={codec!r}: {error}"
                raise ValueError(message) from None

    @contextlib.contextmanager
    def encoder(self, file: pa.NativeFile, first: Block, options: Options) -> Iterator[Append]:
        settings = dict(options)
        row_group_size = settings.pop("row_group_size", None)
        schema = first.schema
        if (given := settings.pop("schema", None)) is not None:
            kept = [field for field in given if field.name not in self._layout.partition_cols]
            schema = pa.schema(kept, given.metadata)
            for name in (name for name in first.column_names if name not in schema.names):
                raise ValueError(f"The column {name!r} is not in schema=. Add it, or drop it.")
        nested = any(pa.types.is_nested(getattr(t, "storage_type", t)) for t in schema.types)
        if not nested and "column_encoding" not in settings:
            settings.setdefault("use_dictionary", _repetitive_columns(conform(first, schema)))
        with pq.ParquetWriter(file, schema, **settings) as writer:
            yield lambda block: writer.write_table(conform(block, schema), row_group_size)

    def describe(self, file: StagedFile, first: Block) -> None:
        super().describe(file, first)
        if self.options().get("schema") is None:
            file.schema = first.schema.serialize().to_pybytes()

    def with_one_schema(
        self, files: Sequence[StagedFile], staging: str, request: Request, submitter: Submitter
    ) -> list[StagedFile]:
        """The files to commit, after writing again any whose types came out narrower.

        Most readers take a folder's schema from its first file, where a column may be all nulls.
        """
        encodings = dict.fromkeys(file.schema for file in files)
        if len(encodings) < 2:
            return list(files)
        schemas = {each: pa.ipc.read_schema(pa.py_buffer(each)) for each in encodings}
        try:
            widest = functools.reduce(widen, schemas.values())
            narrow = [file for file in files if not schemas[file.schema].equals(widest)]
            calls = [(self, file, staging, widest) for file in narrow]
            copies = submitter.run_each(ParquetDatasink._rewrite, "Rewrite", request, calls)
        except ValueError as error:
            logger.warning("The files were written with different schemas. %s", error)
            return list(files)
        replaced = {file.staged: copy for file, copy in zip(narrow, copies, strict=True)}
        return [replaced.get(file.staged, file) for file in files]

    def _rewrite(self, file: StagedFile, staging: str, schema: pa.Schema) -> StagedFile:
        self._stage = Stage(staging)
        with self.filesystem.open_input_file(f"{staging}/{file.staged}") as source:
            parquet = pq.ParquetFile(source)
            first = conform(parquet.read_row_group(0), schema)
            with contextlib.closing(self._open(file.name, first, self.options())) as copy:
                copy.append(first)
                for index in range(1, parquet.num_row_groups):
                    copy.append(parquet.read_row_group(index))
        return self._stage.files[0]


def _repetitive_columns(block: Block) -> list[str]:
    """Building a dictionary for numbers that are all different is most of the time of a write."""
    sample = block.slice(0, _DICTIONARY_SAMPLE)
    return [
        field.name
        for field, column in zip(sample.schema, sample.columns, strict=True)
        if not (pa.types.is_integer(field.type) or field.type in (pa.float32(), pa.float64()))
        or len(column.unique()) < 0.99 * len(column)
    ]
