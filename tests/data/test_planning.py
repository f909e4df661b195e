"""The pure decisions: dividing resources, dealing rows and placing work."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sunglint.core.labels import Selector
from sunglint.data import ActorPoolStrategy, TaskPoolStrategy
from sunglint.data._execution.allocation import Allowance, Capacity, Demand, allocate
from sunglint.data._plan.compute import Request
from sunglint.data._sources.files import group_evenly

quick = settings(max_examples=100, deadline=None, derandomize=True)

READ = Demand("Read", TaskPoolStrategy(), Request())
TWO_CPUS = Capacity({"CPU": 2}, free_cpus=2)


def pool(name="Pool", options=None, **sizes):
    return Demand(name, ActorPoolStrategy(**sizes), Request(options or {}))


def test_a_read_borrows_from_a_pool_that_holds_every_cpu():
    assert allocate([READ, pool(size=2)], TWO_CPUS) == ([(2, True), (2, False)], 2)


def test_a_read_does_not_borrow_while_a_cpu_is_left():
    assert not any(a.borrows for a in allocate([READ, pool(size=1)], TWO_CPUS).allowances)


def test_a_task_that_no_machine_could_run_does_not_get_by_on_borrowing():
    huge = Demand("Huge", TaskPoolStrategy(), Request({"num_cpus": 8}))
    assert not allocate([pool(size=2), huge], TWO_CPUS).allowances[1].borrows


def test_ingest_runs_no_more_than_its_consumer_has_lent():
    lent = Capacity({"CPU": 16}, free_cpus=0, lent_cpus=2)
    assert allocate([READ], lent) == ([Allowance(2, True)], 2)


def test_ingest_takes_the_idle_cpus_where_they_outnumber_the_lent_ones():
    roomy = Capacity({"CPU": 16}, free_cpus=14, lent_cpus=2)
    assert allocate([READ, pool(size=2)], roomy) == ([Allowance(14, False), Allowance(2, True)], 14)


def test_ingest_does_not_believe_that_its_consumers_cpus_are_free():
    stale = Capacity({"CPU": 4}, free_cpus=4, lent_cpus=2)
    assert allocate([READ], stale) == ([Allowance(2, True)], 2)


def test_a_cpu_limit_caps_the_tasks_in_flight():
    assert allocate([READ], Capacity({"CPU": 8}, 8, {"CPU": 3})) == ([Allowance(3, False)], 3)


def test_a_gpu_that_does_not_exist_is_not_blamed_on_other_operators():
    with pytest.raises(ValueError, match=r"0 GPUs\. Ask for less\. None of its nodes has any"):
        allocate([pool("A", {"num_gpus": 1})], Capacity({"CPU": 8}, 8, {}))


def test_pools_that_cannot_each_have_a_gpu_are_refused_by_name():
    pools = [pool(name, {"num_gpus": 1}) for name in "AB"]
    with pytest.raises(ValueError, match=r"A and B would need 2 GPUs at once.*may use 1 GPU"):
        allocate(pools, Capacity({"CPU": 2, "GPU": 1}, 2))


@quick
@given(st.integers(1, 6), st.lists(st.none() | st.integers(1, 8), min_size=1, max_size=4))
def test_every_operator_can_run_while_all_pools_are_full(cpus, pool_sizes):
    pools = [pool(size=size) for size in pool_sizes]
    read, *given_to_pools = allocate([READ, *pools], Capacity({"CPU": cpus}, cpus)).allowances
    held = sum(each.size for each in given_to_pools if not each.borrows)
    assert held + (not read.borrows) <= cpus
    assert all(
        1 <= a.size <= p.compute.max_size for a, p in zip(given_to_pools, pools, strict=True)
    )


@quick
@given(st.lists(st.integers(0, 100), min_size=1, max_size=20), st.integers(1, 25))
def test_files_are_grouped_in_order_into_as_many_tasks_as_were_asked_for(sizes, count):
    files = list(range(len(sizes)))
    groups = group_evenly(files, sizes, count)
    assert [file for group in groups for file in group] == files
    assert len(groups) == min(count, len(files))
    assert all(groups)


def test_files_of_one_size_are_grouped_evenly():
    assert [len(group) for group in group_evenly(range(20), [7] * 20, 4)] == [5, 5, 5, 5]


selectors = st.sampled_from(["a", "b", "!a", "!b", "in(a,b)", "in(b,c)", "!in(a,b)"])


@quick
@given(selectors, selectors)
def test_an_operator_can_only_narrow_its_datasets_selector(outer, inner):
    nodes = [{}, *({"zone": zone} for zone in "abcd")]
    both = [Selector.parse({"zone": each}) for each in (outer, inner)]
    expected = [node for node in nodes if all(selector.matches(node) for selector in both)]
    if expected:
        narrowed = both[0].narrowed(both[1], "Map", "its dataset")
        assert list(filter(narrowed.matches, nodes)) == expected
    else:
        with pytest.raises(ValueError, match=r"Map asks for zone=.* is bound to zone="):
            both[0].narrowed(both[1], "Map", "its dataset")
