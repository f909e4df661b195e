"""Durations as counts in buckets 2% wide, so that a percentile needs no rows. Pure."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping

BUCKETS_PER_E = 50
SHORTEST_S = 1e-7


def into_buckets(seconds: list[float]) -> Iterator[tuple[int, int]]:
    """Each bucket with its count. Sorting is cheaper than a logarithm for every value."""
    ordered, start = sorted(seconds), 0
    while start < len(ordered):
        bucket = round(math.log(max(SHORTEST_S, ordered[start])) * BUCKETS_PER_E)
        end = bisect.bisect_left(ordered, math.exp((bucket + 0.5) / BUCKETS_PER_E), start + 1)
        yield bucket, end - start
        start = end


def percentile(counts: Mapping[int, int], share: float) -> float:
    """The duration in seconds, within 1%, that `share` of those counted do not exceed."""
    remaining = max(1, math.ceil(share * sum(counts.values())))
    for bucket in sorted(counts):
        remaining -= counts[bucket]
        if remaining <= 0:
            return math.exp(bucket / BUCKETS_PER_E)
    raise ValueError("There are no durations.")
