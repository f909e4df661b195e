"""Turns the requests in a window into a number of replicas. Pure."""

from __future__ import annotations

from typing import NamedTuple

from sunglint.serve._autoscaling.decision import Load, Observation, covered_s

_SHORTEST_DRAIN_S = 2.0


class Demand(NamedTuple):
    window_s: float
    ongoing: float
    rejected: float
    offered: float
    """How many requests would be running if none had to wait or were turned away."""
    replicas: float

    def describe(self) -> str:
        rejected = f" and {self.rejected:.0f} rejected" if self.rejected else ""
        return f"{self.ongoing:.1f} ongoing{rejected} over the last {self.window_s:g} s"


def service_time(load: Load, window_s: float) -> float | None:
    """The mean time that a request runs for, by Little's law."""
    running = (load.ongoing(window_s, "mean") or 0) - (load.queued(window_s, "mean") or 0)
    finished = load.finished(window_s)
    busy_s = running * min(window_s, load.known_s())
    return busy_s / finished if finished and busy_s > 0 else None


def aggregated_demand(
    load: Load, window_s: float, function: str, target: float, service_s: float | None
) -> Demand:
    """Ray's measure, with each rejected request counted for as long as it would have run."""
    ongoing = load.ongoing(window_s, function) or 0.0
    rejected = load.rejected(window_s)
    # Until a request has ended, nothing says that the rejected ones would have.
    offered = ongoing + rejected * (service_s or window_s) / window_s
    return Demand(covered_s(load, window_s), ongoing, rejected, offered, offered / target)


def demand(
    observation: Observation, window_s: float, target: float, service_s: float | None
) -> Demand:
    """Ongoing requests over their target, with a long queue counted only as the work it holds."""
    load, slots = observation.load, observation.max_ongoing_requests
    plain = aggregated_demand(load, window_s, "mean", target, service_s)
    queued = load.queued(window_s, "mean")
    if not queued or service_s is None:
        return plain
    running, waiting = plain.ongoing - queued, load.queued(0, "mean") or 0.0
    growth = waiting - (load.queued(window_s, "min") or 0.0)
    offered = plain.offered - queued + growth * service_s / window_s
    draining = waiting * service_s / max(observation.startup_s or 0.0, _SHORTEST_DRAIN_S)
    if waiting and (load.ongoing(0, "mean") or 0.0) - waiting < observation.ready * slots:
        # A handler that blocks its event loop runs one request, however many slots it has.
        running = max(running, min(plain.ongoing, observation.ready * slots))
    # Clients that wait for their answers send no more than is served, so arrivals understate
    # them. Room for twice what runs lets them show what they want.
    enough = max(max(offered, 2 * running) / min(target, slots), (offered + draining) / slots)
    return plain._replace(offered=offered, replicas=min(plain.replicas, enough))
