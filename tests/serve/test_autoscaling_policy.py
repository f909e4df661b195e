"""The autoscaler's settings and its rules, on a simulated clock."""

import pickle
import random
import sys

import pytest

from sunglint.serve import autoscaling_policy
from sunglint.serve._autoscaling.config import first_size
from sunglint.serve._autoscaling.decision import Observation
from sunglint.serve._autoscaling.default_rule import DefaultRule
from sunglint.serve._autoscaling.policy import Proposals, policy_for
from sunglint.serve._autoscaling.ray_rule import RayRule
from sunglint.serve._replay.rivals import KnativeRule
from sunglint.serve._replay.simulation import Request, Setting, simulate
from sunglint.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

RAYS = {"policy_function": "ray.serve.autoscaling_policy:default_autoscaling_policy"}


class Constant:
    """A load that has been the same for as long as is known."""

    def __init__(self, ongoing, queued=0, finished_per_s=0, rejected_per_s=0, known_s=9999):
        self.known_s = lambda: known_s
        self.ongoing = lambda window_s, function: ongoing
        self.queued = lambda window_s, function: queued
        self.finished = lambda window_s: finished_per_s * window_s
        self.rejected = lambda window_s: rejected_per_s * window_s


def seeing(load, size, ready=None, startup_s=1.0):
    return Observation(size, size if ready is None else ready, 5, startup_s, load)


def rule(**settings):
    return policy_for(AutoscalingConfig(**{"max_replicas": 64} | settings))


def run(requests, startup_s=1.0, max_queued_requests=-1, **settings):
    config = AutoscalingConfig(**{"max_replicas": 64} | settings)
    setting = Setting(startup_s, 5, max_queued_requests)
    return simulate(sorted(requests), policy_for(config), first_size(config), setting)


def even(load, start, end, service_s=0.5):
    """Arrivals that keep `load` requests running."""
    count = round((end - start) * load / service_s)
    return [Request(start + each * service_s / load, service_s) for each in range(count)]


def poisson(generator, load, start, end):
    requests = []
    while (start := start + generator.expovariate(load)) < end:
        requests.append(Request(start, generator.expovariate(1)))
    return requests


def size_at(outcome, time):
    return [size for at, size in outcome.sizes if at <= time][-1]


def follow(decide, size, until):
    """Ask when told to, as an idle controller does. Gives each change, and if it came to rest."""
    now, changes = 0.0, []
    while now is not None and now < until:
        decision = decide(size, now)
        if decision.replicas != size:
            changes.append((round(now, 3), size := decision.replicas))
        now = decision.again_at
    return changes, now is None


