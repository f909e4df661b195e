"""Running datasets share their nodes."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import sunglint
from sunglint import data
from sunglint.core import session as core_session
from sunglint.core.engine import NodeRequest
from sunglint.core.labels import Selector
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._sharing import coordinator, membership, policy
from sunglint.data._sharing.claims import Loan

ROWS = 2000


@pytest.fixture(autouse=True)
def _join_at_once(monkeypatch):
    monkeypatch.setattr(membership, "JOIN_AFTER_S", 0.01)


def in_zone(dataset, zone):
    dataset.context.execution_options.label_selector = {"zone": zone}
    return dataset


def endless(zone):
    return in_zone(data.range(ROWS, override_num_blocks=ROWS), zone)


def define_work():
    """Defined in a function, to reach workers by value."""

    def nap(batch):
        time.sleep(0.05)
        return {"node": [sunglint.get_runtime_context().get_node_id()], "pid": [os.getpid()]}

    class Nap:
        def __call__(self, batch):
            return nap(batch)

    return nap, Nap


nap, Nap = define_work()


class Reader:
    """Reads a dataset on a thread, until the `with` ends."""

    def __init__(self, dataset):
        self.rows = []
        self._dataset = dataset
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._read)

    def _read(self):
        for row in self._dataset.iter_rows():
            self.rows.append(row)
            if self._stop.is_set():
                return

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        self._thread.join()

    @property
    def operator(self):
        """The last operator's figures."""
        return self._dataset._last_run[0]().operators[-1] if self.rows else None

    def runs(self, tasks):
        return self.operator and self.operator.tasks_in_flight == tasks

    def has(self, actors):
        return self.operator and self.operator.actors == actors


def cpus_claimed():
    """By each member that wants any."""
    try:
        actor = sunglint.get_actor(coordinator.NAME, coordinator.NAMESPACE)
        members = sunglint.get(actor.claims.remote()).values()
    except (ValueError, sunglint.exceptions.RayActorError):
        return None
    return sorted(filter(None, (sum(c.wants.get("CPU", 0) for c in own) for own in members)))


def test_a_share_is_taken_back_from_a_killed_process_and_outlives_the_coordinator(
    cluster, eventually
):
    @sunglint.remote(num_cpus=0)
    class Neighbour:
        def read(self, dataset):
            for _ in dataset.iter_rows():
                pass

    with Reader(endless("a").map_batches(nap)) as reader:
        neighbour = Neighbour.remote()
        reading = neighbour.read.remote(endless("a").map_batches(nap))
        eventually(lambda: cpus_claimed() == [2, 2] and reader.runs(1), timeout=60)

        sunglint.kill(sunglint.get_actor(coordinator.NAME, coordinator.NAMESPACE))
        read = len(reader.rows)
        eventually(lambda: len(reader.rows) > read + 5)
        eventually(lambda: cpus_claimed() == [2, 2] and reader.runs(1), timeout=60)

        sunglint.kill(neighbour)
        with pytest.raises(sunglint.exceptions.RayActorError):
            sunglint.get(reading)
        eventually(lambda: cpus_claimed() == [2] and reader.runs(4))
    eventually(lambda: cpus_claimed() == [])


only_embedded = pytest.mark.parametrize("engine", ["embedded"], indirect=True, scope="session")


@only_embedded
def test_a_pool_shrinks_for_a_neighbour_and_grows_back(cluster, eventually):
    with Reader(endless("a").map_batches(Nap, concurrency=2, batch_size=1)) as pool:
        eventually(lambda: pool.has(2))
        with Reader(endless("a").map_batches(nap)) as tasks:
            eventually(lambda: pool.has(1) and tasks.runs(1))
        eventually(lambda: pool.has(2))


@only_embedded
def test_a_paused_reader_leaves_its_share_to_the_others(cluster, eventually):
    paused = iter(endless("a").map_batches(nap).iter_rows())
    with Reader(endless("a").map_batches(nap)) as reader:
        eventually(lambda: next(paused) and cpus_claimed() == [2, 2] and reader.runs(1))
        eventually(lambda: cpus_claimed() == [2] and reader.runs(4))


@only_embedded
def test_a_paused_pool_makes_room_for_a_dataset_in_another_process(cluster, eventually):
    paused = iter(endless("a").map_batches(Nap, concurrency=2, batch_size=1).iter_rows())
    pids = set()
    eventually(lambda: pids.add(next(paused)["pid"]) or len(pids) == 2)
    count = sunglint.remote(lambda rows: len(rows.take_all())).options(num_cpus=0)
    other = in_zone(data.range(3, override_num_blocks=3), "a").map_batches(nap)
    assert sunglint.get(count.remote(other), timeout=60) == 3
    assert len([next(paused) for _ in range(30)]) == 30


