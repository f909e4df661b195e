"""Placement by label and strategy across nodes, and nodes that come and go."""

import numpy as np
import pytest

import sunglint as ray
from sunglint.exceptions import (
    ActorDiedError,
    NodeDiedError,
    TaskUnschedulableError,
    WorkerCrashedError,
)
from sunglint.util import placement_group_table
from sunglint.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

pytestmark = pytest.mark.usefixtures("cluster")


@ray.remote
def where(first=None):
    if first:
        first()
    return ray.get_runtime_context().get_node_id()


@ray.remote(num_cpus=1)
class Resident:
    def where(self):
        return ray.get_runtime_context().get_node_id()


@pytest.fixture(autouse=True)
def _all_free(cluster, free):
    free(CPU=4)


def bundle_nodes(group):
    assert group.wait()
    return list(placement_group_table(group)["bundles_to_node_id"].values())


@pytest.mark.parametrize(
    ("selector", "zone"),
    [
        ({"zone": "a"}, "a"),
        ({"zone": "!a"}, "b"),
        ({"zone": "in(x,a)"}, "a"),
        ({"zone": "in(x, b)"}, "b"),
        ({"zone": "!in(x, a)"}, "b"),
        ({"zone": "b", "absent": "!anything"}, "b"),
    ],
)
def test_a_selector_holds_even_while_other_nodes_are_idle(cluster, selector, zone):
    refs = [where.options(label_selector=selector).remote() for _ in range(20)]
    assert set(ray.get(refs)) == {cluster.zones[zone]}


def test_a_node_can_be_selected_by_its_id_label(cluster, spawn):
    node = cluster.zones["b"]
    resident = spawn(Resident.options(label_selector={"ray.io/node-id": node}))
    assert ray.get(resident.where.remote()) == node
    labels = resident.__ray_call__.remote(lambda _: ray.get_runtime_context().get_node_labels())
    assert ray.get(labels)["zone"] == "b"


def test_fallbacks_are_tried_in_order(cluster):
    def placed(first, *others):
        fallbacks = [{"label_selector": {"zone": zone}} for zone in others]
        task = where.options(label_selector={"zone": first}, fallback_strategy=fallbacks)
        return ray.get(task.remote(), timeout=30)

    assert placed("a", "b") == cluster.zones["a"]
    assert placed("x", "y", "b", "a") == cluster.zones["b"]


def test_a_fallback_is_used_while_the_first_choice_is_busy(cluster, spawn, free):
    ray.get(spawn(Resident.options(num_cpus=2, label_selector={"zone": "a"})).where.remote())
    free(CPU=2)
    task = where.options(
        label_selector={"zone": "a"}, fallback_strategy=[{"label_selector": {"zone": "b"}}]
    )
    assert ray.get(task.remote(), timeout=30) == cluster.zones["b"]


def test_node_affinity_is_binding_unless_it_is_soft(cluster):
    def on(node, soft):
        strategy = NodeAffinitySchedulingStrategy(node, soft)
        return ray.get(where.options(scheduling_strategy=strategy).remote(), timeout=30)

    for node in cluster.zones.values():
        assert (on(node, soft=False), on(node, soft=True)) == (node, node)
    assert on(cluster.head_id, soft=True) in cluster.zones.values()
    assert on("ab" * 28, soft=True) in cluster.zones.values()
    for impossible in ("ab" * 28, cluster.head_id):
        with pytest.raises(TaskUnschedulableError):
            on(impossible, soft=False)


def test_spread_uses_every_node(cluster):
    refs = [where.options(scheduling_strategy="SPREAD").remote() for _ in range(8)]
    assert set(ray.get(refs)) == set(cluster.zones.values())


@pytest.mark.parametrize(
    ("strategy", "bundles", "nodes"),
    [
        ("PACK", 2, 1),
        ("PACK", 3, 2),
        ("STRICT_PACK", 2, 1),
        ("SPREAD", 2, 2),
        ("SPREAD", 3, 2),
        ("STRICT_SPREAD", 2, 2),
    ],
)
def test_a_strategy_decides_how_many_nodes_a_group_uses(reserve, strategy, bundles, nodes):
    assert len(set(bundle_nodes(reserve([{"CPU": 1}] * bundles, strategy)))) == nodes


