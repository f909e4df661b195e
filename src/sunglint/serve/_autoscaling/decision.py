"""What a policy is shown, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Load(Protocol):
    """A deployment's requests, summed over every source, in the `window_s` that end now.

    `function` is "mean" (by time), "max" or "min". A window of 0 gives the latest value, and one
    that is longer than what is known covers what is known. None means that nobody has reported.
    """

    def known_s(self) -> float:
        """How far back anything is known."""

    def ongoing(self, window_s: float, function: str) -> float | None:
        """Requests that are running or queued."""

    def queued(self, window_s: float, function: str) -> float | None:
        """Requests that wait for a slot."""

    def finished(self, window_s: float) -> float:
        """How many requests ended on a replica."""

    def rejected(self, window_s: float) -> float:
        """How many requests were turned away because a queue was full."""


def covered_s(load: Load, window_s: float) -> float:
    """How much of a window is known, rounded for a reason."""
    return min(window_s, max(0.1, round(load.known_s(), 1)))


class Observation(NamedTuple):
    target: int
    """The size last asked for. What it has over `ready` is starting."""
    ready: int
    max_ongoing_requests: int
    startup_s: float | None
    """How long a replica has lately taken to become ready, if one ever has."""
    load: Load


class Decision(NamedTuple):
    replicas: int
    """Within the bounds, and equal to the observation's target if nothing is to change."""
    reason: str
    """One line, to follow "2 → 6: "."""
    inputs: Mapping[str, float]
    again_at: float | None
    """When to ask again if no report comes sooner. None: only a report can change the answer."""
