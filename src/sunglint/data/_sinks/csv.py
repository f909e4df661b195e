"""Writes CSV files. Text is always quoted and a null never is, so the two can be told apart."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.csv

from sunglint.data._arguments import refuse
from sunglint.data._blocks.block import Block
from sunglint.data._sinks.tables import Append, Options, TableSink


def _reduced(options: pyarrow.csv.WriteOptions) -> tuple[Any, ...]:
    settings = inspect.getmembers(type(options), inspect.isgetsetdescriptor)
    values = {name: getattr(options, name) for name, _ in settings if not name.startswith("_")}
    return functools.partial(pyarrow.csv.WriteOptions, **values), ()


copyreg.pickle(pyarrow.csv.WriteOptions, _reduced)  # Arrow itself cannot pickle them.


class CSVDatasink(TableSink):
    def check(self, options: Options) -> None:
        refuse("write_csv", **{name: True for name in options if name != "write_options"})
        if not isinstance(options.get("write_options"), pyarrow.csv.WriteOptions | None):
            raise TypeError("write_options must be a pyarrow.csv.WriteOptions.")

    @contextlib.contextmanager
    def encoder(self, file: pa.NativeFile, first: Block, options: Options) -> Iterator[Append]:
        for field in first.schema:
            if pa.types.is_nested(field.type) or isinstance(field.type, pa.BaseExtensionType):
                raise ValueError(
                    f"The column {field.name!r} is {field.type}, which CSV cannot hold. "
                    "Drop it, or use write_parquet or write_json."
                )
        with pyarrow.csv.CSVWriter(file, first.schema, **options) as writer:

            def append(block: Block) -> None:
                _check_bytes(block)
                writer.write_table(block)

            yield append


def _check_bytes(block: Block) -> None:
    """Arrow's own error would not name the column."""
    for field, column in zip(block.schema, block.columns, strict=True):
        if pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type):
            try:
                column.cast(pa.large_string())
            except pa.ArrowInvalid:
                raise ValueError(
                    f"The column {field.name!r} has bytes that are not UTF-8 text, which CSV "
                    "cannot hold. Encode them, as base64 for one, or use write_parquet."
                ) from None
