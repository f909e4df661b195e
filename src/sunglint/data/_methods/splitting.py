"""The methods that make several datasets, or iterators, of one."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

from sunglint.data._arguments import optional_number, whole_number
from sunglint.data._blocks.block import count_rows, divide
from sunglint.data._exchange.shuffle import shuffle as shuffle_pieces
from sunglint.data._exchange.stratify import stratified_split
from sunglint.data._execution.submitter import Submitter
from sunglint.data._ingest.shards import make_shards
from sunglint.data._methods.base import DatasetBase
from sunglint.data.iterator import DataIterator

if TYPE_CHECKING:
    from sunglint.data.dataset import MaterializedDataset


class SplittingMethods(DatasetBase):
    def train_test_split(
        self,
        test_size: int | float,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        stratify: str | None = None,
    ) -> tuple[MaterializedDataset, MaterializedDataset]:
        """Run the dataset, and split off its last rows: `test_size` of them, or that fraction.

        With `stratify`, each value of that column gives the same fraction of its rows.
        """
        if stratify is not None and shuffle:
            raise ValueError("Pass either stratify or shuffle=True, not both.")
        optional_number(seed, "seed", least=0)
        is_count = isinstance(test_size, numbers.Integral)
        if is_count:
            whole_number(test_size, "test_size")
        elif not isinstance(test_size, numbers.Real):
            raise TypeError(f"test_size must be an int or a float, not {test_size!r}.")
        elif not 0 < test_size < 1:
            raise ValueError(f"As a fraction, test_size must be between 0 and 1, not {test_size}.")
        pieces = list(self._execute())
        rows = count_rows(pieces)
        kept = rows - int(test_size) if is_count else int(rows * (1 - test_size))
        if not 0 < kept < rows:
            raise ValueError(f"test_size={test_size} leaves one side of {rows} rows empty.")
        if shuffle:
            pieces = shuffle_pieces(pieces, seed, Submitter(self._context))
        if stratify is None:
            train, test = divide(pieces, [kept, rows - kept])
        else:
            fraction = test_size / rows if is_count else test_size
            train, test = stratified_split(pieces, stratify, fraction, Submitter(self._context))
        return self._holding(train), self._holding(test)

    def streaming_split(
        self, n: int, *, equal: bool = False, locality_hints: Any = None
    ) -> list[DataIterator]:
        """`n` iterators over different rows, to be read at the same time by different workers.

        The dataset runs once an epoch for all of them. With `equal`, each gets the same number of
        rows, and up to `n - 1` rows are dropped. `locality_hints` has no effect.
        """
        return make_shards(self, whole_number(n, "n"), equal=equal).iterators
