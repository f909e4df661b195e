"""Step series, their merges and their store, against worked examples and brute force."""

import itertools
import math
import pickle
import random

import pytest

from sunglint.serve._autoscaling.intake import Intake
from sunglint.serve._autoscaling.journal import LoadJournal
from sunglint.serve._autoscaling.load import DeploymentLoad
from sunglint.serve._autoscaling.reports import QUEUED, RUNNING, Load, Report
from sunglint.serve._autoscaling.series import StepSeries, differences
from sunglint.serve._autoscaling.store import MOST_STEPS, Store, Summary
from sunglint.serve.autoscaling_policy import TimeStampedValue, merge_windows

SEEDS = range(40)


def steps(*points):
    return StepSeries(*zip(*points, strict=True))


def merge(sources):
    """The sum at every moment, as a store builds it."""
    total = StepSeries()
    total.add(
        [time for source in sources for time in source.times],
        [change for source in sources for change in differences(source.values, 0)],
    )
    return total


def random_series(rng, end=40, most=12):
    times = sorted(rng.sample(range(end), rng.randint(1, most)))
    return StepSeries(times, [rng.randint(0, 9) for _ in times])


def brute_force_sum(sources, time):
    held = ([value for at, value in source.points() if at <= time] for source in sources)
    return sum(values[-1] for values in held if values)


def summing_store(keep_s=1000):
    return Store(keep_s, since=0, sums={"all": ["m"]})


def test_sources_add_up():
    a, b = steps((0, 3), (2, 4), (4, 5)), steps((1, 7), (3, 8), (5, 9))
    assert merge([a, b]) == steps((0, 3), (1, 10), (2, 11), (3, 12), (4, 13), (5, 14))


def test_aggregation_applies_to_the_merged_series():
    total = merge([steps((0, 2), (4, 6)), steps((1, 3), (3, 1))])
    assert [total.aggregate(each, 1, 6) for each in ("mean", "max", "min")] == [5.4, 7, 3]


def test_the_peak_of_a_sum_is_not_the_sum_of_peaks():
    total = merge([steps((0, 9), (1, 0)), steps((1, 9), (2, 0))])
    assert total.max(0, 3) == 9


def test_no_data_is_not_zero():
    for series in (StepSeries(), steps((5, 1))):
        assert [series.aggregate(each, 0, 4) for each in ("mean", "max", "min")] == [None] * 3
    assert steps((5, 1), (6, 3)).mean(0, 7) == 2


def test_the_merge_equals_brute_force_in_any_order_and_grouping():
    for rng in map(random.Random, SEEDS):
        sources = [random_series(rng) for _ in range(rng.randint(1, 6))]
        total, first = merge(sources), min(source.times[0] for source in sources)
        expected = [brute_force_sum(sources, time) for time in range(first, 45)]
        assert [total.at(time) for time in range(first, 45)] == expected
        assert total.mean(first, 45) == pytest.approx(sum(expected) / len(expected))
        assert (total.max(first, 45), total.min(first, 45)) == (max(expected), min(expected))
        rng.shuffle(sources)
        cut = rng.randint(0, len(sources))
        assert merge([merge(sources[:cut]), merge(sources[cut:])]) == total


def test_thinning_keeps_each_slots_peak_trough_and_area():
    for rng in map(random.Random, SEEDS):
        times = [0, *sorted(rng.uniform(0, 4) for _ in range(300))]
        exact = StepSeries(times, [rng.randint(0, 500) for _ in times])
        thin = StepSeries(exact.times, exact.values)
        thin.thin(1)
        assert len(thin) <= 4 * 6
        for slot in range(4):
            window = slot, slot + 1
            assert (thin.max(*window), thin.min(*window)) == (
                exact.max(*window),
                exact.min(*window),
            )
            assert thin.mean(*window) == pytest.approx(exact.mean(*window), abs=1e-5)


def test_thinned_series_sum_to_exactly_zero_when_all_are_idle():
    rng, sources = random.Random(0), []
    for _ in range(50):
        times = sorted(rng.random() for _ in range(200))
        sources.append(StepSeries(times, [*(rng.randint(0, 9) for _ in times[1:]), 0]))
        sources[-1].thin(0.1)
    assert merge(sources).at(1) == 0


def samples(*points):
    return [TimeStampedValue(*point) for point in points]


