"""The order of rows: stable, with NaN after every value and null after NaN, in either direction.

Each key becomes unsigned integers that sort as it does. A row's number goes into their low bits, so
that NumPy's vectorised sort of plain values does the work, several times faster than Arrow's.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import floats, group_codes, integers, nulls, plain

Indices = NDArray[np.int64]
_Ranks = NDArray[np.uint64]

_SIGN = np.uint64(2**63)


class SortKey(NamedTuple):
    column: str
    descending: bool = False


def sort_block(block: Block, order: Sequence[SortKey]) -> Block:
    return take(block, sort_indices(block, order))


def sort_indices(block: Block, order: Sequence[SortKey]) -> Indices:
    if block.num_rows < 2 or not order:
        return np.arange(block.num_rows)
    return _by_each(
        ranks
        for key in reversed(order)
        for ranks in _ranks(plain(block[key.column]), key.descending)
    )


def take(block: Block, indices: Indices | pa.Array) -> Block:
    """The rows at `indices`, whatever the columns' types. A null index gives a row of nulls."""
    indices = pa.array(indices) if isinstance(indices, np.ndarray) else indices
    columns = []
    for position in range(block.num_columns):
        # Taking from many chunks is five times slower. One at a time, so as to hold one copy.
        column = block.select([position]).combine_chunks().column(0)
        try:
            columns.append(pc.take(column, indices, boundscheck=False))
        except pa.ArrowNotImplementedError:
            columns.append(plain(column).take(indices))
    fields = [
        field.with_type(column.type).with_nullable(field.nullable or indices.null_count > 0)
        for field, column in zip(block.schema, columns, strict=True)
    ]
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, block.schema.metadata))


def equality_codes(columns: Sequence[pa.Array | pa.ChunkedArray]) -> tuple[Indices, int]:
    """As `group_codes`, in no promised order. With many distinct numbers it is far quicker."""
    passes: list[_Ranks] = []
    for array in map(plain, columns):
        if pa.types.is_primitive(array.type) and len(array):
            passes += _ranks(array, descending=False)
        else:
            passes.append(group_codes([array])[0].view(np.uint64))
    order = _by_each(passes)
    is_new = np.zeros(len(order), bool)
    for ranks in passes:
        ordered = ranks[order]
        is_new[1:] |= ordered[1:] != ordered[:-1]
    codes = np.empty(len(order), np.int64)
    codes[order] = is_new.cumsum()
    return codes, int(codes.max(initial=-1)) + 1


def _by_each(passes: Iterable[_Ranks]) -> Indices:
    """Sort stably by each in turn, so that the last counts most."""
    remaining = iter(passes)
    indices = argsort(next(remaining))
    for ranks in remaining:
        indices = indices[argsort(ranks[indices])]
    return indices


def argsort(ranks: _Ranks) -> Indices:
    """As NumPy's stable argsort."""
    if len(ranks) < 2:
        return np.arange(len(ranks))
    index_bits = (len(ranks) - 1).bit_length()
    packed = ranks - ranks.min()
    dropped = max(0, int(packed.max()).bit_length() + index_bits - 64)
    packed >>= np.uint64(dropped)
    packed <<= np.uint64(index_bits)
    packed |= np.arange(len(ranks), dtype=np.uint64)
    packed.sort()
    indices: Indices = (packed & np.uint64(2**index_bits - 1)).view(np.int64)
    if dropped:
        # Neighbours that agree in the bits that fitted may differ in the rest.
        packed >>= np.uint64(index_bits)
        same = packed[1:] == packed[:-1]
        tied = np.flatnonzero(np.append(same, False) | np.append(False, same))
        rows = indices[tied]
        indices[tied] = rows[np.argsort(ranks[rows], kind="stable")]
    return indices


def _ranks(array: pa.Array, descending: bool) -> Iterator[_Ranks]:
    """What to sort by, the least significant first."""
    lateness = None
    if (values := integers(array)) is not None:
        ranks = values.astype(np.uint64)
        if values.dtype.kind == "i":
            ranks ^= _SIGN
    elif pa.types.is_floating(array.type):
        numbers = floats(array).astype(np.float64, copy=False)
        if (is_nan := np.isnan(numbers)).any():
            lateness = is_nan.astype(np.uint64)
        # A negative float's bits run backwards.
        bits = numbers.view(np.int64)
        bits ^= (bits >> 63) | np.int64(-(2**63))
        ranks = bits.view(np.uint64)
    else:
        ranks = _dense_ranks(array)
    if (missing := nulls(array)) is not None:
        lateness = missing.astype(np.uint64) + (np.uint64(0) if lateness is None else lateness)
    if lateness is not None:
        ranks[lateness > 0] = ranks[lateness.argmin()]
    yield ~ranks if descending else ranks
    if lateness is not None:
        yield lateness


def _dense_ranks(array: pa.Array) -> _Ranks:
    encoded = array.dictionary_encode(null_encoding="encode")
    ranks = np.empty(len(encoded.dictionary), np.uint64)
    ranks[pc.array_sort_indices(encoded.dictionary).to_numpy()] = np.arange(len(ranks))
    return ranks[encoded.indices.to_numpy()]  # type: ignore[no-any-return]
