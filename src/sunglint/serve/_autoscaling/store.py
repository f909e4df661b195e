"""Keeps a bounded series for each metric and source, and running sums of them. Pure.

A series is kept on its source's clock, where repeated and out-of-order steps fall into place. What
a write changes is queued for the sums on the controller's clock. So bringing a sum up to date costs
what has been reported since, however many sources and however long a past there are.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from sunglint.serve._autoscaling.series import StepSeries, differences

MOST_STEPS = 1024
"""In one source's series. Beyond that it is thinned."""
_SLOTS_IN_A_THINNED_SERIES = 64

_SETTLED_AFTER_S = 1.0
"""A sum is kept exact this long, so that every source is in it before its peaks are picked."""
_MOST_UNSETTLED_STEPS = 1024
_CROWDED_SLOT_S = 0.02
_SLOT_S = 0.1
_RECENT_S = 20.0
_SLOTS_IN_THE_PAST = 128
_TIDY_EVERY_S = 5.0

Key = tuple[str, str]
"""A metric and its source."""


class Summary(NamedTuple):
    sum: float
    mean: float
    min: float
    max: float
    reported: int


class _Sum:
    def __init__(self, since: float) -> None:
        self.series = StepSeries([since], [0])
        self.times: list[float] = []
        self.changes: list[float] = []
        self._thinned_until = since

    def catch_up(self, now: float) -> None:
        if not self.times:
            return
        series, settled = self.series, now - _SETTLED_AFTER_S
        start = min(self._thinned_until, min(self.times)) - _SLOT_S
        series.add(self.times, self.changes)
        self.times, self.changes = [], []
        series.thin(_SLOT_S, start, settled)
        self._thinned_until = settled
        if len(series) > _MOST_UNSETTLED_STEPS and series.times[-_MOST_UNSETTLED_STEPS] > settled:
            series.thin(_CROWDED_SLOT_S, settled)


class _Track:
    __slots__ = ("counted_until", "ended", "offset", "series", "sums")

    def __init__(self, sums: list[_Sum], since: float) -> None:
        self.series = StepSeries()
        self.sums = sums
        self.offset = 0.0
        self.counted_until = since
        self.ended = False


class Store:
    """Times are on the controller's clock, except those that come with an `offset` to it."""

    def __init__(
        self, keep_s: float, since: float, sums: Mapping[str, Collection[str]] | None = None
    ) -> None:
        """`sums` names the running sums to keep, each with the metrics that it adds up."""
        self.keep_s = keep_s
        self._since = self._tidied_at = since
        self._summed = sums or {}
        self._sums = {name: _Sum(since) for name in self._summed}
        self._tracks: dict[Key, _Track] = {}
        self._ended: deque[tuple[float, Key]] = deque()

    def write(self, key: Key, times: list[float], values: list[float], offset: float = 0.0) -> None:
        """Add steps whose times rise. They may repeat or precede those of other writes."""
        track = self._tracks.get(key)
        if track is None:
            sums = [self._sums[name] for name, metrics in self._summed.items() if key[0] in metrics]
            track = self._tracks[key] = _Track(sums, self._since)
        series = track.series
        if not times or (track.ended and times[0] <= series.times[-1]):
            return
        track.offset, track.ended = offset, False
        if series.times and times[0] <= series.times[-1]:
            self._insert(track, times, values)
        else:
            self._append(track, times, values)
        if series.times[0] < (horizon := series.times[-1] - self.keep_s) - _TIDY_EVERY_S:
            series.prune(horizon)
        if len(series.times) > MOST_STEPS:
            series.prune(horizon)
            series.thin(self.keep_s / _SLOTS_IN_A_THINNED_SERIES)

    def end(self, key: Key, now: float) -> None:
        """The source has gone. It counts up to now, and a late report of its past is ignored."""
        if (track := self._tracks.get(key)) and track.series and not track.ended:
            self._append(track, [max(now - track.offset, track.series.times[-1] + 1e-6)], [0])
            track.ended = True
            self._ended.append((now, key))

    def series(self, key: Key, start: float, end: float) -> StepSeries:
        """Empty if the source has not reported, or has gone."""
        track = self._tracks.get(key)
        if track is None or track.ended:
            return StepSeries()
        part = track.series.between(start - track.offset, end - track.offset)
        return StepSeries([time + track.offset for time in part.times], part.values)

    def summary(
        self, keys: Iterable[Key], function: str, start: float, end: float
    ) -> Summary | None:
        """Reduce each key's window by `function`, and compare the keys. None if none has data."""
        values = [
            value
            for track in map(self._tracks.get, keys)
            if track is not None and not track.ended
            for value in [
                track.series.aggregate(function, start - track.offset, end - track.offset)
            ]
            if value is not None
        ]
        if not values:
            return None
        total = math.fsum(values)
        return Summary(total, total / len(values), min(values), max(values), len(values))

    def total(self, name: str, now: float) -> StepSeries:
        """One of the running sums. It is for reading only."""
        if now - self._tidied_at > _TIDY_EVERY_S:
            self._tidy(now)
        self._sums[name].catch_up(now)
        return self._sums[name].series

    def _append(self, track: _Track, times: list[float], values: list[float]) -> None:
        series, offset = track.series, track.offset
        changes = differences(values, series.values[-1] if series.values else 0)
        series.times += times
        series.values += values
        if offset:
            times = [time + offset for time in times]
        if times[0] < track.counted_until:
            # A better offset must not put a request's end before its start.
            times = [max(time, track.counted_until) for time in times]
        track.counted_until = times[-1]
        for each in track.sums:
            each.times += times
            each.changes += changes

    def _insert(self, track: _Track, times: list[float], values: list[float]) -> None:
        series = track.series
        steps = sorted((dict(series.points()) | dict(zip(times, values, strict=True))).items())
        new_times, new_values = [time for time, _ in steps], [value for _, value in steps]
        undone = [-change for change in differences(series.values, 0)]
        correction = StepSeries()
        correction.add(series.times + new_times, undone + differences(new_values, 0))
        series.times, series.values = new_times, new_values
        for time, change in zip(correction.times, differences(correction.values, 0), strict=True):
            if change:
                at = max(self._since, time + track.offset)
                track.counted_until = max(track.counted_until, at)
                for each in track.sums:
                    each.times.append(at)
                    each.changes.append(change)

    def _tidy(self, now: float) -> None:
        self._tidied_at, horizon = now, now - self.keep_s
        while self._ended and self._ended[0][0] < horizon:
            _, key = self._ended.popleft()
            if key in self._tracks and self._tracks[key].ended:
                del self._tracks[key]
        for each in self._sums.values():
            each.catch_up(now)
            each.series.prune(horizon)
            each.series.thin(max(_SLOT_S, self.keep_s / _SLOTS_IN_THE_PAST), end=now - _RECENT_S)