def test_windows_sum_each_sources_latest_value():
    a, b = samples((10.1, 3), (10.5, 4), (10.9, 5)), samples((10.2, 7), (10.6, 8), (10.8, 9))
    assert merge_windows([a, b], 1) == samples((10, 14))
    assert merge_windows({"a": a, "b": b}, 0.5) == samples((10, 10), (10.5, 14))
    assert merge_windows([], 1) == merge_windows([[]], 1) == []


def test_a_lone_series_is_windowed_too():
    assert merge_windows([samples((7, 1), (9, 2), (21, 3))], 5) == samples((5, 2), (20, 3))


def test_a_sample_on_a_boundary_opens_its_window():
    lone = [TimeStampedValue(tenths / 10, tenths) for tenths in range(1000)]
    assert [each.value for each in merge_windows([lone], 0.1)] == list(range(1000))


@pytest.mark.parametrize("width", [0, -1, math.nan, math.inf])
def test_a_width_must_be_positive(width):
    with pytest.raises(ValueError, match="window_s must be a positive"):
        merge_windows([], width)


def test_windows_equal_brute_force_in_any_order_and_grouping():
    for rng in map(random.Random, SEEDS):
        width = rng.randint(1, 9)
        points = [random_series(rng).points() for _ in range(rng.randint(1, 6))]
        expected = []
        for start in range(0, 40, width):
            inside = [[v for at, v in each if start <= at < start + width] for each in points]
            if any(inside):
                expected.append((start, sum(values[-1] for values in inside if values)))
        sources = [samples(*rng.sample(each, len(each))) for each in points]
        rng.shuffle(sources)
        halves = [merge_windows(half, width) for half in (sources[::2], sources[1::2])]
        assert merge_windows(sources, width) == merge_windows(halves, width) == samples(*expected)


def test_the_store_sums_late_repeated_and_shuffled_reports_from_different_clocks():
    for rng in map(random.Random, SEEDS):
        sources, writes = [random_series(rng) for _ in range(4)], []
        for name, source in enumerate(sources):
            skew = rng.randint(-10_000, 10_000)
            for first in range(0, len(source), 3):
                times = [time + skew for time in source.times[first : first + 3]]
                write = ("m", str(name)), times, source.values[first : first + 3], -skew
                writes += [write] * rng.randint(1, 2)
        rng.shuffle(writes)
        store = summing_store()
        for write in writes:
            store.write(*write)
            if rng.random() < 0.3:
                store.total("all", 45)
        total = store.total("all", 45)
        expected = [brute_force_sum(sources, time) for time in range(45)]
        assert [total.at(time) for time in range(45)] == expected


def test_a_summary_counts_only_the_keys_that_have_data():
    store = summing_store()
    store.write(("m", "a"), [0, 2], [2, 6])
    store.write(("m", "b"), [100], [1], offset=-100)
    keys = [("m", "a"), ("m", "b"), ("m", "silent")]
    assert store.summary(keys, "mean", 0, 4) == Summary(5, 2.5, 1, 4, reported=2)
    assert store.summary(keys[2:], "mean", 0, 4) is None


def test_a_dead_source_stops_counting_and_its_late_report_does_not_revive_it():
    store = summing_store()
    store.write(("m", "a"), [1], [5])
    store.write(("m", "b"), [1], [2])
    store.end(("m", "a"), 3)
    store.write(("m", "a"), [2], [9])
    assert store.total("all", 4) == steps((0, 0), (1, 7), (3, 2))
    assert store.summary([("m", "a"), ("m", "b")], "max", 0, 4) == Summary(2, 2, 2, 2, 1)


def test_the_store_stays_bounded_and_keeps_a_bursts_peak_and_the_mean():
    store, sizes = summing_store(keep_s=10), []
    for tick in range(600):
        times = [tick / 10 + step / 200 for step in range(20)]
        store.write(("m", "steady"), times, [1, 3] * 10)
        store.write(("m", f"brief {tick}"), [times[0]], [500 if tick == 550 else 0])
        store.end(("m", f"brief {tick}"), times[0] + 0.001)
        store.total("all", times[-1])
        sizes.append(len(pickle.dumps(store)) if tick % 50 == 0 else 0)
    total = store.total("all", 60)
    assert max(sizes[300:]) < 1.25 * max(sizes[:300])
    assert len(store.series(("m", "steady"), 0, 60)) <= MOST_STEPS
    assert total.max(50, 60) == 501
    assert total.mean(50, 60) == pytest.approx(2 + 500 * 0.001 / 10, abs=1e-4)


