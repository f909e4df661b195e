"""The steps that choose or reorder rows by chance, without seeing the whole dataset.

A row's luck is a hash of a seed and its position, so that it is the same in a retry, and however
the rows are divided into blocks. Each step must therefore be the first of its operator.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sunglint.data._blocks import batching
from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import require_columns
from sunglint.data._execution.task import current_task
from sunglint.data._plan.step import Columns, Step
from sunglint.data._seeds import Seed
from sunglint.data._transforms.attended import AttendedStep, Listener
from sunglint.data.context import DataContext


@dataclass(frozen=True)
class _Seeded(AttendedStep):
    seed: Seed
    salt: int = field(default=0, kw_only=True)
    """What this execution drew from the seed."""

    def opened(self) -> tuple[Step, Listener]:
        return replace(self, salt=self.seed.next_salt()), Listener()

    def needs(self, wanted: Columns) -> Columns:
        return wanted or None

    def _draws(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, NDArray[np.float64]]]:
        """Each block, with a number from 0 up to 1 for each of its rows."""
        bits = np.random.PCG64(self.salt)
        # A float takes exactly one step of the generator, so this skips the earlier rows.
        bits.advance(current_task().first_row or 0)
        random = np.random.Generator(bits)
        for block in blocks:
            yield block, random.random(block.num_rows)


@dataclass(frozen=True)
class Sample(_Seeded):
    """Keeps the rows whose number is from `low` up to `high`."""

    low: float
    high: float

    @property
    def name(self) -> str:
        return "RandomSample"

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        for block, draws in self._draws(blocks):
            yield block.filter(pa.array((self.low <= draws) & (draws < self.high)))


@dataclass(frozen=True)
class ShuffleBatches(_Seeded):
    batch_size: int | None

    @property
    def name(self) -> str:
        return "ShuffleBatches"

    @property
    def min_rows(self) -> int:
        return self.batch_size or 0

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        blocks = list(blocks)
        runs = batching.whole_batches(blocks, self.batch_size, drop_last=False)
        yield from (block for block in blocks if not block.num_rows)
        for run, draws in self._draws(runs):
            size = self.batch_size or run.num_rows
            order = np.argsort(draws.reshape(-1, min(size, run.num_rows)), axis=1)
            yield run.take((order + np.arange(0, run.num_rows, size)[:, None]).reshape(-1))


@dataclass(frozen=True)
class HashSide(Step):
    """Keeps one side of a split by key. A key falls on the same side as it does in Ray."""

    column: str
    train_fraction: float
    is_train: bool

    @property
    def name(self) -> str:
        return f"HashSplit({self.column})"

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted | {self.column}

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        for block in blocks:
            if not block.num_rows:
                yield block
                continue
            require_columns(block.schema, [self.column], "hash_column")
            keys = block[self.column].combine_chunks()
            if pa.types.is_dictionary(keys.type):
                keys = keys.dictionary_decode()
            encoded = keys.dictionary_encode(null_encoding="encode")
            digests = b"".join(map(_digest, encoded.dictionary.to_pylist()))
            in_train = np.frombuffer(digests, ">u8") < self.train_fraction * 2**64
            yield block.filter(pa.array(in_train == self.is_train).take(encoded.indices))


def _digest(key: Any) -> bytes:
    return hashlib.blake2b(str(key).encode(), digest_size=8).digest()
