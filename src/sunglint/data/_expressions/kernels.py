"""What the operators and functions compute, where that is more than one call into Arrow."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sunglint.core.spelling import suggestion

Values: TypeAlias = pa.ChunkedArray | pa.Array | pa.Scalar
"""A column, or one value that stands for every row."""

_DECIMAL128_DIGITS = 38


def plain(values: Values) -> Values:
    """The same values, in a layout that every kernel takes."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_string_view(values.type):
        return values.cast(pa.large_string())
    return values.cast(pa.float32()) if pa.types.is_float16(values.type) else values


def as_float(values: Values) -> Values:
    """Arrow's own conversion fails on an integer above 2^53, where this one rounds."""
    return pc.cast(values, pa.float64(), safe=False) if _is_integer(values) else values


def _is_integer(values: Values) -> bool:
    return bool(pa.types.is_integer(values.type))


def _is_text(values: Values) -> bool:
    return bool(pa.types.is_string(values.type) or pa.types.is_large_string(values.type))


def _beside(values: Values, other: Values) -> Values:
    """Convert an integer that meets a float, as Arrow would, but so that no value can fail."""
    meets = _is_integer(values) and pa.types.is_floating(other.type)
    return pc.cast(values, other.type, safe=False) if meets else values


def _mixes_signs(left: Values, right: Values) -> bool:
    """Whether no integer type holds both."""
    types = left.type, right.type
    return pa.uint64() in types and any(map(pa.types.is_signed_integer, types))


def _is_natural(values: Values) -> bool:
    return isinstance(values, pa.Scalar) and (values.as_py() or 0) >= 0


def _has_natural_constant(left: Values, right: Values) -> bool:
    """Whether the one that is no uint64 would fit one."""
    return any(each.type != pa.uint64() and _is_natural(each) for each in (left, right))


def _with_room(name: str, left: Values, right: Values) -> Values:
    """Arrow refuses decimals whose result could need more digits than their own width holds."""
    try:
        return pc.call_function(name, [left, right])
    except pa.ArrowInvalid as error:
        if "precision" not in str(error):
            raise
    return pc.call_function(name, [_widest(left), _widest(right)])


def _widest(values: Values) -> Values:
    if not pa.types.is_decimal(values.type):
        return values
    return values.cast(pa.decimal256(values.type.precision, values.type.scale))


def comparison(name: str) -> Callable[[Values, Values], Values]:
    def compare(left: Values, right: Values) -> Values:
        if pa.types.is_null(left.type) and pa.types.is_null(right.type):
            left = left.cast(pa.bool_())
        if _mixes_signs(left, right):
            common = pa.uint64() if _has_natural_constant(left, right) else pa.decimal128(20)
            left, right = left.cast(common), right.cast(common)
        if any(pa.types.is_floating(each.type) for each in (left, right)):
            left, right = as_float(left), as_float(right)
        return pc.call_function(name, [left, right])

    return compare


def arithmetic(name: str) -> Callable[[Values, Values], Values]:
    """Integers wrap around on overflow."""

    def calculate(left: Values, right: Values) -> Values:
        if _mixes_signs(left, right):
            unsigned = name != "subtract" and _has_natural_constant(left, right)
            common = pa.uint64() if unsigned else pa.int64()
            left, right = (pc.cast(each, common, safe=False) for each in (left, right))
        return _with_room(name, _beside(left, right), _beside(right, left))

    return calculate


def add(left: Values, right: Values) -> Values:
    if not (_is_text(left) or _is_text(right)):
        return arithmetic("add")(left, right)
    if not all(_is_text(each) or pa.types.is_null(each.type) for each in (left, right)):
        raise TypeError("Text can be added only to text. Use cast(DataType.string()).")
    text = pa.large_string() if pa.large_string() in (left.type, right.type) else pa.string()
    return pc.binary_join_element_wise(left.cast(text), right.cast(text), pa.scalar("", text))


def _for_division(left: Values, right: Values) -> tuple[Values, Values]:
    if left.type == pa.uint64() and _is_integer(right) and _is_natural(right):
        return left, right.cast(pa.uint64())  # A hash, say, which does not fit an int64.
    return _beside(left, right), _beside(right, left)


def divide(left: Values, right: Values) -> Values:
    """Between integers the quotient is an integer, rounded towards zero, as in Ray."""
    return _with_room("divide", *_for_division(left, right))


def floor_divide(left: Values, right: Values) -> Values:
    quotient = divide(left, right)
    if _is_integer(quotient) or _is_null(quotient):
        return quotient
    if not pa.types.is_decimal(kind := quotient.type):
        return pc.floor(quotient)
    # With no digits after the point, there is room to multiply it again.
    digits = kind.precision - kind.scale + 1
    whole = pa.decimal128(digits) if digits <= _DECIMAL128_DIGITS else pa.decimal256(digits)
    return pc.floor(quotient).cast(whole)


def modulo(left: Values, right: Values) -> Values:
    left, right = _for_division(left, right)
    return _with_room("subtract", left, _with_room("multiply", floor_divide(left, right), right))


def power(base: Values, exponent: Values) -> Values:
    return pc.power(_beside(base, exponent), _beside(exponent, base))


