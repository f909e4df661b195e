"""What meters make of the counts that routers and replicas give them."""

import math
import random
from bisect import bisect
from types import SimpleNamespace

import pytest

import sunglint
from sunglint.serve._autoscaling import meters
from sunglint.serve._autoscaling.default_rule import DefaultRule
from sunglint.serve._autoscaling.load import DeploymentLoad
from sunglint.serve._autoscaling.reports import QUEUED, RUNNING, UNREAD
from sunglint.serve._autoscaling.series import StepSeries
from sunglint.serve._autoscaling.stats import MOST_METRICS, ReplicaSignals, usable_stats
from sunglint.serve._replay.simulation import Request, Setting, simulate
from sunglint.serve.config import AutoscalingConfig


class Clock:
    now = 0.0


@pytest.fixture
def clock(monkeypatch):
    """With no session, nothing takes a meter's readings but the test."""
    sunglint.shutdown()
    clock = Clock()
    monkeypatch.setattr(meters, "monotonic", lambda: clock.now)
    return clock


def test_ten_thousand_requests_a_second_fit_a_few_steps_with_their_peak_and_mean(clock):
    meter, exact, rng = meters.RunningMeter("app", "d", "r"), StepSeries(), random.Random(0)
    for change in range(20_000):
        clock.now = change / 20_000
        count = 90 if change == 12_345 else change % 2 + 2 * rng.randint(1, 9)
        meter.set(count)
        exact.set(clock.now, count)
    sent = StepSeries(*meter.take().counts[RUNNING])
    assert len(sent) <= 30
    assert (sent.max(0, 1), sent.at(1)) == (90, exact.at(1))
    assert sent.mean(0, 1) == pytest.approx(exact.mean(0, 1), abs=1e-5)


def test_a_report_holds_what_is_new_or_else_the_present_count(clock):
    meter = meters.RunningMeter("app", "d", "r")
    for clock.now, count in [(1, 1), (2, 2), (3, 1)]:
        meter.set(count)
    first = meter.take()
    clock.now = 9
    second = meter.take()
    assert (first.counts, first.finished) == ({RUNNING: ([1, 2, 3], [1, 2, 1])}, 1)
    assert (second.counts, second.finished) == ({RUNNING: ([9], [1])}, 0)


def test_a_replica_that_becomes_autoscaled_counts_the_calls_that_it_runs_already(clock):
    server, code = SimpleNamespace(meter=None, running=3), SimpleNamespace(has=lambda name: False)
    spec = SimpleNamespace(name="d", autoscaling_config=AutoscalingConfig())
    ReplicaSignals("app", "r", server, code).apply(spec)
    assert server.meter.take().counts == {RUNNING: ([0], [3])}


def test_a_sent_call_counts_only_while_it_is_sure_to_be_unread(clock):
    meter = meters.QueueMeter("app", "d")

    def counts_at(now):
        clock.now = now
        return meter.take().counts

    for _ in range(3):
        meter.sent()
    meter.read()
    assert counts_at(1) == {QUEUED: ([1], [0])}
    assert counts_at(2)[UNREAD] == ([1], [2])
    clock.now = 10
    meter.read(2)
    meter.sent()
    assert counts_at(11)[UNREAD] == ([9.98], [0])


class ThroughMeters:
    """Shows a rule the load of a replay as meters report it and the controller stores it."""

    def __init__(self, rule, clock):
        self._rule, self._clock = rule, clock
        self._load = DeploymentLoad(keep_s=30, now=0)
        self._meters = meters.QueueMeter("app", "d"), meters.RunningMeter("app", "d", "r")
        self._number = self._finished = 0

    def decide(self, observation, now):
        replayed, load = observation.load, self._load
        counts = replayed.ongoing_count, replayed.queued_count
        for time in sorted({at for each in counts for at in each.times if at >= load.now}):
            ongoing, queued = (each.values[bisect(each.times, time) - 1] for each in counts)
            self._clock.now = time
            self._meters[0].set(queued)
            self._meters[1].set(ongoing - queued)
        self._clock.now = load.now = now
        self._number += 1
        reports = [meter.take() for meter in self._meters]
        # The replay fills a slot in the very instant that it is freed, which no meter would see.
        reports[1].finished = len(replayed.finished_at) - self._finished
        self._finished += reports[1].finished
        load.set_replicas(frozenset("r"), observation.ready > 0, now)
        for report in reports:
            load.take(report, "process", self._number, 0, now)
        return self._rule.decide(observation._replace(load=load), now)


def test_a_replay_decides_as_it_would_through_the_meters_and_the_store(clock, monkeypatch):
    # Here every source reports at the same instant.
    monkeypatch.setattr("sunglint.serve._autoscaling.load._ALL_HEARD_S", 0)
    rng, config = random.Random(0), AutoscalingConfig(min_replicas=0, max_replicas=64)
    arrivals = [start + 15 * rng.random() for start in (5, 90, 250) for _ in range(start + 50)]
    requests = [Request(at, rng.expovariate(1)) for at in sorted(arrivals)]
    replayed, metered = (
        simulate(requests, rule, 1, Setting(startup_s=3))
        for rule in (DefaultRule(config), ThroughMeters(DefaultRule(config), clock))
    )
    assert len(replayed.sizes) > 10
    assert replayed.sizes == metered.sizes


@pytest.mark.parametrize("bad", ["7", None, math.nan, math.inf, 10**400, [1]])
def test_a_bad_custom_metric_is_named_and_the_others_are_kept(bad):
    values, problem = usable_stats({"bad": bad, "good": 2}, set())
    assert values == {"good": 2}
    assert problem.startswith("record_autoscaling_stats() gave 'bad': ")


def test_the_number_of_custom_metrics_is_limited():
    names = set()
    results = [usable_stats({str(n): n}, names) for n in range(MOST_METRICS + 1)]
    assert results[-2:] == [
        ({"99": 99}, None),
        ({}, "record_autoscaling_stats() has given more than 100 different names."),
    ]
