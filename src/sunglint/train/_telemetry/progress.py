"""Where a run's time went: goodput, and step times by rank. Pure.

A step is the work between two reports, and lasts as long as its slowest rank. It is productive
unless its attempt ends badly before the next checkpoint; then it is lost. The rest of the time is
overhead: starting and stopping workers, pauses, and waiting in `report()`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from sunglint.train._controller.states import State

_TRAINING = (State.RUNNING, State.PREEMPTING)
_SHORTEST_WINDOW_S, _LONGEST_WINDOW_S = 1.0, 60.0


class Progress:
    def __init__(self, now: float) -> None:
        self._began = self._window_began = now
        self._saved_s = self._unsaved_s = self._lost_s = 0.0
        self._step_began: float | None = None
        self._window: dict[int, list[float]] = defaultdict(list)

    def enter(self, state: State, now: float) -> bool:
        """Returns whether that settled what became of an attempt's work."""
        if state in _TRAINING:
            self._step_began = now if self._step_began is None else self._step_began
            return False
        if self._step_began is not None:
            self._unsaved_s += now - self._step_began
            self._step_began = None
        if state in (State.INITIALIZING, State.SCHEDULING, State.SHUTTING_DOWN):
            return False
        if state is State.FINISHED:
            self.save()
        self._lost_s, self._unsaved_s = self._lost_s + self._unsaved_s, 0.0
        return True

    def step(self, step_s: Mapping[int, float], now: float) -> None:
        self._unsaved_s += max(step_s.values())
        self._step_began = now
        for rank, seconds in step_s.items():
            self._window[rank].append(seconds)

    def save(self) -> None:
        """A checkpoint holds all the steps so far."""
        self._saved_s, self._unsaved_s = self._saved_s + self._unsaved_s, 0.0

    def goodput(self, now: float) -> float:
        elapsed_s = now - self._began
        # Steps are timed by other clocks than the run is.
        return min(1.0, (self._saved_s + self._unsaved_s) / elapsed_s) if elapsed_s else 0.0

    def is_summary_due(self, now: float) -> bool:
        """Windows grow with the run, so that a short one has detail and a long one stays small."""
        window_s = min(max((now - self._began) / 100, _SHORTEST_WINDOW_S), _LONGEST_WINDOW_S)
        return now - self._window_began >= window_s

    def take_summary(self, now: float) -> dict[str, Any]:
        """The run's totals, and the steps since the last summary."""
        window = {str(rank): times for rank, times in sorted(self._window.items())}
        self._window.clear()
        self._window_began = now
        return {
            "goodput": self.goodput(now),
            "productive_s": self._saved_s + self._unsaved_s,
            "lost_s": self._lost_s,
            "elapsed_s": now - self._began,
            "steps": max(map(len, window.values()), default=0),
            "step_s": {rank: fmean(times) for rank, times in window.items()},
            "longest_step_s": {rank: max(times) for rank, times in window.items()},
        }
