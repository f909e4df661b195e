"""Placement groups on one node. `test_nodes.py` has the strategies."""

import uuid

import pytest

import sunglint as ray
from sunglint.exceptions import (
    ActorDiedError,
    ActorPlacementGroupRemoved,
    RaySystemError,
    TaskPlacementGroupRemoved,
)
from sunglint.util import (
    get_current_placement_group,
    get_placement_group,
    placement_group_table,
    remove_placement_group,
)
from sunglint.util.scheduling_strategies import PlacementGroupSchedulingStrategy

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote(num_cpus=1)
class Actor:
    def call(self, function, *args):
        return function(*args)


def within(group, remote=call, index=-1, capture=None, **options):
    strategy = PlacementGroupSchedulingStrategy(group, index, capture)
    return remote.options(scheduling_strategy=strategy, **options)


def test_a_group_holds_its_bundles_until_it_is_removed(reserve, free, eventually):
    bundles = [{"CPU": 1}, {"CPU": 2, "widget": 1}]
    group = reserve(bundles)
    assert ray.get(group.ready(), timeout=30) == group
    assert (group.bundle_specs, group.bundle_count) == (bundles, 2)
    node = ray.get_runtime_context().get_node_id()
    assert placement_group_table(group) == {
        "placement_group_id": group.id.hex(),
        "name": "",
        "bundles": dict(enumerate(bundles)),
        "bundles_to_node_id": {0: node, 1: node},
        "strategy": "PACK",
        "state": "CREATED",
    }
    free(CPU=1, widget=1)
    assert ray.cluster_resources()["CPU"] == 4
    remove_placement_group(group)
    free(CPU=4, widget=2)
    eventually(lambda: placement_group_table()[group.id.hex()]["state"] == "REMOVED")


def test_a_group_takes_all_of_its_bundles_or_none(reserve):
    first = reserve([{"CPU": 3}])
    assert first.wait()
    second = reserve([{"CPU": 1}, {"CPU": 1}])
    queued = within(second).remote(str, "ran")
    assert not second.wait(0.2)
    assert placement_group_table(second)["state"] == "PENDING"
    assert ray.get(call.remote(str, "free"), timeout=30) == "free"
    remove_placement_group(first)
    assert ray.get(queued, timeout=30) == "ran"


def test_only_work_in_the_group_can_use_its_bundles(reserve):
    group = reserve([{"CPU": 4}])
    assert group.wait()
    outside = call.remote(lambda: get_current_placement_group())
    assert ray.get(within(group).remote(lambda: get_current_placement_group())) == group
    assert ray.get(call.options(placement_group=group).remote(int), timeout=30) == 0
    assert ray.wait([outside], timeout=0.2)[0] == []
    remove_placement_group(group)
    assert ray.get(outside, timeout=30) is None


def test_a_bundle_index_confines_work_to_that_bundle(reserve, signals):
    group = reserve([{"CPU": 1}, {"CPU": 1}])
    first = within(group, index=0).remote(lambda: (signals.send("held"), signals.wait("go")))
    signals.wait("held")
    second = within(group, index=0).remote(int)
    assert ray.get([within(group, index=i).remote(int) for i in (1, -1)], timeout=30) == [0, 0]
    assert ray.wait([second], timeout=0.2)[0] == []
    signals.send("go")
    ray.get([first, second])


def test_each_bundle_has_its_own_gpu(reserve):
    group = reserve([{"CPU": 1, "GPU": 1}] * 2)
    tasks = [within(group, index=i, num_gpus=1) for i in (0, 1)]
    assert sorted(ray.get(task.remote(lambda: ray.get_gpu_ids())) for task in tasks) == [[0], [1]]


@pytest.mark.parametrize("capture", [True, False])
def test_children_stay_in_the_group_only_if_it_captures_them(reserve, capture):
    def groups_of_children():
        children = (call, call.options(scheduling_strategy="DEFAULT"))
        return ray.get([child.remote(lambda: get_current_placement_group()) for child in children])

    group = reserve([{"CPU": 1}])
    found = ray.get(within(group, capture=capture).remote(groups_of_children), timeout=30)
    assert found == [group if capture else None, None]


def test_removing_a_group_ends_its_actors_and_its_waiting_work(reserve, spawn, free):
    group = reserve([{"CPU": 1}])
    running = spawn(within(group, Actor, max_restarts=-1))
    ray.get(running.call.remote(int))
    task, call_on_pending = within(group).remote(int), spawn(within(group, Actor)).call.remote(int)
    ray.wait([task], timeout=0.1)
    remove_placement_group(group)
    with pytest.raises(TaskPlacementGroupRemoved):
        ray.get(task, timeout=30)
    with pytest.raises((ActorPlacementGroupRemoved, ActorDiedError)):
        ray.get(call_on_pending, timeout=30)
    free(CPU=4)
    with pytest.raises(ActorDiedError):
        ray.get(running.call.options(max_task_retries=-1).remote(int), timeout=30)
    with pytest.raises(TaskPlacementGroupRemoved):
        ray.get(within(group).remote(int), timeout=30)


def test_waiting_for_a_group_that_is_removed_ends(reserve):
    assert reserve([{"CPU": 4}]).wait()
    group = reserve([{"CPU": 1}])
    ready = group.ready()
    remove_placement_group(group)
    with pytest.raises(TaskPlacementGroupRemoved):
        ray.get(ready, timeout=30)
    assert not group.wait()


def test_a_named_group_is_found_from_a_task_and_its_name_is_unique(reserve):
    name = uuid.uuid4().hex
    group = reserve([{"CPU": 1}], name=name)
    assert group.wait()
    found = ray.get(call.remote(lambda: get_placement_group(name)))
    assert (found, found.bundle_specs) == (group, [{"CPU": 1}])
    with pytest.raises(RaySystemError, match=name):
        reserve([{"CPU": 1}], name=name)
    with pytest.raises(ValueError, match="absent"):
        get_placement_group("absent")


def test_work_that_fits_no_bundle_is_refused_at_the_call(reserve):
    group = reserve([{"CPU": 1}, {"CPU": 1}])
    with pytest.raises(ValueError, match="2 CPUs"):
        within(group, num_cpus=2).remote(int)
    with pytest.raises(ValueError, match="bundle_index"):
        within(group, index=2).remote(int)