def test_a_late_report_is_placed_when_it_happened_on_any_clock():
    intake, skew = Intake("here"), 5000

    def offset(sent, delay, node="there"):
        return intake.offset(Report("r", 0, node, sent + skew, []), sent + delay)

    assert offset(0, 0.5) == -skew + 0.5
    assert offset(1, 0) == -skew
    assert offset(2, 3) == pytest.approx(-skew, abs=0.01)
    assert offset(6, 3, node="here") == 0


def test_many_reporters_are_asked_to_report_less_often():
    intake = Intake("here")
    pauses = [intake.pause_s(str(reporter), 0) for reporter in range(2000)]
    assert (pauses[0], pauses[-1], intake.pause_s("0", 60)) == (0.1, 2, 0.1)


class Feed:
    """A deployment with the ready replica "r"."""

    def __init__(self):
        self.load = DeploymentLoad(keep_s=30, now=0)
        self.load.set_replicas(frozenset("r"), True, 0)
        self.numbers = itertools.count()

    def tell(self, source, now, *points, number=None, **counts):
        series = steps(*points)
        kind = QUEUED if source == "handle" else RUNNING
        load = Load("app", "d", source, {kind: (series.times, series.values)}, **counts)
        self.load.now = now
        number = next(self.numbers) if number is None else number
        return self.load.take(load, f"process of {source}", number, 0, now)


def test_a_request_that_moves_from_a_queue_to_a_replica_counts_once():
    feed = Feed()
    assert feed.load.ongoing(10, "max") is None
    feed.tell("r", 4, (2, 1), (3, 0), finished=1)
    feed.tell("handle", 4, (1, 1), (2, 0))
    load = feed.load
    assert (load.ongoing(4, "max"), load.ongoing(4, "mean"), load.queued(4, "mean")) == (
        1,
        0.5,
        0.25,
    )


def test_a_moving_request_counts_once_while_only_its_replica_has_reported():
    feed = Feed()
    feed.tell("handle", 1, (1, 5))
    feed.tell("r", 4.1, (4, 5))
    assert (feed.load.ongoing(2, "max"), feed.load.ongoing(2, "mean")) == (5, pytest.approx(5))
    feed.tell("handle", 4.1, (4, 0))
    assert (feed.load.ongoing(2, "max"), feed.load.ongoing(2, "mean")) == (5, 5)


def test_a_new_queue_counts_at_once_and_the_calls_that_began_with_it_soon_after():
    feed = Feed()
    feed.tell("r", 4.1, (4, 5))
    feed.tell("handle", 4.1, (4, 95))
    assert feed.load.ongoing(2, "max") == 95
    feed.load.now = 4.2
    assert feed.load.ongoing(2, "max") == 100


def test_a_repeated_report_does_not_count_its_rejections_again():
    feed = Feed()
    for _ in range(2):
        feed.tell("handle", 1, (1, 3), number=7, rejected=4)
    assert (feed.load.rejected(5), feed.load.ongoing(0, "max")) == (4, 3)


def test_dead_replicas_and_processes_stop_counting():
    feed = Feed()
    feed.tell("r", 1, (1, 2))
    feed.tell("handle", 1, (1, 5))
    feed.load.set_replicas(frozenset(), False, 2)
    assert not feed.tell("r", 3, (3, 4))
    assert feed.load.ongoing(0, "max") == 5
    feed.load.forget_reporter("process of handle", 3)
    assert feed.load.ongoing(0, "max") == 0


def test_the_journal_has_a_row_for_each_second_and_none_when_idle():
    feed = Feed()
    journal = LoadJournal(feed.load)
    journal.count_replicas(1, 0)
    feed.tell("handle", 0.9, (0.5, 2), rejected=3)
    feed.tell("r", 0.9, (0.5, 1))
    feed.tell("handle", 1.9, (1.25, 0))
    feed.tell("r", 1.9, (1.75, 0), finished=3)
    assert journal.rows(3.5, last=False) == {
        "start": 0,
        "step_s": 1,
        "running": [0.5, 0.75],
        "queued": [1, 0.5],
        "peak": [3, 3],
        "replicas": [1, 1],
        "arrivals": [6, 0],
        "finished": [0, 3],
        "rejected": [3, 0],
        "service_s": pytest.approx(1.25 / 3, abs=1e-6),
    }
    assert journal.rows(9, last=False) is None
