"""Options are checked where they are given, and become specs with Ray's defaults."""

import math
import pickle

import numpy as np
import pytest

import sunglint as ray
from sunglint.core.ids import PlacementGroupID
from sunglint.core.placement_group import PlacementGroup
from sunglint.core.resources import describe_resources, node_spec
from sunglint.core.specs import STREAMING, UNLIMITED, Placement
from sunglint.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

GROUP = PlacementGroup(PlacementGroupID("ab"), [{"CPU": 1}, {"CPU": 2}])


def function():
    pass


def generator():
    yield


class Plain:
    pass


class Async:
    async def method(self):
        pass


def task(**options):
    return ray.remote(function).options(**options)._spec


def actor_resources(**options):
    return dict(ray.remote(Plain).options(**options)._constructor.placement.resources)


def test_a_task_has_rays_defaults():
    spec = task()
    assert spec.placement == Placement(resources=(("CPU", 1),))
    assert (spec.name, spec.num_returns, spec.max_retries) == ("function", 1, 3)
    assert (spec.retry_exceptions, spec.max_calls, spec.record) == (None, 0, True)
    assert ray.remote(generator)._spec.num_returns == STREAMING


def test_an_actor_has_rays_defaults():
    plain, concurrent = ray.remote(Plain)._spec, ray.remote(Async)._spec
    assert (plain.max_restarts, plain.max_concurrency, plain.ordered) == (0, 1, True)
    assert (concurrent.max_concurrency, concurrent.ordered) == (1000, False)


def test_an_actor_holds_a_cpu_only_when_it_names_a_resource():
    assert actor_resources() == {}
    assert actor_resources(num_gpus=1) == {"CPU": 1, "GPU": 1}
    assert actor_resources(num_cpus=0, resources={"disk": 2}) == {"disk": 2}


def test_only_a_gpu_in_the_decorator_limits_a_worker_to_one_call():
    assert ray.remote(num_gpus=1)(function)._spec.max_calls == 1
    assert ray.remote(num_gpus=1, max_calls=0)(function)._spec.max_calls == 0
    assert task(num_gpus=1).max_calls == 0


def test_options_are_laid_over_the_decorators_without_changing_them():
    base = ray.remote(num_cpus=2, max_retries=7)(function)
    changed, restored = base.options(num_cpus=3), base.options(num_cpus=None)
    assert [f._spec.placement.resources[0][1] for f in (base, changed, restored)] == [2, 3, 1]
    assert changed._spec.max_retries == 7


def test_numpy_numbers_and_infinity_are_understood():
    assert task(num_cpus=np.float32(0.5), max_retries=np.int64(2)) == task(
        num_cpus=0.5, max_retries=2
    )
    assert task(max_retries=math.inf).max_retries == UNLIMITED


@pytest.mark.parametrize(
    ("given", "classes"), [(True, (Exception,)), ([KeyError, OSError], (KeyError, OSError))]
)
def test_retry_exceptions_becomes_a_tuple_of_classes(given, classes):
    assert pickle.loads(task(retry_exceptions=given).retry_exceptions) == classes


def test_the_accelerator_type_applies_to_the_selector_and_each_fallback():
    spec = task(
        accelerator_type="L4",
        label_selector={"zone": "a"},
        fallback_strategy=[{"label_selector": {}}],
    )
    wanted = {"ray.io/accelerator-type": "L4"}
    assert [s.to_dict() for s in spec.placement.selectors] == [wanted | {"zone": "a"}, wanted]


def test_both_spellings_of_a_group_mean_the_same():
    old = task(placement_group=GROUP, placement_group_bundle_index=1)
    assert old == task(scheduling_strategy=PlacementGroupSchedulingStrategy(GROUP, 1))
    assert (old.placement.group_id, old.placement.bundle_index) == ("ab", 1)


