"""The ids of the rows that have been written, kept in sorted files and never all in memory.

Only each file's range is held. A block of input opens the files whose range holds one of its ids,
and a range of integers with no gap needs no file at all.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sunglint.core.storage.location import Location
from sunglint.data._blocks.block import Block
from sunglint.data._sinks.columns import require_column
from sunglint.data.checkpoint import InvalidCheckpointingConfig

Id = int | str

_IDS_PER_FILE = 2**20


class IdRange(NamedTuple):
    low: Id
    high: Id
    file: str | None
    """Which ids of the range are meant. With None, all of them."""


@dataclass
class TaskIds:
    """The ids that one task wrote."""

    ranges: list[IdRange] = field(default_factory=list)
    first: Id | None = None
    last: Id | None = None
    count: int = 0
    """How many input rows they stand for. Rows made from one share its id, and are neighbours."""


def count_inputs(tasks: Sequence[TaskIds]) -> int:
    """How many input rows consecutive tasks wrote. Two tasks may share the rows made from one."""
    shared = sum(one.last == other.first for one, other in itertools.pairwise(tasks) if one.count)
    return sum(task.count for task in tasks) - shared


def ids_of(block: Block, column: str) -> pa.Array:
    """A block's ids, as one type for all integers and one for all text."""
    ids = require_column(block, column, "CheckpointConfig").combine_chunks()
    if pa.types.is_dictionary(ids.type):
        ids = ids.dictionary_decode()
    if ids.null_count:
        raise InvalidCheckpointingConfig(f"The id column {column!r} has nulls. Rows need an id.")
    if pa.types.is_integer(ids.type):
        return ids.cast(pa.int64(), safe=False)  # A uint64 wraps, and stays unique.
    if ids.type in (pa.string(), pa.large_string(), pa.string_view()):
        return ids.cast(pa.large_string())
    raise InvalidCheckpointingConfig(
        f"The id column {column!r} is {ids.type}, and must hold integers or strings."
    )


@dataclass(frozen=True)
class IdLog:
    """Stores ids. They count for nothing until a commit refers to them."""

    folder: Location
    column: str

    def noting(self, blocks: Iterable[Block], noted: TaskIds) -> Iterator[Block]:
        held: list[pa.Array] = []
        for block in blocks:
            if block.num_rows:
                held.append(ids := ids_of(block, self.column))
                first, changes = ids[0].as_py(), pc.not_equal(ids[:-1], ids[1:]).true_count
                noted.count += changes + (first != noted.last)
                noted.first = first if noted.first is None else noted.first
                noted.last = ids[-1].as_py()
                if sum(map(len, held)) >= _IDS_PER_FILE:
                    noted.ranges += self._stored(held)
                    held = []
            yield block
        noted.ranges += self._stored(held) if held else []

    def _stored(self, parts: Sequence[pa.Array]) -> Iterator[IdRange]:
        ordered = pc.run_end_encode(_sorted(pa.concat_arrays(parts))).values
        for start in range(0, len(ordered), _IDS_PER_FILE):
            ids = ordered.slice(start, _IDS_PER_FILE)
            low, high = ids[0].as_py(), ids[-1].as_py()
            if isinstance(low, int) and high - low + 1 == len(ids):
                yield IdRange(low, high, None)
                continue
            encoded, name = pa.BufferOutputStream(), f"{os.urandom(12).hex()}.parquet"
            delta = "DELTA_BINARY_PACKED" if isinstance(low, int) else "DELTA_BYTE_ARRAY"
            table = pa.table({"id": ids})
            pq.write_table(table, encoded, use_dictionary=False, column_encoding=delta)
            (self.folder / name).write(encoded.getvalue().to_pybytes())
            yield IdRange(low, high, name)


@dataclass(frozen=True)
class DoneIds:
    folder: Location
    ranges: Sequence[IdRange]
    count: int
    """How many input rows were committed."""

    def among(self, ids: pa.Array) -> NDArray[np.bool_]:
        """Which of `ids` have been committed."""
        done = np.zeros(len(ids), bool)
        if not self.ranges:
            return done
        if isinstance(self.ranges[0].low, int) != pa.types.is_integer(ids.type):
            raise InvalidCheckpointingConfig(
                f"The checkpoint has ids such as {self.ranges[0].low!r}, and the input has ids "
                f"such as {ids[0].as_py()!r}. Delete {self.folder.parent} to start again."
            )
        order = pc.sort_indices(ids).to_numpy()
        ordered = ids.take(order)
        keys = ordered.to_numpy(zero_copy_only=False)
        starts = keys.searchsorted(np.array([r.low for r in self.ranges], keys.dtype), "left")
        stops = keys.searchsorted(np.array([r.high for r in self.ranges], keys.dtype), "right")
        for index in np.flatnonzero(starts < stops).tolist():
            span, file = slice(starts[index], stops[index]), self.ranges[index].file
            if file is None:
                done[order[span]] = True
            elif not done[order[span]].all():
                done[order[span]] |= _is_in(ordered[span], self._read(file))
        return done

    def _read(self, file: str) -> pa.Array:
        try:
            parquet = pq.ParquetFile(pa.py_buffer((self.folder / file).read()))
            return parquet.read(use_threads=False)["id"].combine_chunks()
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            raise InvalidCheckpointingConfig(
                f"The checkpoint's file {self.folder / file} is missing or damaged: {error} "
                "To start again, delete the checkpoint and the output."
            ) from None


def _sorted(ids: pa.Array) -> pa.Array:
    """NumPy is many times faster than Arrow at sorting integers."""
    return pa.array(np.sort(ids.to_numpy())) if pa.types.is_integer(ids.type) else ids.sort()


def _is_in(ids: pa.Array, stored: pa.Array) -> NDArray[np.bool_]:
    """`stored` is sorted."""
    if not pa.types.is_integer(ids.type):
        return np.asarray(pc.is_in(ids, stored), bool)
    wanted, known = ids.to_numpy(), stored.to_numpy()
    return np.asarray(known.take(known.searchsorted(wanted), mode="clip") == wanted)
