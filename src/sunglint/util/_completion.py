"""Iterators over results in the order in which they become ready."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from sunglint.core import objects
from sunglint.core.refs import ObjectRef
from sunglint.core.remote_function import RemoteFunction


def as_completed(
    refs: Iterable[ObjectRef[Any]],
    *,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **wait_options: Any,
) -> Iterator[Any]:
    """Yield the refs' values, or with `yield_obj_refs` the refs, `chunk_size` at a time."""
    return _results(iter(refs), None, chunk_size, yield_obj_refs, wait_options)


def map_unordered(
    fn: RemoteFunction[Any],
    items: Iterable[Any],
    *,
    backpressure_size: int | None = 100,
    chunk_size: int = 10,
    yield_obj_refs: bool = False,
    **wait_options: Any,
) -> Iterator[Any]:
    """`as_completed` over `fn.remote(item)`, with at most `backpressure_size` calls in flight."""
    if backpressure_size is not None and backpressure_size < 1:
        raise ValueError(f"backpressure_size must be None or at least 1, not {backpressure_size}.")
    calls = (fn.remote(item) for item in items)
    return _results(calls, backpressure_size, chunk_size, yield_obj_refs, wait_options)


def _results(
    refs: Iterator[ObjectRef[Any]],
    window: int | None,
    chunk_size: int,
    yield_refs: bool,
    wait_options: dict[str, Any],
) -> Iterator[Any]:
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}.")
    if "num_returns" in wait_options:
        raise ValueError("num_returns cannot be given here. Use chunk_size.")
    pending = list(itertools.islice(refs, window))
    while pending:
        count = min(chunk_size, len(pending))
        ready, pending = objects.wait(pending, num_returns=count, **wait_options)
        yield from ready if yield_refs else objects.get(ready)
        if more := list(itertools.islice(refs, len(ready))):
            pending += more
