"""The methods that make several datasets, or iterators, of one."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from sunglint.data._arguments import optional_number, whole_number
from sunglint.data._blocks.block import Piece, count_rows, divide, even_sizes
from sunglint.data._exchange.stratify import stratified_split
from sunglint.data._execution.submitter import Submitter
from sunglint.data._ingest.shards import make_shards
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Request, choose_compute
from sunglint.data._plan.nodes import Map
from sunglint.data._plan.step import Step
from sunglint.data._seeds import Seed
from sunglint.data._transforms.sampling import HashSide, Sample
from sunglint.data.iterator import DataIterator

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset, MaterializedDataset


class SplittingMethods(DatasetBase):
    def split(
        self, n: int, *, equal: bool = False, locality_hints: Sequence[Any] | None = None
    ) -> list[MaterializedDataset]:
        """Run the dataset, and cut it into `n` parts whose sizes differ by at most one row.

        With `equal`, the last rows that do not divide are dropped. `locality_hints` has no effect.
        """
        count = whole_number(n, "n")
        _check_hints(locality_hints, count)
        pieces = list(self._execute())
        rows = count_rows(pieces)
        return self._parts(pieces, even_sizes(rows - rows % count if equal else rows, count))

    def split_at_indices(self, indices: Sequence[int]) -> list[MaterializedDataset]:
        """Run the dataset, and cut it before each of these rows, as `numpy.split` does."""
        cuts = [whole_number(index, "Each index", least=0) for index in indices]
        if not cuts or cuts != sorted(cuts):
            raise ValueError(f"indices must be one or more numbers in order, not {cuts}.")
        pieces = list(self._execute())
        return self._parts(pieces, _sizes_between(cuts, count_rows(pieces)))

    def split_proportionately(self, proportions: Sequence[float]) -> list[MaterializedDataset]:
        """Run the dataset, and cut off a part for each proportion. The rest is one more part."""
        shares = list(proportions)
        if not shares or not all(share > 0 for share in shares) or sum(shares) >= 1:
            raise ValueError(
                "proportions must be one or more numbers above 0 that add up to less than 1, since "
                f"the last part takes the rest. They are {shares}."
            )
        pieces = list(self._execute())
        rows = count_rows(pieces)
        cuts = [int(rows * share) for share in itertools.accumulate(shares)]
        for position in reversed(range(len(cuts) - 1)):
            cuts[position] = min(cuts[position], cuts[position + 1] - 1)
        if cuts[0] < 1:
            raise ValueError(f"proportions={shares} would leave a part of {rows} rows empty.")
        return self._parts(pieces, _sizes_between(cuts, rows))

    def streaming_train_test_split(
        self,
        test_size: float,
        *,
        split_type: Literal["hash", "random"] = "random",
        hash_column: str | None = None,
        seed: int | None = None,
        **ray_remote_kwargs: Any,
    ) -> tuple[Dataset, Dataset]:
        """Two lazy datasets, the second with about the fraction `test_size` of the rows.

        "random" goes by a row's position, so this dataset must give the same order each time it
        runs. "hash" goes by its value in `hash_column`, and keeps equal values on one side.
        """
        if not (isinstance(test_size, numbers.Real) and 0 < test_size < 1):
            raise ValueError(f"test_size must be between 0 and 1, not {test_size!r}.")
        kept = 1 - test_size
        sides: list[Step]
        if split_type == "hash" and isinstance(hash_column, str) and seed is None:
            sides = [HashSide(hash_column, kept, is_train) for is_train in (True, False)]
        elif split_type == "random" and hash_column is None:
            # Both sides must draw the same numbers, in every execution.
            shared = Seed(Seed.parse(seed).next_salt())
            sides = [Sample(shared, 0, kept), Sample(shared, kept, 1)]
        else:
            raise ValueError(
                'split_type must be "random", perhaps with a seed, or "hash" with a hash_column. '
                f"Got split_type={split_type!r}, hash_column={hash_column!r} and seed={seed!r}."
            )
        options = ray_remote_kwargs
        compute = choose_compute(
            False, options.pop("compute", None), options.pop("concurrency", None)
        )
        request = Request.parse("streaming_train_test_split", compute, options)
        train, test = (
            self._derived(Map(self._plan, (side,), compute, request, split_type == "random"))
            for side in sides
        )
        return train, test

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
            pieces = list(self._holding(pieces).random_shuffle(seed=seed)._execute())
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
        count = whole_number(n, "n")
        _check_hints(locality_hints, count)
        return make_shards(self, count, equal=equal)

    def _parts(self, pieces: list[Piece], sizes: Sequence[int]) -> list[MaterializedDataset]:
        # An empty part keeps the schema, which an empty block of the whole may only have guessed.
        schema = [piece.cut(0, 0) for piece in ([p for p in pieces if p.rows] or pieces)[:1]]
        return [self._holding(run or schema) for run in divide(pieces, sizes)]


def _sizes_between(cuts: Sequence[int], rows: int) -> list[int]:
    edges = [0, *(min(cut, rows) for cut in cuts), rows]
    return [stop - start for start, stop in itertools.pairwise(edges)]


def _check_hints(hints: Sequence[Any] | None, count: int) -> None:
    if hints and len(hints) != count:
        raise ValueError(f"locality_hints has {len(hints)} items, and n is {count}.")
