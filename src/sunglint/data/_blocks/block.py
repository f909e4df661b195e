"""Blocks, which are Arrow tables, and the pieces by which an executor refers to them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from sunglint.core.refs import ObjectRef
from sunglint.data._blocks import columns, python_objects, tensors

Block: TypeAlias = pa.Table


class BlockInfo(NamedTuple):
    rows: int
    nbytes: int
    schema: pa.Schema

    @classmethod
    def of(cls, block: Block) -> BlockInfo:
        return cls(block.num_rows, block.nbytes, block.schema)


class Mark(NamedTuple):
    """A place from which an execution can be begun again, and give the same rows from there on."""

    unit: int = 0
    """A partition, counted over all of the plan's sources."""
    offset: int = 0
    """How many of the rows that it gives come before."""
    row: int = 0
    """How many rows of the execution's output come before."""
    layout: int = 0
    """A digest of the partitions that `unit` counts."""


class Piece(NamedTuple):
    """A run of rows in a stored block. Cutting one moves no data and starts no task."""

    ref: ObjectRef[Block]
    start: int
    rows: int
    nbytes: int
    schema: pa.Schema
    files: tuple[str, ...] = ()
    """The input files that the rows came from, for error messages."""
    mark: Mark | None = None
    """If an execution can be begun again at its first row, where."""

    def cut(self, start: int, stop: int) -> Piece:
        rows = stop - start
        nbytes = self.nbytes * rows // max(self.rows, 1)
        mark = None if start else self.mark
        return self._replace(start=self.start + start, rows=rows, nbytes=nbytes, mark=mark)


Tap: TypeAlias = Callable[[Piece], Piece | None]
"""Sees each piece that an operator gives, in order, and says what to pass on in its place."""


def count_rows(pieces: Iterable[Piece]) -> int:
    return sum(piece.rows for piece in pieces)


def even_sizes(total: int, parts: int) -> list[int]:
    size, larger = divmod(total, parts)
    return [size + (part < larger) for part in range(parts)]


def divide(pieces: Sequence[Piece], sizes: Sequence[int]) -> list[list[Piece]]:
    """Consecutive runs of `sizes` rows each. The sizes must not add up to more than there is."""
    runs: list[list[Piece]] = []
    position = used = 0
    for wanted in sizes:
        runs.append([])
        while wanted:
            piece = pieces[position]
            taken = min(wanted, piece.rows - used)
            if taken:
                runs[-1].append(piece.cut(used, used + taken))
            wanted, used = wanted - taken, used + taken
            if used == piece.rows:
                position, used = position + 1, 0
    return runs


def widen(first: pa.Schema, second: pa.Schema, where: str = "two blocks") -> pa.Schema:
    """The schema that holds the rows of both, or a ValueError that names the column."""
    if first.equals(second):
        return first
    fields = {field.name: field for field in first}
    for field in second:
        known = fields.get(field.name, field)
        try:
            fields[field.name] = known.with_type(_common_type(known.type, field.type))
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            raise ValueError(
                f"The column {field.name!r} has types that cannot be combined in {where}: "
                f"{known.type} and {field.type}."
            ) from None
    return pa.schema(field.with_nullable(True) for field in fields.values())


def _common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    pair: tuple[pa.DataType, ...] = (first, second)
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if any(map(python_objects.is_object, pair)):
        return python_objects.TYPE
    holds_arrays = all(tensors.is_tensor(kind) or tensors.is_list(kind) for kind in pair)
    if holds_arrays and any(map(tensors.is_tensor, pair)):
        return tensors.common_type(first, second, _common_type(first.value_type, second.value_type))
    if pa.types.is_dictionary(first) != pa.types.is_dictionary(second):
        return _common_type(*(k.value_type if pa.types.is_dictionary(k) else k for k in pair))
    if any(map(pa.types.is_decimal, pair)):
        # Arrow would leave 19 digits for an int64, and then refuse to cast it to fewer than 20.
        pair = tuple(pa.decimal128(20, 0) if pa.types.is_integer(k) else k for k in pair)
    schemas = [pa.schema({"column": kind}) for kind in pair]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> columns.Column:
    if column.type == kind:
        return column
    if pa.types.is_null(column.type):
        return pa.chunked_array([pa.nulls(len(column), kind)])
    if python_objects.is_object(kind):
        return python_objects.from_values(columns.to_values(column))
    if tensors.is_tensor(kind) and (tensors.is_tensor(column.type) or tensors.is_list(column.type)):
        return pa.chunked_array([tensors.cast(chunk, kind) for chunk in column.chunks], kind)
    return column.cast(kind)


