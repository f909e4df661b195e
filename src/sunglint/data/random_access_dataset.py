"""Looks rows up by key, in actors that hold a sorted dataset."""

from __future__ import annotations

import bisect
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sunglint.core import objects
from sunglint.core.refs import ObjectRef
from sunglint.data._arguments import optional_number
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import Block, count_rows, divide, even_sizes
from sunglint.data._exchange.keys import plain
from sunglint.data._execution.placement import check_operators
from sunglint.data._plan.compute import Request

if TYPE_CHECKING:
    from sunglint.data._methods.reordering import ReorderingMethods

__all__ = ["RandomAccessDataset"]

Row = dict[str, Any]

_NAME = "RandomAccess"
_REQUEST = Request({"num_cpus": 0, "scheduling_strategy": "SPREAD"})


class RandomAccessDataset:
    """Made by `Dataset.to_random_access_dataset`. It can be sent to tasks and actors.

    Each worker holds one range of the keys, is restarted if it dies, and ends when nothing refers
    to this object. Of rows with equal keys, the dataset's first is found. Null and NaN find none.
    """

    def __init__(self, ds: ReorderingMethods, key: str, num_workers: int | None = None) -> None:
        began = time.monotonic()
        if not isinstance(key, str):
            raise TypeError(f"key must be the name of one column, not {key!r}.")
        wanted = optional_number(num_workers, "num_workers")
        check_operators([(_NAME, _REQUEST, ds.context)])
        self._key = key
        pieces = list(ds.sort(key)._execute())
        submitter = ds._submitter()
        rows = count_rows(pieces)
        count = max(1, min(wanted or len(submitter.subcluster.survey()), rows))
        self._shares = divide(pieces, even_sizes(rows, count))
        """Kept, because a worker that is restarted needs its blocks again."""
        self._workers = [
            submitter.actor(
                _RandomAccessWorker,
                _NAME,
                _REQUEST,
                key,
                [(piece.start, piece.rows) for piece in share],
                *(piece.ref for piece in share),
                max_restarts=-1,
                max_task_retries=_REQUEST.retries,
            )
            for share in self._shares
        ]
        self._last_keys: list[Any] = []
        """Of each worker that has any. Those with only nulls and NaNs come last."""
        for worker in self._workers:
            (answer,) = submitter.wait([worker.last_key.remote()], lambda: f"{_NAME}'s workers")
            self._last_keys += objects.get(answer)
        self._build_s = time.monotonic() - began

    def get_async(self, key: Any) -> ObjectRef[Row | None]:
        """A ref to the row with this key, or to None if there is none."""
        if (home := self._home(key)) is None:
            return objects.put(None)
        found: ObjectRef[Row | None] = self._workers[home].get.remote(key)
        return found

    def multiget(self, keys: Iterable[Any]) -> list[Row | None]:
        """The row for each key, or None where there is none. It makes one call to each worker."""
        wanted = list(keys)
        positions: dict[int, list[int]] = {}
        for position, key in enumerate(wanted):
            if (home := self._home(key)) is not None:
                positions.setdefault(home, []).append(position)
        answers = [
            self._workers[home].multiget.remote([wanted[position] for position in own])
            for home, own in positions.items()
        ]
        chain = itertools.chain.from_iterable
        found = dict(zip(chain(positions.values()), chain(objects.get(answers)), strict=True))
        return [found.get(position) for position in range(len(wanted))]

    def stats(self) -> str:
        """How long it took to build, and how its blocks and calls are spread over the workers."""
        calls, seconds = zip(*objects.get([w.usage.remote() for w in self._workers]), strict=True)
        return (
            "RandomAccessDataset:\n"
            f"- Build time: {self._build_s:.2f}s\n"
            f"- Num workers: {len(self._workers)}\n"
            f"- Blocks per worker: {_spread([len(share) for share in self._shares])}\n"
            f"- Accesses per worker: {_spread(calls)}\n"
            f"- Mean access time: {1e6 * sum(seconds) / max(1, sum(calls)):.0f}us\n"
        )

    def _home(self, key: Any) -> int | None:
        if _is_missing(key):
            return None
        try:
            home = bisect.bisect_left(self._last_keys, key)
        except TypeError:
            raise TypeError(
                f"{key!r} cannot be compared with the keys in {self._key!r}, "
                f"such as {self._last_keys[0]!r}."
            ) from None
        return home if home < len(self._last_keys) else None


class _RandomAccessWorker:
    def __init__(self, key: str, runs: Sequence[tuple[int, int]], *blocks: Block) -> None:
        self._blocks: list[tuple[pa.Array, Block]] = []
        for block, run in zip(blocks, runs, strict=True):
            rows = block.slice(*run)
            keys = plain(rows[key])
            if present := bisect.bisect_left(keys, True, key=lambda k: _is_missing(k.as_py())):
                self._blocks.append((keys[:present], rows))
        self._last_keys = [keys[-1].as_py() for keys, _ in self._blocks]
        self._calls, self._seconds = 0, 0.0

    def last_key(self) -> list[Any]:
        return self._last_keys[-1:]

    def get(self, key: Any) -> Row | None:
        return self.multiget([key])[0]

    def multiget(self, keys: Sequence[Any]) -> list[Row | None]:
        began = time.perf_counter()
        found = [self._find(key) for key in keys]
        self._calls += 1
        self._seconds += time.perf_counter() - began
        return found

    def usage(self) -> tuple[int, float]:
        return self._calls, self._seconds

    def _find(self, key: Any) -> Row | None:
        keys, rows = self._blocks[bisect.bisect_left(self._last_keys, key)]
        position = bisect.bisect_left(keys, key, key=lambda each: each.as_py())
        if keys[position].as_py() != key:
            return None
        return batches.to_rows(rows.slice(position, 1))[0]


def _is_missing(key: Any) -> bool:
    return key is None or bool(key != key)


def _spread(counts: Sequence[int]) -> str:
    return f"{min(counts)} min, {max(counts)} max, {sum(counts) // len(counts)} mean"