def test_a_config_reads_as_rays_and_remembers_what_was_set():
    config = AutoscalingConfig(max_replicas=3.0, upscale_delay_s=30, aggregation_function="MAX")
    config.upscaling_factor = 2
    config = AutoscalingConfig._of(pickle.loads(pickle.dumps(config)), min_replicas=0)
    assert (config.downscale_delay_s, config.look_back_period_s) == (600, 30)
    assert config.model_dump(exclude_unset=True) == {
        "min_replicas": 0,
        "max_replicas": 3,
        "upscaling_factor": 2,
        "upscale_delay_s": 30,
        "aggregation_function": "max",
    }
    assert AutoscalingConfig(upscale_delay_s=30) != AutoscalingConfig()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_replica": 3}, "'max_replica' is not an option.*'max_replicas'"),
        ({"max_replicas": "3"}, "max_replicas must be an int, not '3'"),
        ({"max_replicas": 0}, "max_replicas must be at least 1"),
        ({"min_replicas": 2}, r"max_replicas \(1\) must be at least min_replicas \(2\)"),
        ({"initial_replicas": 2}, r"initial_replicas \(2\) must be from"),
        ({"target_ongoing_requests": 0}, "target_ongoing_requests must be more than 0"),
        ({"upscale_delay_s": float("nan")}, "upscale_delay_s must be a number from 0"),
        ({"aggregation_function": "median"}, "aggregation_function must be .*'median'"),
        ({"policy": "a:b"}, "policy must be an AutoscalingPolicy or a dict"),
        ({"policy": {"function": "a:b"}}, "'function' is not an option"),
        ({"policy": {"policy_kwargs": {"a": {1}}}}, "policy_kwargs must hold only what JSON"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AutoscalingConfig(**settings)


def test_a_policy_travels_without_its_module(tmp_path, monkeypatch):
    (tmp_path / "my_policy.py").write_text("def seven(context):\n    return 7, {}\n")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        sent = pickle.dumps(AutoscalingPolicy(policy_function="my_policy:seven"))
    del sys.modules["my_policy"]
    assert pickle.loads(sent).get_policy()(None) == (7, {})


def test_rays_rule_is_chosen_by_its_path_or_its_function():
    function = autoscaling_policy.default_autoscaling_policy
    chosen = [rule(), rule(policy=RAYS), rule(policy={"policy_function": function})]
    assert list(map(type, chosen)) == [DefaultRule, RayRule, RayRule]
    context = AutoscalingContext(
        *(None, "d", "a", 2, 2, [], lambda: 9.0, 4.0, None, None, 1, 9, {}, None, None, 0.0),
        AutoscalingConfig(),
    )
    assert (function(context), context.total_running_requests) == ((4.5, {}), 5.0)


def test_rays_rule_waits_thirty_seconds_to_grow_and_ten_minutes_to_shrink():
    policy = rule(policy=RAYS, min_replicas=0)
    busy = follow(lambda size, now: policy.decide(seeing(Constant(9), size), now), 1, 60)
    idle = follow(lambda size, now: policy.decide(seeing(Constant(0), size), now), 5, 9999)
    assert (busy, idle) == (([(30, 5)], False), ([(600, 1), (1200.5, 0)], True))


def test_a_burst_is_met_at_once_and_its_new_level_is_kept():
    outcome = run(even(1, 0, 60) + even(9.5, 60, 180))
    assert size_at(outcome, 59) == 1
    assert size_at(outcome, 62) >= 4
    assert size_at(outcome, 179) == 5
    assert min(size for at, size in outcome.sizes if at > 62) == 5


@pytest.mark.parametrize("service_s", [0.01, 0.3])
@pytest.mark.parametrize("start", [0, 1, 2, 4, 8, 30])
def test_a_burst_is_met_however_soon_after_the_deploy_it_comes(start, service_s):
    outcome = run([Request(start, 9)] * 5 + even(5, start, start + 4, service_s), max_replicas=4)
    assert size_at(outcome, start + 2) == 4


def test_a_decision_gives_its_reason_and_its_inputs():
    decision = rule().decide(seeing(Constant(11.4, known_s=2), 2), 1)
    assert decision[:2] == (6, "11.4 ongoing over the last 2 s, target 2")
    assert (decision.inputs["ongoing"], decision.inputs["need"]) == (11.4, 5.7)
    capped = rule(max_replicas=4).decide(seeing(Constant(11.4), 2), 0)
    assert capped[:2] == (4, "11.4 ongoing over the last 15 s, target 2; max_replicas is 4")


@pytest.mark.parametrize("settings", [{}, {"look_back_period_s": 9}, {"policy": RAYS}])
def test_a_reason_claims_no_more_seconds_than_are_known(settings):
    decision = rule(**settings).decide(seeing(Constant(9, known_s=0.73), 2), 0)
    assert ("over the last 0.7 s" in decision.reason, decision.inputs["window_s"]) == (True, 0.7)


def test_a_redeployed_rule_takes_the_service_time_from_all_that_is_known():
    decision = rule().decide(seeing(Constant(4, finished_per_s=8), 2), 0)
    assert decision.inputs["service_s"] == 0.5


@pytest.mark.parametrize(
    ("settings", "woken"),
    [({}, 20), ({"upscale_delay_s": 60, "look_back_period_s": 5}, 20), ({"policy": RAYS}, 1)],
)
def test_a_wake_up_is_sized_from_the_backlog(settings, woken):
    outcome = run([Request(100, 0.3)] * 100, min_replicas=0, **settings)
    assert outcome.sizes[1][1] == woken
    assert outcome.sizes[1][0] <= 100.1


def test_a_backlog_that_will_be_gone_before_a_replica_starts_asks_for_fewer():
    def size(startup_s):
        observation = seeing(Constant(1005, 1000, finished_per_s=10), 1, startup_s=startup_s)
        return rule().decide(observation, 0).replicas

    assert [size(2), size(20), size(200)] == [51, 6, 5]


def test_a_handler_that_blocks_its_loop_still_grows():
    assert rule().decide(seeing(Constant(10, 9, finished_per_s=30), 1), 0).replicas == 5


def test_rejected_requests_count_as_demand():
    requests = even(39, 0, 60)
    ours = run(requests, max_queued_requests=1)
    assert size_at(ours, 4) >= 18
    assert any("rejected" in decision.reason for _, _, decision in ours.changes)
    assert size_at(run(requests, max_queued_requests=1, policy=RAYS), 40) == 3


def test_slots_are_kept_for_the_next_burst_for_longer_when_replicas_start_slowly():
    requests = [*even(39, 100, 130), Request(600, 0.5)]
    quick, slow = run(requests, 1, initial_replicas=20), run(requests, 20, initial_replicas=20)
    assert [size_at(quick, at) for at in (165, 230)] == [10, 1]
    assert [size_at(slow, at) for at in (230, 400)] == [10, 1]


def test_steady_random_traffic_hardly_changes_the_size():
    requests = poisson(random.Random(1), 20, 0, 600)
    config = AutoscalingConfig(max_replicas=64)
    knative = simulate(requests, KnativeRule(config), 10, Setting(1))
    ours = run(requests, initial_replicas=10)
    assert len(ours.changes) <= len(knative.changes) / 2
    assert ours.replica_seconds <= 1.1 * knative.replica_seconds


@pytest.mark.parametrize("settings", [{}, {"policy": RAYS}, {"downscale_delay_s": 0}])
def test_without_data_nothing_changes(settings):
    policy = rule(**settings)
    decisions = [policy.decide(seeing(Constant(None), 7), now) for now in (0, 9999)]
    assert [(each.replicas, each.again_at) for each in decisions] == [(7, None)] * 2


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({}, [(43, 1), (83, 0)]),
        ({"min_replicas": 2}, [(43, 2)]),
        ({"downscale_to_zero_delay_s": 3}, [(43, 1), (46.5, 0)]),
        ({"downscale_delay_s": 5}, [(5, 1), (10.5, 0)]),
        ({"downscaling_factor": 0.5, "min_replicas": 2}, [(43, 4), (53, 2)]),
    ],
)
def test_an_idle_deployment_shrinks_and_then_asks_for_nothing(settings, changes):
    policy = rule(**{"min_replicas": 0} | settings)
    seen = follow(lambda size, now: policy.decide(seeing(Constant(0), size), now), 8, 9999)
    assert seen == (changes, True)


