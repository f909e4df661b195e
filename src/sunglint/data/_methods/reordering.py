"""The methods that move rows between blocks."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from sunglint.data._arguments import refuse, whole_number
from sunglint.data._exchange.keys import key_names
from sunglint.data._exchange.ordering import SortKey
from sunglint.data._exchange.repartition import JoinBlocks, Repartition
from sunglint.data._exchange.shuffle import RandomizeBlockOrder, RandomShuffle
from sunglint.data._exchange.sort import Sort
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Exchange, Map
from sunglint.data._seeds import RandomSeedConfig, Seed
from sunglint.data.random_access_dataset import RandomAccessDataset

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class ReorderingMethods(DatasetBase):
    def sort(
        self,
        key: str | Sequence[str],
        descending: bool | Sequence[bool] = False,
        boundaries: Sequence[float] | None = None,
    ) -> Dataset:
        """Order the rows by one or more columns. Rows with equal keys keep their order.

        NaN comes after every value and null after NaN, in either direction. `boundaries` are
        values of the first key at which to cut blocks: [10, 20] gives three.
        """
        columns = key_names(key, "key")
        flags = list(descending) if isinstance(descending, list | tuple) else [descending]
        if not all(isinstance(flag, bool | np.bool_) for flag in flags):
            raise ValueError(f"descending must be a bool or a list of them, not {descending!r}.")
        if not isinstance(descending, list | tuple):
            flags *= len(columns)
        if len(flags) != len(columns):
            raise ValueError(f"descending has {len(flags)} items, and key has {len(columns)}.")
        order = tuple(map(SortKey, columns, map(bool, flags)))
        return self._derived(Exchange((self._plan,), Sort(order, _boundaries(boundaries))))

    def to_random_access_dataset(
        self, key: str, num_workers: int | None = None
    ) -> RandomAccessDataset:
        """Sort the rows by `key`, and hand them to actors that look them up by it.

        By default there is one actor for each of the dataset's nodes. They hold no CPUs.
        """
        return RandomAccessDataset(self, key, num_workers)

    def random_shuffle(
        self,
        *,
        seed: int | RandomSeedConfig | None = None,
        num_blocks: int | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Put all rows in a random order. A seed gives the same order on any machine."""
        refuse("random_shuffle", num_blocks=num_blocks)
        request = Request.parse("random_shuffle", TaskPoolStrategy(), ray_remote_args)
        work = RandomShuffle(Seed.parse(seed), request)
        return self._derived(Exchange((self._plan,), work, request=request))

    def randomize_block_order(self, *, seed: int | RandomSeedConfig | None = None) -> Dataset:
        """Put the blocks in a random order, and leave the rows within each as they are."""
        return self._derived(Exchange((self._plan,), RandomizeBlockOrder(Seed.parse(seed))))

    def repartition(
        self,
        num_blocks: int | None = None,
        target_num_rows_per_block: int | None = None,
        *,
        strict: bool = False,
        shuffle: bool = False,
        keys: Sequence[str] | None = None,
        sort: bool = False,
    ) -> Dataset:
        """Regroup the rows into `num_blocks` even blocks, or into blocks of a number of rows.

        Rows keep their order, unless `shuffle` mixes them, or `keys` puts those with equal keys in
        one block, which `sort` then orders by them. Only the last block may have fewer than
        `target_num_rows_per_block`, whether or not it is `strict`.
        """
        if (num_blocks is None) == (target_num_rows_per_block is None):
            raise ValueError("Pass one of num_blocks and target_num_rows_per_block.")
        if target_num_rows_per_block is not None:
            rows = whole_number(target_num_rows_per_block, "target_num_rows_per_block")
            if shuffle or sort or keys is not None:
                raise ValueError("shuffle, keys and sort need num_blocks, not a number of rows.")
            tasks = Map(self._plan, (JoinBlocks(),), TaskPoolStrategy(), Request())
            return self._derived(replace(tasks, needs_min_rows=True, exact_rows=rows))
        if strict:
            warnings.warn("strict has no effect without target_num_rows_per_block.", stacklevel=2)
        columns = key_names(keys, "keys") if keys else ()
        if sort and not columns:
            raise ValueError("repartition(sort=True) needs the keys to sort by.")
        work = Repartition(whole_number(num_blocks, "num_blocks"), columns, bool(sort))
        plan = self.random_shuffle()._plan if shuffle and not columns else self._plan
        return self._derived(Exchange((plan,), work))


def _boundaries(given: Any) -> tuple[float, ...]:
    if given is None:
        return ()
    values = given.tolist() if isinstance(given, np.ndarray) else given
    if not isinstance(values, list | tuple | range) or not all(
        isinstance(value, numbers.Real) and value == value for value in values
    ):
        raise ValueError(f"boundaries must be a list of ints or floats, not {given!r}.")
    exact = {int(v) if isinstance(v, numbers.Integral) else float(v) for v in values}
    return tuple(sorted(exact))
