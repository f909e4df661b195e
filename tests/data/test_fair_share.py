"""The coordinator's pure decisions."""

import itertools
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.core.engine import NodeInfo
from sunglint.core.labels import Selector
from sunglint.data._execution.allocation import Rounding
from sunglint.data._sharing.claims import Claim, Loan
from sunglint.data._sharing.max_min import Taker, divide
from sunglint.data._sharing.policy import grants

amounts = st.integers(0, 12).map(Fraction)
takers = st.builds(
    Taker, amounts, st.frozensets(st.sampled_from("wxyz")), st.integers(1, 3).map(Fraction)
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(takers, max_size=5), st.fixed_dictionaries(dict.fromkeys("wxyz", amounts)))
def test_shares_fit_and_none_could_grow_but_at_the_cost_of_one_no_larger(takers, supply):
    shares = divide(takers, supply)
    everyone = range(len(takers))
    groups = [g for size in everyone for g in itertools.combinations(everyone, size + 1)]

    def slack(group):
        sources = {source for i in group for source in takers[i].sources}
        return sum(supply[source] for source in sources) - sum(shares[i] for i in group)

    assert all(slack(group) >= 0 for group in groups)
    levels = [share / taker.weight for share, taker in zip(shares, takers, strict=True)]
    for i, taker in enumerate(takers):
        assert 0 <= shares[i] <= taker.want
        assert shares[i] == taker.want or any(
            i in group and not slack(group) and levels[i] == max(levels[j] for j in group)
            for group in groups
        )


def node(name, cpus, alive=True, **labels):
    return NodeInfo(name, alive, "", "", {"CPU": cpus, "GPU": 2}, {}, labels)


NODES = [
    node("a", 4, zone="a"),
    node("b", 8, zone="b", disk="ssd"),
    node("c", 6),
    node("d", 9, False),
]


def claim(cpus=100, loan=None, **selector):
    return Claim((Selector.parse(selector),), {"CPU": cpus}, loan, only_borrows=loan is not None)


def ceilings(*members):
    """For each member, its ceilings on CPUs added up, or None if it has none."""
    claims = {str(i): own if isinstance(own, list) else [own] for i, own in enumerate(members)}
    return [
        sum(each["CPU"] for each in grant.ceilings.values()) if grant.ceilings else None
        for grant in grants(NODES, claims).values()
    ]


@pytest.mark.parametrize(
    ("selector", "cpus"),
    [
        ({}, 18),
        ({"zone": "a"}, 4),
        ({"zone": "!a"}, 14),
        ({"zone": "in(a,b)"}, 12),
        ({"zone": "!in(a,b)"}, 6),
        ({"zone": "!a", "disk": "ssd"}, 8),
    ],
)
def test_two_datasets_halve_the_live_nodes_that_their_selector_matches(selector, cpus):
    assert ceilings(claim(**selector), claim(**selector)) == [cpus / 2] * 2


def test_datasets_on_different_nodes_have_no_ceilings():
    assert ceilings(claim(zone="a"), claim(zone="!a")) == [None, None]


def test_a_wide_selector_leaves_a_narrow_one_its_nodes():
    assert ceilings(claim(zone="a"), claim()) == [4, 14]


def test_what_a_small_dataset_leaves_goes_to_the_other_and_it_may_take_its_half_back():
    assert ceilings(claim(1, zone="b"), claim(zone="b")) == [4, 7]
    assert ceilings(claim(0, zone="b"), claim(zone="b")) == [4, None]


def test_a_dataset_with_two_placements_on_the_same_nodes_counts_once():
    assert ceilings([claim(zone="b"), claim(disk="ssd")], claim(zone="b")) == [4, 4]


def test_a_runs_datasets_divide_its_loan_and_neighbours_divide_the_rest():
    ingest = claim(loan=Loan("run", {"a": 1, "b": 2}), zone="b")
    assert ceilings(ingest, ingest, claim(zone="b"), claim(zone="b")) == [1, 1, 3, 3]


def test_each_resource_is_divided_by_itself():
    both = Claim((Selector(),), {"CPU": 18, "GPU": 6})
    granted = grants(NODES, {"both": [both], "gpus": [both._replace(wants={"GPU": 6})]})
    assert [[*grant.ceilings.values()] for grant in granted.values()] == [[{"GPU": 3}]] * 2


@pytest.mark.parametrize(("share", "step"), [(1.5, 1), (2.25, 1), (3, 2), (4, 1)])
def test_a_share_that_is_no_whole_number_of_tasks_is_met_over_time(share, step):
    rounding, used = Rounding(), []
    for tick in range(1000):
        rounding.used = rounding.next(share, step, now=tick / 10)
        used.append(rounding.used)
    assert all(each % step == 0 for each in used)
    assert sum(used) / len(used) == pytest.approx(share, abs=0.01)


def test_a_dataset_hears_of_the_cpus_that_others_keep_on_its_nodes_and_not_of_its_own():
    claims = {
        "on a": [claim(0, zone="a")._replace(paused_cpus=4)],
        "on b": [claim(0, zone="b")._replace(paused_cpus=3)],
        "beside a": [claim(zone="a")],
        "anywhere": [claim()],
        "on c": [claim(zone="!in(a,b)"), Claim((Selector.parse({}),), {"object_store_memory": 1})],
    }
    heard = {name: grant.paused_cpus for name, grant in grants(NODES, claims).items()}
    assert heard == {"on a": 0, "on b": 0, "beside a": 4, "anywhere": 7, "on c": 0}
