"""The functions under an expression's `.str`, `.list`, `.struct` and `.dt`.

Most are one of Arrow's compute functions under Ray's name, and take that function's options.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import pyarrow.compute as pc

from sunglint.data._expressions import kernels
from sunglint.data._expressions.expr import Expr, Function, no_such_function

_PADDERS = {"left": pc.utf8_lpad, "right": pc.utf8_rpad, "both": pc.utf8_center}


@dataclass(frozen=True, eq=False)
class _Namespace:
    _expr: Expr
    _prefix: ClassVar[str]

    def _call(
        self, name: str, kernel: Callable[..., Any], *args: Any, can_fail: bool = False, **kw: Any
    ) -> Expr:
        name = f"{self._prefix}.{name}"
        if any(isinstance(each, Expr) for each in (*args, *kw.values())):
            raise TypeError(f"{name} takes constants, not expressions.")
        shown = (*map(repr, args), *(f"{key}={value!r}" for key, value in kw.items()))
        return Function(name, lambda values: kernel(values, *args, **kw), can_fail, shown)(
            self._expr
        )

    __iter__ = None  # Or Python would iterate with __getitem__, which never runs out.

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise no_such_function(f".{self._prefix}", name, type(self))


class _Method:
    """A method that passes its arguments on to a kernel."""

    def __init__(self, kernel: Callable[..., Any], can_fail: bool = False) -> None:
        self._kernel = kernel
        self._can_fail = can_fail

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, namespace: _Namespace, owner: type) -> Callable[..., Expr]:
        def method(*args: Any, **kwargs: Any) -> Expr:
            return namespace._call(
                self._name, self._kernel, *args, can_fail=self._can_fail, **kwargs
            )

        method.__doc__ = f"See pyarrow.compute.{self._kernel.__name__}."
        return method


class Strings(_Namespace):
    """Patterns are plain text, but SQL's LIKE for `match`, and RE2 where the name says regex."""

    _prefix = "str"

    len = _Method(pc.utf8_length)
    byte_len = _Method(pc.binary_length)

    upper = _Method(pc.utf8_upper)
    lower = _Method(pc.utf8_lower)
    capitalize = _Method(pc.utf8_capitalize)
    title = _Method(pc.utf8_title)
    swapcase = _Method(pc.utf8_swapcase)
    reverse = _Method(pc.utf8_reverse)

    is_alpha = _Method(pc.utf8_is_alpha)
    is_alnum = _Method(pc.utf8_is_alnum)
    is_digit = _Method(pc.utf8_is_digit)
    is_decimal = _Method(pc.utf8_is_decimal)
    is_numeric = _Method(pc.utf8_is_numeric)
    is_space = _Method(pc.utf8_is_space)
    is_lower = _Method(pc.utf8_is_lower)
    is_upper = _Method(pc.utf8_is_upper)
    is_title = _Method(pc.utf8_is_title)
    is_printable = _Method(pc.utf8_is_printable)
    is_ascii = _Method(pc.string_is_ascii)

    starts_with = _Method(pc.starts_with)
    ends_with = _Method(pc.ends_with)
    contains = _Method(pc.match_substring)
    match = _Method(pc.match_like)
    find = _Method(pc.find_substring)
    count = _Method(pc.count_substring)
    slice = _Method(pc.utf8_slice_codeunits)
    replace = _Method(kernels.replace_substring)
    replace_slice = _Method(pc.utf8_replace_slice)
    split = _Method(pc.split_pattern)
    split_whitespace = _Method(pc.utf8_split_whitespace)
    center = _Method(pc.utf8_center)
    lpad = _Method(pc.utf8_lpad)
    rpad = _Method(pc.utf8_rpad)

    # Arrow finds a bad pattern only when it has a row to try it on.
    match_regex = _Method(pc.match_substring_regex, can_fail=True)
    find_regex = _Method(pc.find_substring_regex, can_fail=True)
    count_regex = _Method(pc.count_substring_regex, can_fail=True)
    replace_regex = _Method(pc.replace_substring_regex, can_fail=True)
    split_regex = _Method(kernels.split_pattern_regex, can_fail=True)
    extract = _Method(pc.extract_regex, can_fail=True)

    def repeat(self, n: int) -> Expr:
        return Function("str.repeat", pc.binary_repeat, can_fail=True)(self._expr, n)

    def strip(self, characters: str | None = None) -> Expr:
        """Remove whitespace, or any of `characters`, from both ends."""
        return self._trim("strip", pc.utf8_trim_whitespace, pc.utf8_trim, characters)

    def lstrip(self, characters: str | None = None) -> Expr:
        return self._trim("lstrip", pc.utf8_ltrim_whitespace, pc.utf8_ltrim, characters)

    def rstrip(self, characters: str | None = None) -> Expr:
        return self._trim("rstrip", pc.utf8_rtrim_whitespace, pc.utf8_rtrim, characters)

    def _trim(self, name: str, spaces: Any, given: Any, characters: str | None) -> Expr:
        if characters is None:
            return self._call(name, spaces)
        return self._call(name, given, characters)

    def pad(
        self, width: int, fillchar: str = " ", side: Literal["left", "right", "both"] = "right"
    ) -> Expr:
        return self._call("pad", _PADDERS[_one_of("side", side, *_PADDERS)], width, fillchar)