def test_each_bundle_follows_its_own_selector(cluster, reserve):
    group = reserve([{"CPU": 1}] * 2, bundle_label_selector=[{"zone": "in(x, b)"}, {"zone": "!b"}])
    expected = [cluster.zones["b"], cluster.zones["a"]]
    assert bundle_nodes(group) == expected
    strategies = [PlacementGroupSchedulingStrategy(group, index) for index in (0, 1)]
    assert ray.get([where.options(scheduling_strategy=s).remote() for s in strategies]) == expected


def test_a_large_value_crosses_nodes():
    made = ray.remote(label_selector={"zone": "a"})(lambda: np.ones(500_000)).remote()
    total = ray.remote(label_selector={"zone": "b"})(lambda array: array.sum())
    assert ray.get(total.remote(made)) == 500_000


def test_work_that_fits_no_node_waits_for_one_to_join(cluster, spawn, reserve):
    wanted = {"label_selector": {"zone": "new"}}
    refs = [where.options(**wanted).remote(), spawn(Resident.options(**wanted)).where.remote()]
    packed = reserve([{"CPU": 1}] * 3, "STRICT_PACK")
    spread = reserve([{"CPU": 1}] * 3, "STRICT_SPREAD")
    assert ray.wait([*refs, packed.ready(), spread.ready()], timeout=0.3)[0] == []
    node = cluster.add_node(num_cpus=6, labels={"zone": "new"})
    assert ray.get(refs, timeout=40) == [node, node]
    assert bundle_nodes(packed) == [node] * 3
    assert set(bundle_nodes(spread)) == {node, *cluster.zones.values()}


def test_work_on_a_lost_node_moves_if_it_may_and_fails_if_not(cluster, spawn, signals, eventually):
    doomed = cluster.add_node(num_cpus=4, labels={"zone": "doomed"})
    on_doomed = {"scheduling_strategy": NodeAffinitySchedulingStrategy(doomed, soft=True)}

    def linger():
        signals.send("started")
        signals.wait("go")

    retried = where.options(**on_doomed).remote(linger)
    not_retried = where.options(max_retries=0, **on_doomed).remote(linger)
    restarted = spawn(Resident.options(max_restarts=1, max_task_retries=-1, **on_doomed))
    mortal = spawn(Resident.options(**on_doomed))
    assert ray.get([restarted.where.remote(), mortal.where.remote()]) == [doomed, doomed]
    signals.wait("started", 2)

    cluster.remove_node(doomed)
    signals.wait("started", 3)
    signals.send("go")
    survivors = ray.get([retried, restarted.where.remote()], timeout=60)
    assert set(survivors) <= set(cluster.zones.values())
    with pytest.raises((NodeDiedError, WorkerCrashedError)):
        ray.get(not_retried, timeout=60)
    with pytest.raises(ActorDiedError):
        ray.get(mortal.where.options(max_task_retries=-1).remote(), timeout=60)
    eventually(lambda: not next(n for n in ray.nodes() if n["NodeID"] == doomed)["Alive"])
    assert ray.cluster_resources()["CPU"] == 4


def test_a_draining_node_keeps_its_work_and_takes_no_more(cluster, spawn, eventually):
    from sunglint.core import session

    node = cluster.add_node(num_cpus=2, labels={"zone": "spot"})
    resident = spawn(Resident.options(label_selector={"zone": "spot"}))
    assert ray.get(resident.where.remote()) == node
    cluster.drain_node(node, deadline_s=600)
    eventually(lambda: any(n.drain_deadline for n in session.engine().nodes() if n.node_id == node))
    assert ray.get(resident.where.remote()) == node
    task = where.options(
        label_selector={"zone": "spot"}, fallback_strategy=[{"label_selector": {"zone": "a"}}]
    )
    assert ray.get(task.remote(), timeout=30) == cluster.zones["a"]
