"""`cluster_utils.Cluster` divides one machine into nodes."""

import os
import time

import psutil
import pytest

import sunglint as ray
from sunglint.cluster_utils import Cluster
from sunglint.core import session
from sunglint.exceptions import ActorDiedError, NodeDiedError, RayError
from sunglint.util import placement_group, placement_group_table


@ray.remote
def where():
    return ray.get_runtime_context().get_node_id()


@ray.remote(num_cpus=1)
class Resident:
    def call(self, function):
        return function()


@pytest.fixture
def nodes():
    """A connected Cluster whose head has one CPU."""
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1})
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def test_the_first_node_added_is_the_head_and_shutdown_leaves_nothing(eventually, running):
    before = set(psutil.Process().children(recursive=True))
    cluster = Cluster()
    head = cluster.add_node(num_cpus=1)
    other = cluster.add_node(num_cpus=2, resources={"disk": 1}, labels={"zone": "b"})
    cluster.wait_for_nodes()
    with ray.init(address=cluster.address):
        assert ray.get_runtime_context().get_node_id() == head.node_id
        assert ray.cluster_resources()["CPU"] == 3
        assert ray.get(where.options(resources={"disk": 1}).remote()) == other.node_id
    with ray.init(address=cluster.address):
        assert len(ray.nodes()) == 2
    processes = set(psutil.Process().children(recursive=True)) - before
    cluster.shutdown()
    assert processes
    assert not running(processes)


def test_work_that_no_node_fits_warns_once_and_waits(nodes, stderr, eventually):
    refs = [where.options(num_cpus=64).remote() for _ in range(10)]
    warning = eventually(lambda: "64 CPUs" in stderr() and stderr(), timeout=10)
    assert "where" in warning
    assert "1 CPU" in warning
    refs.append(where.options(num_cpus=64).remote())
    assert ray.wait(refs, timeout=0.5)[0] == []
    node = nodes.add_node(num_cpus=64)
    assert set(ray.get(refs, timeout=30)) == {node.node_id}
    assert stderr() == warning


def test_the_state_api_shows_why_work_waits(nodes, eventually):
    from sunglint.util.state import list_tasks

    ref = where.options(label_selector={"zone": "mars"}).remote()
    [task] = eventually(lambda: list_tasks(detail=True))
    assert (task.task_id, task.state) == (ref.task_id().hex(), "PENDING_NODE_ASSIGNMENT")
    eventually(lambda: "mars" in (list_tasks(detail=True)[0].pending_reason or ""))


def test_two_gpu_pools_get_different_devices(nodes):
    for pool in ("train", "serve"):
        nodes.add_node(num_cpus=1, num_gpus=2, labels={"pool": pool})
    actors = [
        Resident.options(num_gpus=2, label_selector={"pool": pool}).remote()
        for pool in ("train", "serve")
    ]
    train, serve = ray.get([actor.call.remote(lambda: ray.get_gpu_ids()) for actor in actors])
    assert sorted(train + serve) == [0, 1, 2, 3]


def test_removing_a_node_kills_its_processes_and_names_it(nodes, running, eventually, tmp_path):
    node = nodes.add_node(num_cpus=2, labels={"zone": "b"})
    there = {"label_selector": {"zone": "b"}}
    actor = Resident.options(**there).remote()
    process = psutil.Process(ray.get(actor.call.remote(lambda: os.getpid())))
    started = tmp_path / "started"
    task = ray.remote(max_retries=0, **there)(lambda: (started.touch(), time.sleep(60))).remote()
    eventually(started.exists)
    nodes.remove_node(node)
    with pytest.raises(NodeDiedError, match=node.node_id[:8]):
        ray.get(task, timeout=30)
    with pytest.raises(ActorDiedError, match="node"):
        ray.get(actor.call.remote(int), timeout=30)
    eventually(lambda: not running([process]))


def test_pinned_work_waits_for_a_matching_node_rather_than_escape(nodes, eventually, tmp_path):
    first = nodes.add_node(num_cpus=1, labels={"zone": "b"})
    started = tmp_path / "started"

    @ray.remote(label_selector={"zone": "b"})
    def pinned():
        if not started.exists():
            started.touch()
            time.sleep(60)
        return ray.get_runtime_context().get_node_id()

    ref = pinned.remote()
    eventually(started.exists)
    nodes.remove_node(first)
    assert ray.wait([ref], timeout=0.3)[0] == []
    second = nodes.add_node(num_cpus=1, labels={"zone": "b"})
    assert ray.get(ref, timeout=30) == second.node_id


def test_a_group_replaces_only_the_bundle_that_it_lost(nodes, eventually):
    lost = nodes.add_node(num_cpus=1)
    group = placement_group([{"CPU": 1}] * 2, "STRICT_SPREAD")
    assert group.wait()
    before = placement_group_table(group)["bundles_to_node_id"]
    nodes.remove_node(lost)
    eventually(lambda: placement_group_table(group)["state"] == "RESCHEDULING")
    new = nodes.add_node(num_cpus=1)
    eventually(lambda: placement_group_table(group)["state"] == "CREATED")
    expected = {i: new.node_id if node == lost.node_id else node for i, node in before.items()}
    assert placement_group_table(group)["bundles_to_node_id"] == expected


def test_a_drained_node_announces_it_and_goes_at_its_deadline(nodes):
    node = nodes.add_node(num_cpus=1, labels={"zone": "spot"})
    actor = Resident.options(label_selector={"zone": "spot"}).remote()
    ray.get(actor.call.remote(int))
    changed, sleeping = session.engine().nodes_changed(), actor.call.remote(lambda: time.sleep(60))
    ray.nodes()
    nodes.drain_node(node, deadline_s=0.3)
    ray.get(changed, timeout=30)
    with pytest.raises(ActorDiedError) as caught:
        ray.get(sleeping, timeout=30)
    assert caught.value.preempted
    assert [each["Alive"] for each in ray.nodes()] == [True, False]


def test_a_bad_node_is_refused_by_name(nodes):
    with pytest.raises(ValueError, match="-bad"):
        nodes.add_node(labels={"zone": "-bad"})
    with pytest.raises((TypeError, ValueError), match="num_cpu"):
        nodes.add_node(num_cpu=1)
    with pytest.raises((ValueError, RayError), match="head"):
        nodes.remove_node(nodes.head_node)
    assert len(ray.nodes()) == 1
