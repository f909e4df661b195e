"""Several raylets on this machine: what the history, the libraries and Ray's autoscaler learn."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import sunglint as ray
from sunglint.core import session
from sunglint.util import placement_group, remove_placement_group, state
from sunglint.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from tests.ports import reserve_port

pytestmark = [pytest.mark.ray, pytest.mark.parametrize("engine", ["ray"], indirect=True)]

DIGITS = Path(__file__).parents[3] / "examples" / "digits.py"


def attempts(name):
    rows = state.list_tasks(filters=[("name", "=", name)])
    return sorted((row.attempt_number, row.state, row.error_type, row.node_id) for row in rows)


def test_pending_demand_reaches_the_autoscaler_with_its_labels(cluster, capfd, eventually):
    from ray._private.worker import global_worker
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    def labels_wanted():
        demand = get_cluster_resource_state(global_worker.gcs_client)
        requests = [each.request for each in demand.pending_resource_requests]
        for gang in demand.pending_gang_resource_requests:
            requests += gang.bundle_selectors[0].resource_requests
        selectors = (selector for request in requests for selector in request.label_selectors)
        return {tuple(rule.label_values) for each in selectors for rule in each.label_constraints}

    ref = ray.remote(name="traveller", label_selector={"zone": "in(mars, io)"})(lambda: 0).remote()
    group = placement_group([{"CPU": 1}], bundle_label_selector=[{"zone": "venus"}])
    try:
        eventually(
            lambda: {tuple(sorted(x)) for x in labels_wanted()} == {("io", "mars"), ("venus",)}
        )
        assert attempts("traveller") == [(0, "PENDING_NODE_ASSIGNMENT", None, None)]
        said = re.findall(r"sunglint: (.*?), which no node has.*waits", capfd.readouterr().err)
        assert sorted(said) == [
            "A placement group is pending. A bundle needs 1 CPU with the labels {'zone': 'venus'}",
            "traveller needs 1 CPU with the labels {'zone': 'in(io,mars)'}",
        ]
    finally:
        ray.cancel(ref)
        remove_placement_group(group)


def test_a_preempted_node_wakes_watchers_and_its_attempt_says_why_it_ended(cluster, eventually):
    engine = session.engine()
    joined = engine.nodes_changed()
    assert ray.wait([joined], timeout=0)[0] == []
    spot = cluster.add_node()
    ray.get(joined, timeout=30)

    @ray.remote(name="lodger", scheduling_strategy=NodeAffinitySchedulingStrategy(spot, soft=True))
    def lodger():
        node_id = ray.get_runtime_context().get_node_id()
        time.sleep(600 if node_id == spot else 0)
        return node_id

    ref = lodger.remote()
    eventually(lambda: attempts("lodger") == [(0, "RUNNING", None, spot)])
    draining = engine.nodes_changed()
    cluster.drain_node(spot, deadline_s=600)
    ray.get(draining, timeout=30)
    cluster.remove_node(spot)
    survivor = ray.get(ref, timeout=60)
    expected = [(0, "FAILED", "NODE_DIED", spot), (1, "FINISHED", None, survivor)]
    assert attempts("lodger") == expected
    assert state.get_node(spot).state == "DEAD"


@pytest.mark.timeout(400)
def test_the_digits_example_runs_unchanged_across_nodes(cluster, tmp_path):
    port = reserve_port()
    settings = {"RAY_ADDRESS": cluster.address, "SUNGLINT_HOME": str(tmp_path), "PORT": str(port)}
    ended = subprocess.run(
        [sys.executable, DIGITS], env=os.environ | settings, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert re.search(r"RESTARTING +Rank 1 died", ended.stdout)
    assert float(re.search(r"accuracy: ([\d.]+)%", ended.stdout)[1]) >= 95
    assert re.search(r"handwritten (\d): \{'digit': \1\}", ended.stdout)