def test_an_upscale_delay_lets_a_shorter_burst_pass():
    short = run([*even(4.9, 60, 63), Request(99, 1)], upscale_delay_s=10)
    long = run(even(4.9, 60, 99), upscale_delay_s=10)
    assert short.changes == []
    assert 70 < long.changes[0][0] < 73


@pytest.mark.parametrize("seed", range(12))
def test_with_every_setting_given_the_default_rule_is_rays(seed):
    generator = random.Random(seed)
    settings = {
        "upscale_delay_s": generator.choice([0, 1, 7]),
        "downscale_delay_s": generator.choice([0, 3, 20]),
        "look_back_period_s": generator.choice([2, 11]),
        "upscaling_factor": generator.choice([0.3, 1, 2]),
        "downscaling_factor": generator.choice([0.3, 1]),
        "aggregation_function": generator.choice(["mean", "max", "min"]),
    }
    ours, rays = rule(**settings), rule(policy=RAYS, **settings)
    size, ready, sizes = 1, 1, set()
    for step in range(600):
        if step % 30 == 0:
            load = Constant(generator.uniform(0, 40))
        observation = seeing(load, size, ready)
        size = rays.decide(observation, step).replicas
        assert ours.decide(observation, step).replicas == size
        ready = min(size, ready + 1)
        sizes.add(size)
    assert len(sizes) > 3


def test_a_custom_policys_answers_get_factors_delays_and_bounds():
    def changes(proposed, size, **settings):
        proposals = Proposals(AutoscalingConfig(max_replicas=9, **settings))
        return follow(
            lambda size, now: proposals.decide(seeing(Constant(1), size), now, proposed), size, 99
        )[0]

    assert changes(50, 1) == [(0, 9)]
    assert changes(7, 1, upscale_delay_s=4, upscaling_factor=0.5) == [*((4, 4), (8.5, 6), (13, 7))]
    assert changes(0, 5, downscale_delay_s=2) == [(2, 1)]
    assert changes(None, 5) == []
    assert changes(None, 0, min_replicas=0) == changes(0, 0, min_replicas=0)[:1] == [(0, 1)]


@pytest.mark.parametrize(
    ("proposed", "settings", "changes"),
    [
        (19, {}, [(11, 19)]),
        (0, {}, [(11, 1), (51, 0)]),
        (0, {"downscale_delay_s": 0}, [(0, 1), (0.5, 0)]),
    ],
)
def test_a_custom_policy_gets_the_very_size_that_it_keeps_asking_for(proposed, settings, changes):
    proposals = Proposals(AutoscalingConfig(min_replicas=0, max_replicas=20, **settings))
    seen = follow(
        lambda size, now: proposals.decide(seeing(Constant(0), size), now, proposed), 20, 999
    )
    assert seen == (changes, True)