@only_embedded
def test_a_running_dataset_follows_nodes_as_they_come_and_go(cluster, eventually):
    with Reader(endless("a").map_batches(nap)) as reader:
        eventually(lambda: reader.runs(4))
        added = cluster.add_node(num_cpus=1, labels={"zone": "a"})
        eventually(lambda: reader.runs(6) and any(row["node"] == added for row in reader.rows))
        cluster.remove_node(added)
        read = len(reader.rows)
        eventually(lambda: reader.runs(4) and len(reader.rows) > read + 10)


@only_embedded
def test_an_operator_is_budgeted_on_its_own_nodes_and_borrows_only_there(cluster):
    loan = Loan("run", {cluster.zones["b"]: 1})
    submitter = Submitter(data.DataContext.get_current(), loan)
    capacities = [
        submitter.subcluster_of("Map", Request({"label_selector": selector})).capacity
        for selector in ({}, {"zone": "a"}, {"zone": "!a"})
    ]
    assert [(each.total["CPU"], each.lent_cpus) for each in capacities] == [(4, 1), (2, 0), (2, 1)]


@only_embedded
def test_subclusters_with_no_store_of_their_own_divide_the_common_one(cluster, eventually):
    store = sunglint.cluster_resources()["object_store_memory"]
    assert Submitter(endless("a").context).memory_budget == int(store / 2)

    def store_ceilings():
        actor = coordinator.find_or_start(core_session.engine())
        grants = policy.grants(core_session.engine().nodes(), sunglint.get(actor.claims.remote()))
        ceilings = [each for grant in grants.values() for each in grant.ceilings.values()]
        return ceilings == [{"object_store_memory": store / 2}] * 2

    with Reader(endless("a").map_batches(nap)), Reader(endless("b").map_batches(nap)):
        eventually(store_ceilings)


@only_embedded
def test_datasets_inside_the_tasks_and_actors_of_datasets_that_share_all_finish(cluster):
    def total(batch):
        inner = data.range(4, override_num_blocks=4).map_batches(nap)
        return {"rows": [len(inner.take_all())]}

    class Total:
        def __call__(self, batch):
            return total(batch)

    outer = in_zone(data.range(3, override_num_blocks=3), "a")
    datasets = [outer.map_batches(total), outer.map_batches(Total, concurrency=2, batch_size=1)]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(data.Dataset.take_all, datasets)) == [[{"rows": 4}] * 3] * 2


@only_embedded
def test_reads_go_on_when_the_pools_of_two_processes_hold_every_cpu(cluster):
    count = sunglint.remote(lambda rows: len(rows.take_all())).options(num_cpus=0)
    rows = in_zone(data.range(12, override_num_blocks=12), "a").map_batches(nap, memory=1)
    pooled = rows.map_batches(Nap, concurrency=1, batch_size=1)
    assert sunglint.get([count.remote(pooled), count.remote(pooled)], timeout=60) == [12, 12]


def test_a_brief_dataset_starts_no_coordinator(session, monkeypatch):
    monkeypatch.setattr(membership, "JOIN_AFTER_S", 600)
    assert data.range(10).map_batches(lambda batch: batch).sum("id") == 45
    assert core_session.engine().named_actors() == []


@pytest.mark.ray
@pytest.mark.parametrize("engine", ["ray"], indirect=True, scope="session")
def test_rays_autoscaler_is_asked_for_labelled_nodes_until_the_dataset_ends(cluster, eventually):
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    def asked():
        state = get_cluster_resource_state(ray._private.worker.global_worker.gcs_client)
        return sorted(
            (label.label_key, *label.label_values, dict(each.request.resources_bundle), each.count)
            for constraint in state.cluster_resource_constraints
            for each in constraint.resource_requests
            for selector in each.request.label_selectors
            for label in selector.label_constraints
        )

    engine, others = core_session.engine(), ("zone", "z", {"GPU": 1}, 3)
    engine.request_nodes("other", [NodeRequest({"GPU": 1}, Selector.parse({"zone": "z"}), 3)])
    with Reader(endless("b").map_batches(nap)):
        eventually(lambda: asked() == [("zone", "b", {"CPU": 1}, 4), others], timeout=60)
    eventually(lambda: asked() == [others])
    engine.request_nodes("other", [])
    eventually(lambda: asked() == [])
