"""One deployment on a simulated clock: a queue, replicas with slots, and a policy that sizes it.

A request takes its service time wherever it runs. It goes to the least busy replica, or waits
in one line. A replica is paid for from the decision to start it until its last request has ended.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sunglint.serve._autoscaling.decision import Decision, Observation
from sunglint.serve._autoscaling.policy import Policy
from sunglint.serve._autoscaling.reports import REPORT_EVERY_S

# With no request moving for this long, the policy has left the queue to wait for ever.
_STUCK_S = 86_400.0


class Request(NamedTuple):
    arrives_at: float
    service_s: float


class Setting(NamedTuple):
    startup_s: float
    max_ongoing_requests: int = 5
    max_queued_requests: int = -1


@dataclass
class Outcome:
    replica_seconds: float = 0.0
    waits: list[float] = field(default_factory=list)
    """In the order of arrival, for the requests that were not rejected."""
    served_at: list[float] = field(default_factory=list)
    """When each of those arrived."""
    rejected: int = 0
    sizes: list[tuple[float, int]] = field(default_factory=list)
    changes: list[tuple[float, int, Decision]] = field(default_factory=list)
    """When, from what size, and why."""

    def wait_percentiles(self, *percents: float) -> list[float]:
        ordered = sorted(self.waits) or [0.0]
        return [ordered[max(0, math.ceil(len(ordered) * each / 100) - 1)] for each in percents]


class _Count:
    """A step function with its running integral, so that a mean costs one search."""

    def __init__(self) -> None:
        self.times, self.values, self._areas = [0.0], [0], [0.0]

    def add(self, change: int, now: float) -> None:
        times, values = self.times, self.values
        if now == times[-1]:
            values[-1] += change
        else:
            self._areas.append(self._areas[-1] + values[-1] * (now - times[-1]))
            times.append(now)
            values.append(values[-1] + change)

    def over(self, window_s: float, function: str, now: float) -> float:
        times, values, areas = self.times, self.values, self._areas
        start = now - window_s if now > window_s else 0.0
        if start >= times[-1]:
            return values[-1]
        first = bisect_right(times, start) - 1
        if function != "mean":
            return (max if function == "max" else min)(values[first:])
        before = areas[first] + values[first] * (start - times[first])
        # Rounded, or the error of subtracting would turn a steady 6 into a little more.
        return round((areas[-1] + values[-1] * (now - times[-1]) - before) / (now - start), 9)


class _ExactLoad:
    def __init__(self) -> None:
        self.now = 0.0
        self.ongoing_count, self.queued_count = _Count(), _Count()
        self.finished_at: list[float] = []
        self.rejected_at: list[float] = []

    def known_s(self) -> float:
        return self.now

    def ongoing(self, window_s: float, function: str) -> float:
        return self.ongoing_count.over(window_s, function, self.now)

    def queued(self, window_s: float, function: str) -> float:
        return self.queued_count.over(window_s, function, self.now)

    def finished(self, window_s: float) -> float:
        return len(self.finished_at) - bisect_right(self.finished_at, self.now - window_s)

    def rejected(self, window_s: float) -> float:
        return len(self.rejected_at) - bisect_right(self.rejected_at, self.now - window_s)


class _Deployment:
    def __init__(self, setting: Setting, size: int, paid_until: float) -> None:
        self.outcome = Outcome(sizes=[(0.0, size)])
        self.load = _ExactLoad()
        self.running = dict.fromkeys(range(size), 0)
        """For each ready replica, its requests."""
        self.starting: deque[float] = deque()
        self.ends: list[tuple[float, int]] = []
        self.queue: deque[Request] = deque()
        self._setting = setting
        self._paid_until = paid_until
        self._busy_until = [0.0] * size
        self.outcome.replica_seconds = size * paid_until

    def arrive(self, request: Request) -> None:
        now = request.arrives_at
        if self.queue or not self._start(request, now):
            if len(self.queue) == self._setting.max_queued_requests:
                self.load.rejected_at.append(now)
                self.outcome.rejected += 1
                return
            self.queue.append(request)
            self.load.queued_count.add(1, now)
        self.load.ongoing_count.add(1, now)

    def finish(self) -> None:
        now, replica = heapq.heappop(self.ends)
        self.load.ongoing_count.add(-1, now)
        self.load.finished_at.append(now)
        if replica in self.running:
            self.running[replica] -= 1
            self._serve_queue(now)

    def become_ready(self) -> None:
        self.running[len(self._busy_until)] = 0
        self._busy_until.append(0.0)
        self._serve_queue(self.starting.popleft())

    def resize(self, size: int, now: float) -> None:
        change = size - len(self.running) - len(self.starting)
        self.outcome.sizes.append((now, size))
        for _ in range(change):
            self.starting.append(now + self._setting.startup_s)
            self.outcome.replica_seconds += max(0.0, self._paid_until - now)
        for _ in range(-change):
            gone_at = now
            if self.starting:
                self.starting.pop()
            else:
                replica = min(self.running, key=self.running.__getitem__)
                del self.running[replica]
                gone_at = max(now, self._busy_until[replica])
            self.outcome.replica_seconds -= max(0.0, self._paid_until - gone_at)

    def _serve_queue(self, now: float) -> None:
        while self.queue and self._start(self.queue[0], now):
            self.queue.popleft()
            self.load.queued_count.add(-1, now)

    def _start(self, request: Request, now: float) -> bool:
        running = self.running
        replica = min(running, key=running.__getitem__, default=None)
        if replica is None or running[replica] >= self._setting.max_ongoing_requests:
            return False
        running[replica] += 1
        end = now + request.service_s
        heapq.heappush(self.ends, (end, replica))
        self._busy_until[replica] = max(self._busy_until[replica], end)
        self.outcome.waits.append(now - request.arrives_at)
        self.outcome.served_at.append(request.arrives_at)
        return True


def simulate(requests: Sequence[Request], policy: Policy, size: int, setting: Setting) -> Outcome:
    """Play `requests`, which are in order, against `size` ready replicas.

    The policy is asked as in production: when the load changes, at most once a report period,
    and when it said to. Every policy pays for the same span, up to the last request's earliest
    possible end.
    """
    deployment = _Deployment(setting, size, max(map(sum, requests)))
    load, ends, starting = deployment.load, deployment.ends, deployment.starting
    upcoming = deque(requests)
    never = math.inf
    ask_at = moved_at = 0.0
    while upcoming or ends or deployment.queue:
        arrives_at = upcoming[0].arrives_at if upcoming else never
        ends_at = ends[0][0] if ends else never
        ready_at = starting[0] if starting else never
        event_at = min(arrives_at, ends_at, ready_at)
        if event_at == never and ask_at > moved_at + _STUCK_S:
            raise ValueError(f"The policy started no replica for {len(deployment.queue)} requests.")
        if ask_at < event_at:
            now = load.now = ask_at
            ready = len(deployment.running)
            decision = policy.decide(
                Observation(size, ready, setting.max_ongoing_requests, setting.startup_s, load), now
            )
            ask_at = never if decision.again_at is None else decision.again_at
            if decision.replicas != size:
                deployment.outcome.changes.append((now, size, decision))
                size = decision.replicas
                deployment.resize(size, now)
                ask_at = min(ask_at, now + REPORT_EVERY_S)
            continue
        if event_at == ends_at:
            deployment.finish()
        elif event_at == ready_at:
            deployment.become_ready()
        else:
            deployment.arrive(upcoming.popleft())
        moved_at = event_at
        ask_at = min(ask_at, max(event_at, load.now + REPORT_EVERY_S))
    return deployment.outcome
