"""Applies a user's function to each row: `map`, `flat_map` and `filter`."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from sunglint.data._blocks import batches, columns, python_objects, tensors
from sunglint.data._blocks.block import Block
from sunglint.data._transforms.bad_rows import UserStep
from sunglint.data._transforms.user_function import Failed
from sunglint.data.context import DataContext

_FIRST_ROWS = 16
_MOST_ROWS = 2048
_MOST_BYTES = 4 * 2**20


class _Pace:
    """How many rows to hold as Python values at a time. A function may turn paths into images."""

    def __init__(self) -> None:
        self.rows = _FIRST_ROWS

    def made(self, block: Block) -> Block:
        self.rows = min(16 * self.rows, _rows_that_fit(block))
        return block

    def chunks(self, block: Block) -> Iterator[Block]:
        start, most = 0, _rows_that_fit(block)
        while start < block.num_rows:
            chunk = block.slice(start, min(self.rows, most))
            start += chunk.num_rows
            yield chunk


def _rows_that_fit(block: Block) -> int:
    return int(max(1, min(_MOST_ROWS, _MOST_BYTES * block.num_rows // max(block.nbytes, 1))))


class _RowStep(UserStep):
    @property
    def min_rows(self) -> int:
        return 1

    def _results(self, rows: list[dict[str, Any]]) -> Iterator[Any]:
        return self.fn.results(rows, catch=self.bad_rows is not None)

    def _set_failures_aside(self, chunk: Block, results: list[Any]) -> dict[int, Exception]:
        if self.bad_rows is None:
            return {}
        errors = {n: result.error for n, result in enumerate(results) if type(result) is Failed}
        self.set_aside(chunk, errors)
        return errors


class MapRows(_RowStep):
    @property
    def name(self) -> str:
        return f"Map({self.fn.name})"

    @property
    def keeps_rows(self) -> bool:
        return self.bad_rows is None

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        pace = _Pace()
        for chunk in itertools.chain.from_iterable(map(pace.chunks, blocks)):
            given = batches.to_lists(chunk, writable=True)
            rows = list(self._results(batches.rows_of(given, chunk.num_rows)))
            if errors := self._set_failures_aside(chunk, rows):
                kept = [n for n in range(len(rows)) if n not in errors]
                if not kept:
                    continue
                rows, chunk = [rows[n] for n in kept], chunk.take(kept)
                given = {name: [values[n] for n in kept] for name, values in given.items()}
            _check_rows(rows)
            made: dict[str, Any] = batches.lists_of(rows)
            if not made:
                raise ValueError("map's function must return at least one column, not {}.")
            for name in made.keys() & given.keys():
                if _is_untouched(made[name], given[name], chunk[name]):
                    made[name] = chunk[name]
            yield pace.made(batches.to_block(made, chunk.schema))


def _check_rows(rows: list[Any]) -> None:
    for kind in set(map(type, rows)):
        if issubclass(kind, Mapping):
            continue
        if kind is type(None):
            advice = "Is a return missing? To drop rows, use filter."
        elif issubclass(kind, list | Iterator):
            advice = "To make several rows of one, use flat_map."
        else:
            advice = "Name the value: {'result': value}."
        raise ValueError(f"map's function must return a dict, not {kind.__name__}. {advice}")


def _is_untouched(made: list[Any], given: list[Any], column: columns.Column) -> bool:
    """Such a column is reused, which is quick and keeps types that Python's values lack."""
    kind = column.type
    if tensors.is_tensor(kind) or python_objects.is_object(kind):
        return False
    if column.null_count == len(column) or not all(map(operator.is_, made, given)):
        return False
    try:
        # A list or a dict may have been changed in place.
        return not pa.types.is_nested(getattr(kind, "storage_type", kind)) or (
            made == columns.to_values(column)
        )
    except ValueError:  # It now holds an array, which has no truth value.
        return False


class FlatMapRows(_RowStep):
    @property
    def name(self) -> str:
        return f"FlatMap({self.fn.name})"

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        reading, writing = _Pace(), _Pace()
        for block in blocks:
            rows = self._rows(reading.chunks(block), reading)
            while some := list(itertools.islice(rows, writing.rows)):
                yield writing.made(batches.from_rows(some, block.schema))

    def _rows(self, chunks: Iterable[Block], pace: _Pace) -> Iterator[dict[str, Any]]:
        for chunk in chunks:
            errors = {}
            for n, result in enumerate(self._results(batches.to_rows(chunk, writable=True))):
                if type(result) is Failed:
                    errors[n] = result.error
                    continue
                if type(result) is not list:
                    result = _as_rows(result)
                for row in result:
                    if type(row) is not dict and not isinstance(row, Mapping):
                        raise ValueError(
                            f"flat_map's function must give dicts, not {type(row).__name__}. "
                            "Name each value: {'result': value}."
                        )
                    yield dict(row)  # A generator may change its row, and yield it again.
            self.set_aside(pace.made(chunk), errors)


def _as_rows(result: Any) -> Iterable[Any]:
    if isinstance(result, Mapping):
        return [result]
    if isinstance(result, str | bytes) or not isinstance(result, Iterable):
        raise ValueError(
            "flat_map's function must return a list of dicts, or yield them, not return "
            f"{type(result).__name__}. For no rows, return []."
        )
    return result


class FilterRows(_RowStep):
    @property
    def name(self) -> str:
        return f"Filter({self.fn.name})"

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        pace = _Pace()
        for block in blocks:
            kept: list[bool] = []
            for chunk in pace.chunks(block):
                answers = list(self._results(batches.to_rows(pace.made(chunk))))
                for position in self._set_failures_aside(chunk, answers):
                    answers[position] = False
                if any(issubclass(kind, Iterator) for kind in set(map(type, answers))):
                    raise ValueError("filter's function must return True or False, not yield.")
                kept += map(bool, answers)
            yield block.filter(pa.array(kept, pa.bool_()))