class Lists(_Namespace):
    _prefix = "list"

    len = _Method(pc.list_value_length)

    def get(self, index: int) -> Expr:
        """One item, counted from 0. A list that is too short is an error."""
        return self._call("get", pc.list_element, index, can_fail=True)

    def slice(
        self, start: int | None = None, stop: int | None = None, step: int | None = None
    ) -> Expr:
        return self._call("slice", pc.list_slice, start or 0, stop, 1 if step is None else step)

    def __getitem__(self, key: int | builtins.slice) -> Expr:
        if isinstance(key, builtins.slice):
            return self.slice(key.start, key.stop, key.step)
        if not isinstance(key, int):
            raise TypeError(f".list takes an int or a slice, not {key!r}.")
        return self.get(key)

    def sort(
        self,
        order: Literal["ascending", "descending"] = "ascending",
        null_placement: Literal["at_start", "at_end"] = "at_end",
    ) -> Expr:
        """Sort the items of each list."""
        _one_of("order", order, "ascending", "descending")
        _one_of("null_placement", null_placement, "at_start", "at_end")
        return self._call("sort", kernels.sort_lists, order, null_placement)

    def flatten(self) -> Expr:
        """Join each row's list of lists into one list."""
        return self._call("flatten", kernels.flatten_lists)


class Structs(_Namespace):
    _prefix = "struct"

    def field(self, field_name: str) -> Expr:
        return self._call("field", kernels.struct_field, field_name)

    def field_by_index(self, index: int) -> Expr:
        if isinstance(index, bool) or not isinstance(index, int):
            raise TypeError(f"A struct's field is chosen by a name or an int, not {index!r}.")
        if index < 0:
            raise ValueError(f"A struct's fields are counted from 0, so {index} is none of them.")
        return self._call("field_by_index", pc.struct_field, index)

    def __getitem__(self, key: str | int) -> Expr:
        return self.field(key) if isinstance(key, str) else self.field_by_index(key)


class Times(_Namespace):
    """A unit is one of year, quarter, month, week, day, hour, minute, second and its parts."""

    _prefix = "dt"

    year = _Method(pc.year)
    month = _Method(pc.month)
    day = _Method(pc.day)
    hour = _Method(pc.hour)
    minute = _Method(pc.minute)
    second = _Method(pc.second)

    def strftime(self, fmt: str) -> Expr:
        return self._call("strftime", pc.strftime, fmt, can_fail=True)

    def ceil(self, unit: str) -> Expr:
        return self._rounded("ceil", pc.ceil_temporal, unit)

    def floor(self, unit: str) -> Expr:
        return self._rounded("floor", pc.floor_temporal, unit)

    def round(self, unit: str) -> Expr:
        return self._rounded("round", pc.round_temporal, unit)

    def _rounded(self, name: str, kernel: Callable[..., Any], unit: str) -> Expr:
        pc.RoundTemporalOptions(unit=unit)  # A wrong unit is an error now, not in a task.
        # It can fail: the clocks may have skipped the local time that a value rounds to.
        return self._call(name, kernel, unit=unit, can_fail=True)


def _one_of(argument: str, value: str, *valid: str) -> str:
    if value not in valid:
        raise ValueError(f"{argument} must be {' or '.join(map(repr, valid))}, not {value!r}.")
    return value