def conform(block: Block, schema: pa.Schema, where: str = "a block") -> Block:
    """Cast a block to a wider schema, with nulls for the columns that it lacks."""
    if block.schema.equals(schema):
        return block
    present = set(block.column_names)
    cast = []
    for field in schema:
        if field.name not in present:
            cast.append(pa.nulls(block.num_rows, field.type))
            continue
        column = block[field.name]
        try:
            cast.append(_cast(column, field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise ValueError(
                f"The column {field.name!r} is {column.type} in {where} and {field.type} "
                f"elsewhere, and cannot be converted without loss: {error}"
            ) from None
    return pa.Table.from_arrays(cast, schema=schema)


def concat(blocks: Sequence[Block]) -> Block:
    """One block of all the rows, without copying unless types must widen."""
    # An empty block's types are often guesses: an empty NumPy array is float64.
    blocks = [block for block in blocks if block.num_rows] or blocks[:1]
    if len(blocks) == 1:
        return blocks[0]
    schema = blocks[0].schema
    for block in blocks[1:]:
        schema = widen(schema, block.schema)
    if _outgrows_indices(blocks, schema):
        schema = roomy(schema)
    return pa.concat_tables([conform(block, schema) for block in blocks])


def _outgrows_indices(blocks: Sequence[Block], schema: pa.Schema) -> bool:
    for field in filter(_has_narrow_indices, schema):
        kind = _roomy(field).type
        parts = [block[field.name] for block in blocks if field.name in block.schema.names]
        chunks = [chunk for part in parts for chunk in _cast(part, kind).chunks]
        categories = pa.concat_arrays([chunk.dictionary for chunk in chunks]).unique()
        if len(categories) >= 2 ** (field.type.index_type.bit_width - 1):
            return True
    return False


def roomy(schema: pa.Schema) -> pa.Schema:
    """With dictionary indices that can number the categories of many blocks; pandas' are int8."""
    fields = (_roomy(field) if _has_narrow_indices(field) else field for field in schema)
    return pa.schema(fields, schema.metadata)


def _has_narrow_indices(field: pa.Field) -> bool:
    return bool(pa.types.is_dictionary(field.type) and field.type.index_type.bit_width < 32)


def _roomy(field: pa.Field) -> pa.Field:
    return field.with_type(pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered))


def resize(blocks: Iterable[Block], most_bytes: int) -> Iterator[Block]:
    """Join small blocks and cut large ones. If no rows come, one empty block keeps the schema."""
    held: list[Block] = []
    size = 0
    empty: Block | None = None
    any_rows = False
    for block in blocks:
        if not block.num_rows:
            empty = block
            continue
        any_rows, nbytes = True, block.nbytes
        if held and size + nbytes > most_bytes:
            yield from _joined(held)
            held, size = [], 0
        if nbytes > most_bytes * 1.5:
            even = math.ceil(block.num_rows / round(nbytes / most_bytes))
            step = max(1, min(even, int(1.5 * most_bytes * block.num_rows / nbytes)))
            yield from (block.slice(start, step) for start in range(0, block.num_rows, step))
        else:
            held.append(block)
            size += nbytes
    if held:
        yield from _joined(held)
    if not any_rows and empty is not None:
        yield empty


def _joined(blocks: list[Block]) -> list[Block]:
    try:
        return [concat(blocks)]
    except ValueError:
        # Batches padded to different lengths, say. They only clash if a reader joins them.
        return [concat(list(run)) for _, run in itertools.groupby(blocks, lambda b: b.schema)]


def compact(block: Block) -> Block:
    """Ready a block for storing: a slice would be pickled with all of its parent's rows."""
    block = block.combine_chunks()
    if block.get_total_buffer_size() <= block.nbytes * 1.25 + 1024:
        return block
    copies = [
        pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)
        for column in block.columns
    ]
    return pa.Table.from_arrays(copies, schema=block.schema)