def _is_null(values: Values) -> bool:
    return bool(pa.types.is_null(values.type))


def logic(name: str) -> Callable[..., Values]:
    """Null is "unknown": null | True is True, and null & False is False."""

    def combine(*operands: Values) -> Values:
        known = [each.cast(pa.bool_()) if _is_null(each) else each for each in operands]
        return pc.call_function(name, known)

    return combine


def is_in(values: Values, choices: Values) -> Values:
    """Never null: a null is among the choices only if they hold one, and so is a NaN."""
    if isinstance(choices, pa.Scalar):
        listed = isinstance(choices, pa.ListScalar) and choices.is_valid
        choices = choices.values if listed else pa.repeat(choices, 1)
    if _is_null(values):
        values = values.cast(choices.type)
    elif _is_null(choices):
        choices = pa.nulls(len(choices), values.type)
    if _mixes_signs(values, choices):
        values, choices = values.cast(pa.decimal128(20)), choices.cast(pa.decimal128(20))
    if pa.types.is_date(values.type) and pa.types.is_timestamp(choices.type):
        # Arrow would cut each time down to its day. Only a midnight equals a date.
        at_midnight = pc.equal(pc.floor_temporal(choices, unit="day"), choices)
        choices = choices.filter(at_midnight.fill_null(True))
    if pa.types.is_floating(values.type) and _is_integer(choices):
        choices = as_float(choices)
    if pa.types.is_floating(choices.type) and _is_integer(values):
        values = as_float(values)
    if pa.types.is_floating(values.type) and pa.types.is_floating(choices.type):
        # Arrow compares the bits, which differ between 0.0 and -0.0 and among NaNs.
        values, choices = _canonical(values), _canonical(choices)
    return pc.is_in(values, value_set=choices)


def _canonical(floats: Values) -> Values:
    zero, nan = (pa.scalar(value, floats.type) for value in (0.0, float("nan")))
    return pc.if_else(pc.is_nan(floats), nan, pc.add(floats, zero))


def not_in(values: Values, choices: Values) -> Values:
    return pc.invert(is_in(values, choices))


def replace_substring(texts: Values, pattern: str, *args: Any, **options: Any) -> Values:
    if not pattern:  # Arrow would find it again and again, until memory ran out.
        raise ValueError("The text to replace must not be empty.")
    return pc.replace_substring(texts, pattern, *args, **options)


def split_pattern_regex(texts: Values, pattern: str, **options: Any) -> Values:
    if _can_match_nothing(pattern):  # Arrow would split there until memory ran out.
        raise ValueError("A separator must match at least one character. Write + for *, say.")
    return pc.split_pattern_regex(texts, pattern, **options)


@functools.lru_cache(64)
def _can_match_nothing(pattern: str | bytes) -> bool:
    """Whether it can at the start of a text. Its anchors tell only these four starts apart."""
    text = pattern.decode("latin-1") if isinstance(pattern, bytes) else pattern
    try:
        return any(
            pc.match_substring_regex(rest, rf"\A(?:{text}){rest}\z").as_py()
            for rest in ("", "a", " ", "\n")
        )
    except pa.ArrowInvalid:
        return False  # The kernel says what is wrong with it, in the user's own words.


def struct_field(structs: Values, name: str) -> Values:
    if not pa.types.is_struct(structs.type):
        raise TypeError("It is not a struct.")
    if name not in (names := [field.name for field in structs.type]):
        raise ValueError(f"There is no field {name!r}. {suggestion(name, names)}")
    return pc.struct_field(structs, names.index(name))


def _whole(values: Values) -> pa.Array:
    if isinstance(values, pa.Scalar):
        return pa.repeat(values, 1)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _lengths(lists: pa.Array) -> Any:
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _offsets(lengths: Any) -> Any:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _lists_like(model: pa.Array, offsets: Any, items: pa.Array) -> pa.Array:
    kind = pa.LargeListArray if pa.types.is_large_list(model.type) else pa.ListArray
    return kind.from_arrays(offsets, items, mask=model.is_null())


def sort_lists(values: Values, order: str, null_placement: str) -> Values:
    lists = _whole(values)
    lengths, items = _lengths(lists), pc.list_flatten(lists)
    missing = "ascending" if null_placement == "at_end" else "descending"
    keys = {
        "row": np.repeat(np.arange(len(lists)), lengths),
        "null": items.is_null(),
        "nan": items.is_null(nan_is_null=True),
        "item": items,
    }
    by = list(zip(keys, ("ascending", missing, missing, order), strict=True))
    ordered = items.take(pc.sort_indices(pa.table(keys), sort_keys=by))
    result = _lists_like(lists, _offsets(lengths), ordered).cast(lists.type)
    return result[0] if isinstance(values, pa.Scalar) else result


def flatten_lists(values: Values) -> Values:
    lists = _whole(values)
    inner = pc.list_flatten(lists)
    if _is_null(inner):
        inner = inner.cast(pa.list_(pa.null()))
    offsets = _offsets(_lengths(inner))[_offsets(_lengths(lists))]
    result = _lists_like(lists, offsets, pc.list_flatten(inner))
    return result[0] if isinstance(values, pa.Scalar) else result
