"""Steady, ramping and periodic traffic, so that the autoscaler is not judged on one trace."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

from sunglint.serve._replay.simulation import Request

DURATION_S = 1800

# Name -> the share of the peak load that arrives at each time.
SHAPES: dict[str, Callable[[float], float]] = {
    "steady": lambda now: 1.0,
    "ramp up": lambda now: now / DURATION_S,
    "ramp up and down": lambda now: 1 - abs(2 * now / DURATION_S - 1),
    "sine, 10 min": lambda now: 0.55 - 0.45 * math.cos(2 * math.pi * now / 600),
    "sine, 2 min": lambda now: 0.55 - 0.45 * math.cos(2 * math.pi * now / 120),
    "square, 5 min": lambda now: 1.0 if now % 300 >= 150 else 0.1,
}


def traffic(shape: str, peak_load: float, service_s: float, seed: int) -> list[Request]:
    """Poisson arrivals with log-normal service times, `peak_load` of them running at the peak."""
    generator = random.Random(f"{shape} {peak_load} {seed}")
    requests, now, spread = [], 0.0, 0.6
    while (now := now + generator.expovariate(peak_load / service_s)) < DURATION_S:
        if generator.random() < SHAPES[shape](now):
            requests.append(
                Request(now, service_s * generator.lognormvariate(-(spread**2) / 2, spread))
            )
    return requests
