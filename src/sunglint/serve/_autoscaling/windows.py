"""Sums of sampled series in windows of equal width, for charts and custom policies. Pure."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TimeStampedValue:
    """One sample, as in `AutoscalingContext.raw_metrics`."""

    timestamp: float
    value: float


def merge_windows(
    series: Iterable[Iterable[TimeStampedValue]] | Mapping[Any, Iterable[TimeStampedValue]],
    window_s: float,
) -> list[TimeStampedValue]:
    """Sum each source's latest value in every window, such as of `context.raw_metrics[name]`.

    Windows start at multiples of `window_s`, and each sum bears its window's start. A source adds
    nothing to a window in which it has no sample, and a window with no sample at all is left out.
    """
    if not 0 < window_s < math.inf:
        raise ValueError(f"window_s must be a positive number of seconds, not {window_s!r}.")
    parts: defaultdict[int, list[float]] = defaultdict(list)
    for source in series.values() if isinstance(series, Mapping) else series:
        in_order = sorted(source, key=lambda sample: sample.timestamp)
        latest = {_window(sample.timestamp, window_s): sample.value for sample in in_order}
        for window, value in latest.items():
            parts[window].append(value)
    return [TimeStampedValue(each * window_s, math.fsum(parts[each])) for each in sorted(parts)]


def _window(time: float, width: float) -> int:
    # In floats 0.3 / 0.1 is a little under 3, but that sample opens window 3.
    position = time / width
    return math.floor(position + 2 * math.ulp(position))