@pytest.mark.parametrize(
    "options",
    [
        {"placement_group": None},
        {"placement_group": None, "scheduling_strategy": "DEFAULT"},
        {"scheduling_strategy": PlacementGroupSchedulingStrategy(None)},
    ],
)
def test_naming_no_group_leaves_the_parents(options):
    assert task(**options).placement == Placement((("CPU", 1),), inherit_group=False)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (function, {"num_cpu": 1}, "'num_cpu' is not an option of a task. Did you mean 'num_cpus'"),
        (Plain, {"max_restart": 1}, "Did you mean 'max_restarts'"),
        (function, {"max_restarts": 1}, "'max_restarts' is not an option of a task"),
        (Plain, {"num_returns": 1}, "'num_returns' is not an option of an actor"),
        (function, {"zzz": 1}, "Choose from: accelerator_type"),
        (function, {"object_store_memory": 1}, "does not support .*'object_store_memory'"),
        (function, {"num_cpus": -1}, "num_cpus"),
        (function, {"num_cpus": "1"}, "num_cpus"),
        (function, {"num_cpus": True}, "num_cpus"),
        (function, {"num_cpus": math.nan}, "num_cpus"),
        (function, {"num_cpus": 1e-9}, "num_cpus"),
        (function, {"num_cpus": 1e300}, "num_cpus"),
        (function, {"memory": 10**400}, "memory"),
        (function, {"num_gpus": 1.5}, "num_gpus"),
        (function, {"resources": {"CPU": 1}}, "Use num_cpus"),
        (function, {"resources": {"disk": -1}}, "disk"),
        (function, {"resources": {"": 1}}, "resources"),
        (function, {"resources": ["disk"]}, "resources"),
        (function, {"num_returns": -1}, "num_returns"),
        (function, {"num_returns": "dynamic"}, "not supported"),
        (function, {"num_returns": "streaming"}, "needs a generator"),
        (function, {"max_retries": -2}, "max_retries"),
        (function, {"max_retries": 1.5}, "max_retries"),
        (function, {"retry_exceptions": KeyError}, "retry_exceptions"),
        (function, {"retry_exceptions": ["KeyError"]}, "retry_exceptions"),
        (function, {"name": ""}, "name"),
        (function, {"label_selector": {"zone": "in()"}}, "label_selector"),
        (function, {"fallback_strategy": [{"zone": "a"}]}, "fallback_strategy"),
        (function, {"fallback_strategy": [{"label_selector": {"a": "!!"}}]}, "fallback_strategy"),
        (function, {"accelerator_type": "L 4"}, "accelerator_type"),
        (function, {"scheduling_strategy": "PACK"}, "scheduling_strategy"),
        (function, {"placement_group": "mine"}, "placement_group"),
        (function, {"placement_group": GROUP, "scheduling_strategy": "SPREAD"}, "not both"),
        (function, {"placement_group": GROUP, "num_cpus": 3}, "3 CPUs"),
        (function, {"placement_group_bundle_index": 1}, "needs placement_group"),
        (function, {"runtime_env": {"env_var": {}}}, "Did you mean 'env_vars'"),
        (function, {"_preload": "torch"}, "_preload"),
        (generator, {"_generator_backpressure_num_objects": 0}, "backpressure"),
        (Plain, {"max_concurrency": 0}, "max_concurrency"),
        (Plain, {"lifetime": "forever"}, "lifetime"),
        (Plain, {"concurrency_groups": {"io": 0}}, "'io'"),
        (Async, {"allow_out_of_order_execution": False}, "cannot be ordered"),
    ],
)
def test_a_bad_option_is_refused_by_name_before_any_session_starts(target, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ray.remote(**options)(target)
    with pytest.raises((TypeError, ValueError), match=message):
        ray.remote(target).options(**options)
    assert not ray.is_initialized()


@pytest.mark.parametrize("node_id", ["my-node", "", 7, None])
def test_node_affinity_needs_a_nodes_id(node_id):
    with pytest.raises(ValueError, match="node_id"):
        NodeAffinitySchedulingStrategy(node_id, soft=False)


@pytest.mark.parametrize(
    "arguments", [{"num_cpus": -1}, {"num_gpus": 0.5}, {"resources": {"GPU": 1}}, {"labels": "a"}]
)
def test_a_bad_node_is_refused_by_name(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        node_spec(**arguments)


def test_amounts_are_put_into_words():
    amounts = [("CPU", 1), ("GPU", 0.5), ("memory", 1.5e9), ("licence", 2)]
    assert describe_resources(amounts) == "1 CPU, 0.5 GPUs, 1.5 GB of memory, 2 of 'licence'"
    assert describe_resources([]) == "no resources"
