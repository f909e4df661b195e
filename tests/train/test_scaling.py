"""The size of a group, and the notice of a preemption, as functions of the nodes."""

import itertools
import pickle
import random
from collections import Counter

import pytest

from sunglint.core import pickling
from sunglint.core.engine import NodeInfo
from sunglint.core.labels import NODE_ID, Selector
from sunglint.train import PreemptionError, PreemptionInfo, ScalingConfig
from sunglint.train._scaling.policy import NoopDecision, ScalingPolicy
from sunglint.train._scaling.preemption import UNKNOWN_NOTICE_S, last_moment, notice

STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")


def node(name, total=2, free=None, resource="CPU", alive=True, drain=None, zone="a"):
    amounts = {resource: total}, {resource: total if free is None else free}
    return NodeInfo(name, alive, "", "", *amounts, {"zone": zone, NODE_ID: name}, drain)


def policy(num_workers=(2, 8), **settings):
    return ScalingPolicy(ScalingConfig(num_workers=num_workers, **settings))


@pytest.mark.parametrize(
    ("nodes", "held", "size"),
    [
        ([node("a"), node("b", 3)], [], 5),
        ([node("a", 100)], [], 8),
        ([node("a", 1)], [], 2),
        ([], [], 2),
        ([node("a", 3), node("b", alive=False), node("c", drain=0.0)], ["b", "c"], 3),
        ([node("a", 6, free=3)], [], 3),
        ([node("a", 6, free=3)], ["a", "a"], 5),
        ([node("a", 3, free=3)], ["a", "a"], 3),
    ],
)
def test_a_group_starts_with_what_is_free_or_its_own_within_its_range(nodes, held, size):
    assert policy().first_size(nodes, held) == size


def test_a_range_from_zero_still_needs_one_worker():
    assert policy((0, 3)).first_size([]) == 1


def test_fractions_add_up_exactly_and_never_span_two_gpus():
    tenths = policy((1, 99), resources_per_worker={"CPU": 0.1})
    assert tenths.room([node("a", 1)]) == 10
    shares = policy((1, 99), use_gpu=True, resources_per_worker={"GPU": 0.6})
    assert shares.room([node("a", 2, resource="GPU")]) == 2


def test_a_running_group_is_replaced_only_by_a_larger_one():
    full, held = node("a", free=0), ["a", "a"]
    assert policy().reconsider(2, [full], held) == NoopDecision()
    assert policy().reconsider(2, [node("a", drain=1.0), node("b", 1)], held) == NoopDecision()
    assert policy((1, 2)).reconsider(2, [full, node("b")], held) == NoopDecision()
    grown = policy().reconsider(2, [full, node("b")], held)
    assert (grown.num_workers, grown.resources_per_worker) == (4, {"CPU": 1})


def seatings(nodes, selectors, strategy):
    """Every way to give each selector a node, by trying them all."""
    for chosen in itertools.product(nodes, repeat=len(selectors)):
        used = Counter(each.node_id for each in chosen)
        if (
            all(Selector.parse(s).matches(n.labels) for s, n in zip(selectors, chosen, strict=True))
            and all(used[each.node_id] <= each.available["CPU"] for each in nodes)
            and (strategy != "STRICT_PACK" or len(used) <= 1)
            and (strategy != "STRICT_SPREAD" or len(used) == len(chosen))
        ):
            yield [each.node_id for each in chosen]


def random_cases():
    for seed in range(300):
        rng = random.Random(seed)
        nodes = [node(f"n{i}", rng.randint(0, 3), zone=rng.choice("abc")) for i in range(3)]
        kinds = [{}, {"zone": "a"}, {"zone": "!a"}, {"zone": "in(a,b)"}, {NODE_ID: "!n0"}]
        selectors = rng.choices(rng.sample(kinds, rng.randint(1, 3)), k=4)
        strategy = rng.choice(STRATEGIES)
        made = policy((1, 4), label_selector=selectors, placement_strategy=strategy)
        yield made, nodes, selectors, strategy


def test_the_room_is_the_most_ranks_that_any_seating_holds():
    for made, nodes, selectors, strategy in random_cases():
        most = max(n for n in range(5) if list(seatings(nodes, selectors[:n], strategy)))
        assert made.room(nodes) == most, (nodes, selectors, strategy)


def test_one_more_worker_is_sought_on_just_the_nodes_where_it_could_join_the_group():
    for made, nodes, selectors, strategy in random_cases():
        larger = list(seatings(nodes, selectors[:3], strategy))
        for held in seatings(nodes, selectors[:2], strategy):
            shape = made.one_more(nodes, held)
            sought = list(seatings(nodes, shape.selectors, "PACK")) if shape else []
            assert sought == [each[2:] for each in larger if each[:2] == held]


def test_a_notice_names_the_groups_draining_nodes_and_the_first_deadline():
    nodes = [node("a"), node("b", drain=20.0), node("c", drain=10.0), node("other", drain=1.0)]
    assert notice(None, nodes, ["a", "a"]) is None
    info = notice(None, nodes, ["c", "a", "b", "c"])
    assert info == PreemptionInfo(10_000, {"c": [0, 3], "b": [2]})
    assert (info.preempted_node_ids, info.preempted_ranks) == (["b", "c"], [0, 2, 3])
    assert last_moment(info, noticed_at=5, grace_s=2) == 12


def test_a_notice_outlasts_its_node():
    known = PreemptionInfo(10_000, {"a": [0]})
    later = notice(known, [node("a", alive=False), node("b", drain=20.0)], ["a", "b"])
    assert later == PreemptionInfo(10_000, {"a": [0], "b": [1]})


def test_a_drain_with_no_deadline_is_given_one():
    info = notice(None, [node("a", drain=0.0)], ["a"])
    assert info.deadline_ms is None
    assert last_moment(info, noticed_at=5, grace_s=2) == 7 + UNKNOWN_NOTICE_S


@pytest.mark.parametrize("dumps", [pickle.dumps, pickling.dumps])
def test_a_preemption_error_can_cross_processes(dumps):
    error = PreemptionError(PreemptionInfo(1, {"a": [0]}), True)
    copy = pickle.loads(dumps(error))
    assert (str(copy), vars(copy)) == (str(error), vars(error))
