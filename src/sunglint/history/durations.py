"""Durations as counts in buckets 2% wide, so that a percentile needs no rows. Pure."""

from __future__ import annotations

import math
from collections.abc import Mapping

BUCKETS_PER_E = 50
SHORTEST_S = 1e-7


def percentile(counts: Mapping[int, int], share: float) -> float:
    """The duration in seconds, within 1%, that `share` of those counted do not exceed."""
    remaining = max(1, math.ceil(share * sum(counts.values())))
    for bucket in sorted(counts):
        remaining -= counts[bucket]
        if remaining <= 0:
            return math.exp(bucket / BUCKETS_PER_E)
    raise ValueError("There are no durations.")
