"""When two keys are the same: one null, one NaN, one zero, and dictionaries by their values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sunglint.core.spelling import suggestion

Codes = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NULL_HASH = 0x5BD1E9955BD1E995
_BYTES_AT_ONCE = 2**20


def key_names(given: Any, argument: str) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{argument} must be a column's name or a list of them, not {given!r}.")
    return names


def require_columns(schema: pa.Schema, names: Iterable[str], call: str) -> None:
    for name in names:
        if name not in schema.names:
            raise ValueError(
                f"{call}: there is no column {name!r}. {suggestion(name, schema.names)}"
            )


def require_keys(schema: pa.Schema, names: Sequence[str], call: str) -> None:
    """Raise unless each column exists, and holds values that can be compared."""
    require_columns(schema, names, call)
    for name in names:
        kind = plain_type(schema.field(name).type)
        if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
            raise ValueError(
                f"{call}: the column {name!r} is {schema.field(name).type}, which cannot be a key. "
                "Make a column of numbers, text or times from it, and use that."
            )


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type in which keys of this type are compared."""
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.UuidType):
        return kind.storage_type
    if pa.types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    return _PLAIN.get(kind.id, kind)


_PLAIN = {
    pa.float16().id: pa.float32(),
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
}


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    if (kind := plain_type(column.type)) != column.type:
        column = column.cast(kind)
    if isinstance(column, pa.ChunkedArray):
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column


def canonical(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The same keys, such that equal ones have equal bits."""
    array = plain(column)
    if not pa.types.is_floating(array.type):
        return array
    values = floats(array)
    values[np.isnan(values)] = np.nan
    return pa.array(values, mask=nulls(array))


def floats(array: pa.Array) -> NDArray[np.floating[Any]]:
    """A copy in which -0.0 is 0.0, and a null is NaN."""
    with np.errstate(invalid="ignore"):
        return array.to_numpy(zero_copy_only=False) + 0.0  # type: ignore[no-any-return]


def nulls(array: pa.Array) -> NDArray[np.bool_] | None:
    return array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None


def integers(array: pa.Array) -> NDArray[np.integer[Any]] | None:
    """The values of a column of integers, bools or times, with 0 for a null; otherwise None."""
    kind = array.type
    if pa.types.is_boolean(kind) or pa.types.is_null(kind):
        array = array.cast(pa.int8())
    elif pa.types.is_temporal(kind) and kind.bit_width <= 64:
        array = array.view(pa.int64() if kind.bit_width == 64 else pa.int32())
    elif not pa.types.is_integer(kind):
        return None
    return (array.fill_null(0) if array.null_count else array).to_numpy()  # type: ignore[no-any-return]


def group_codes(columns: Sequence[pa.Array | pa.ChunkedArray]) -> tuple[Codes, int]:
    """Number the distinct rows by first appearance. Return each row's number, and how many."""
    codes, count = _encode(canonical(columns[0]))
    for column in columns[1:]:
        more, distinct = _encode(canonical(column))
        codes, count = _encode(pa.array(codes * distinct + more))
    return codes, count


def _encode(array: pa.Array) -> tuple[Codes, int]:
    if pa.types.is_null(array.type):
        return np.zeros(len(array), np.int64), min(len(array), 1)
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary)


def hash_rows(columns: Sequence[pa.Array | pa.ChunkedArray]) -> Hashes:
    """The same in every process, for keys of the same types."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = scramble(hashes * _GOLDEN + _bits(canonical(column)))
    return hashes


def scramble(values: Hashes) -> Hashes:
    """The last step of SplitMix64, which never gives two inputs the same output."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_keys(first_row: int, rows: int, salt: int) -> Hashes:
    """Distinct keys that depend only on the salt and on each row's position in its dataset."""
    positions = np.arange(first_row, first_row + rows, dtype=np.uint64)
    return scramble(positions * _GOLDEN + np.uint64(salt))


def _bits(array: pa.Array) -> Hashes:
    if (values := integers(array)) is not None:
        bits = values.astype(np.uint64)
    elif pa.types.is_floating(array.type):
        bits = floats(array).astype(np.float64, copy=False).view(np.uint64)
    else:
        bits = _hash_bytes(array)
    if (missing := nulls(array)) is not None:
        bits[missing] = _NULL_HASH
    return bits


def _hash_bytes(array: pa.Array) -> Hashes:
    """A polynomial in each value's bytes. Arrow has no hash function to call."""
    if pa.types.is_decimal(array.type) or pa.types.is_interval(array.type):
        array = array.view(pa.binary(array.type.byte_width))
    array = array.cast(pa.large_binary())
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[array.offset :][: len(array) + 1]
    lengths = np.diff(offsets)
    hashes = lengths.astype(np.uint64)
    powers = np.cumprod(np.full(lengths.max(initial=0), _GOLDEN))
    first = 0
    while first < len(array):
        reach = int(np.searchsorted(offsets, offsets[first] + _BYTES_AT_ONCE))
        stop = min(max(reach, first + 1), len(array))
        ends = offsets[first : stop + 1] - offsets[first]
        if size := int(ends[-1]):
            places = np.arange(size) - np.repeat(ends[:-1], lengths[first:stop])
            terms = powers[places] * np.frombuffer(data, np.uint8, size, offsets[first])
            sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
            hashes[first:stop] += np.diff(sums[ends])
        first = stop
    return hashes
