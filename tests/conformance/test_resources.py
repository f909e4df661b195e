"""What tasks and actors hold, and what happens when they ask for too much."""

import os

import pytest

import sunglint as ray
from sunglint.exceptions import (
    ActorUnschedulableError,
    PlacementGroupUnschedulableError,
    TaskUnschedulableError,
)

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Actor:
    def call(self, function, *args):
        return function(*args)


@pytest.fixture(autouse=True)
def _all_free(shared_session, free):
    free(CPU=4, GPU=2, widget=2)


@pytest.fixture
def hold(signals):
    def hold():
        signals.send("holding", os.environ.get("CUDA_VISIBLE_DEVICES"))
        signals.wait("go")
        return ray.get_gpu_ids()

    return hold


def test_the_session_reports_its_node():
    total = ray.cluster_resources()
    assert (total["CPU"], total["GPU"], total["widget"]) == (4, 2, 2)
    assert total["memory"] > 0
    assert total["object_store_memory"] > 0
    [node] = ray.nodes()
    assert (node["Alive"], node["Resources"]) == (True, total)
    assert node["NodeID"] == ray.get_runtime_context().get_node_id()
    assert node["Labels"]["zone"] == "a"
    assert node["Labels"]["ray.io/node-id"] == node["NodeID"]


@pytest.mark.parametrize(
    ("options", "fits"),
    [
        ({}, 4),
        ({"num_cpus": 2}, 2),
        ({"resources": {"widget": 1}}, 2),
        ({"num_cpus": 0, "resources": {"widget": 0.6}}, 3),
    ],
)
def test_no_more_tasks_run_at_once_than_fit(hold, signals, options, fits):
    refs = [call.options(**options).remote(hold) for _ in range(fits)]
    signals.wait("holding", fits)
    extra = call.options(**options).remote(int)
    assert ray.wait([extra], timeout=0.2)[0] == []
    signals.send("go")
    ray.get([*refs, extra])


def test_memory_is_a_resource(hold, signals):
    most = call.options(memory=int(ray.cluster_resources()["memory"] * 0.6))
    first = most.remote(hold)
    signals.wait("holding")
    second = most.remote(int)
    assert ray.wait([second], timeout=0.2)[0] == []
    signals.send("go")
    ray.get([first, second])


def test_fractions_add_up_exactly(hold, signals, free):
    refs = [call.options(num_cpus=cpus).remote(hold) for cpus in (0.1, 0.2, 3.7)]
    signals.wait("holding", 3)
    free(CPU=0)
    signals.send("go")
    ray.get(refs)
    free(CPU=4)


def test_an_actor_holds_a_cpu_only_if_it_names_a_resource(spawn, free):
    plain, named = spawn(Actor), spawn(Actor.options(resources={"widget": 1}))
    ray.get([plain.__ray_ready__.remote(), named.__ray_ready__.remote()])
    free(CPU=3, widget=1)
    ray.kill(named)
    free(CPU=4, widget=2)


def test_an_actor_waits_until_its_resources_are_free(spawn):
    first = spawn(Actor.options(num_cpus=3))
    ray.get(first.__ray_ready__.remote())
    ref = spawn(Actor.options(num_cpus=3)).call.remote(str, "started")
    assert ray.wait([ref], timeout=0.2)[0] == []
    assert ray.get(call.remote(str, "passes"), timeout=30) == "passes"
    ray.kill(first)
    assert ray.get(ref, timeout=30) == "started"


def test_each_task_gets_its_own_gpu(hold, signals):
    refs = [call.options(num_gpus=1).remote(hold) for _ in range(2)]
    signals.wait("holding", 2)
    signals.send("go")
    assert sorted(signals.values("holding")) == ["0", "1"]
    assert sorted(ray.get(refs)) == [[0], [1]]
    assert ray.get(call.remote(lambda: ray.get_gpu_ids())) == []


def test_fractions_share_a_gpu_but_never_span_two(hold, signals):
    refs = [call.options(num_gpus=0.6).remote(hold) for _ in range(2)]
    signals.wait("holding", 2)
    too_big = call.options(num_gpus=0.6).remote(int)
    assert len(ray.get(call.options(num_gpus=0.4).remote(lambda: ray.get_gpu_ids()))) == 1
    assert ray.wait([too_big], timeout=0.2)[0] == []
    signals.send("go")
    ray.get([*refs, too_big])


def test_an_actor_sees_its_gpus_in_every_call(spawn):
    def devices():
        context = ray.get_runtime_context()
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        return sorted(visible), sorted(context.get_accelerator_ids()["GPU"])

    actor = spawn(Actor.options(num_gpus=2))
    assert ray.get(actor.call.remote(devices)) == (["0", "1"], ["0", "1"])


def test_a_gpu_function_gets_a_fresh_worker_each_time():
    pid = ray.remote(num_gpus=1)(lambda: os.getpid())
    assert ray.get(pid.remote()) != ray.get(pid.remote())


IMPOSSIBLE = [
    ({"num_cpus": 64}, r"(?s)64 CPUs.*4 CPUs"),
    ({"num_gpus": 3}, r"(?s)3 GPUs.*2 GPUs"),
    ({"resources": {"gadget": 1}}, "gadget"),
    ({"label_selector": {"zone": "mars"}}, r"(?s)mars.*zone\W+a\b"),
    ({"accelerator_type": "H100"}, "H100"),
]


@pytest.mark.parametrize(("options", "message"), IMPOSSIBLE)
def test_a_task_that_can_never_run_names_the_need_and_what_exists(options, message):
    with pytest.raises(TaskUnschedulableError, match=message):
        ray.get(call.options(**options).remote(int), timeout=20)


@pytest.mark.parametrize(("options", "message"), IMPOSSIBLE)
def test_an_actor_that_can_never_start_names_the_need_and_what_exists(options, message):
    with pytest.raises(ActorUnschedulableError, match=message):
        ray.get(Actor.options(**options).remote().call.remote(int), timeout=20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bundles": [{"CPU": 64}]}, r"(?s)64 CPUs.*4 CPUs"),
        ({"bundles": [{"CPU": 3}] * 2}, "4 CPUs"),
        ({"bundles": [{"CPU": 1}] * 2, "strategy": "STRICT_SPREAD"}, "STRICT_SPREAD"),
        ({"bundles": [{"CPU": 1}], "bundle_label_selector": [{"zone": "mars"}]}, "mars"),
    ],
)
def test_a_group_that_can_never_be_placed_says_so_at_once(reserve, arguments, message):
    with pytest.raises(PlacementGroupUnschedulableError, match=message):
        reserve(**arguments)
