"""What running code learns about itself, and the environment that it runs in."""

import importlib
import os
from pathlib import Path

import pytest

import sunglint as ray
from sunglint.exceptions import RuntimeEnvSetupError

pytestmark = pytest.mark.usefixtures("shared_session")


@ray.remote
def call(function, *args):
    return function(*args)


@ray.remote
class Actor:
    def call(self, function, *args):
        return function(*args)


@pytest.fixture
def describe():
    def describe():
        context = ray.get_runtime_context()
        return {
            "job": context.get_job_id(),
            "node": context.get_node_id(),
            "namespace": context.namespace,
            "session": context.get_session_name(),
            "worker": context.get_worker_id(),
            "task": context.get_task_id(),
            "task_name": context.get_task_name(),
            "actor": context.get_actor_id(),
            "actor_name": context.get_actor_name(),
            "group": context.get_placement_group_id(),
            "resources": context.get_assigned_resources(),
        }

    return describe


def test_a_driver_has_no_task_or_actor(describe):
    driver = describe()
    assert [driver[key] for key in ("task", "actor", "actor_name", "group")] == [None] * 4
    with pytest.raises(RuntimeError, match="inside an actor"):
        _ = ray.get_runtime_context().current_actor


def test_a_task_knows_itself_and_its_driver(describe):
    ref = call.options(name="survey", num_cpus=0.5, resources={"widget": 1}).remote(describe)
    task, driver = ray.get(ref), describe()
    assert task.pop("worker") != driver.pop("worker")
    assert task == driver | {
        "task": ref.task_id().hex(),
        "task_name": "survey",
        "resources": {"CPU": 0.5, "widget": 1},
    }


def test_an_actor_knows_itself(describe, spawn):
    actor = spawn(Actor.options(name="surveyor", num_cpus=2))
    ref = actor.call.remote(describe)
    method, driver = ray.get(ref), describe()
    assert method.pop("worker") != driver.pop("worker")
    assert method == driver | {
        "task": ref.task_id().hex(),
        "task_name": "Actor.call",
        "actor": actor._actor_id.hex(),
        "actor_name": "surveyor",
        "resources": {"CPU": 2},
    }
    assert ray.get(actor.call.remote(lambda: ray.get_runtime_context().current_actor)) == actor


def test_init_inside_a_task_joins_nothing_new(describe):
    def reinit():
        assert ray.is_initialized()
        ray.init(ignore_reinit_error=True)
        return describe()["session"]

    assert ray.get(call.remote(reinit)) == describe()["session"]


def test_a_second_init_is_refused_unless_it_is_to_be_ignored():
    with pytest.raises(RuntimeError, match="twice"):
        ray.init()
    ray.init(num_cpus=99, ignore_reinit_error=True)
    assert ray.cluster_resources()["CPU"] == 4


def test_env_vars_are_inherited_merged_and_kept_from_other_tasks():
    def read():
        return os.environ.get("FIRST"), os.environ.get("SECOND")

    def parent():
        child = call.options(runtime_env={"env_vars": {"SECOND": "child"}})
        return read(), ray.get(child.remote(read)), ray.get_runtime_context().runtime_env

    variables = {"FIRST": "é 'a'", "SECOND": ""}
    own, childs, reported = ray.get(
        call.options(runtime_env={"env_vars": variables}).remote(parent)
    )
    assert (own, childs) == (("é 'a'", ""), ("é 'a'", "child"))
    assert reported["env_vars"] == variables
    assert set(ray.get([call.remote(read) for _ in range(20)])) == {(None, None)}


def test_an_env_var_can_extend_the_value_that_the_worker_would_have_had():
    environment = {"env_vars": {"PATH": "${PATH}:/extra", "OTHER": "a${NOT_SET}b"}}
    read = call.options(runtime_env=environment).remote(
        lambda: (os.environ["PATH"], os.environ["OTHER"])
    )
    plain = call.remote(lambda: os.environ["PATH"])
    assert ray.get(read) == (f"{ray.get(plain)}:/extra", "ab")


def test_an_actors_env_vars_are_set_before_its_constructor(spawn):
    @ray.remote(runtime_env={"env_vars": {"MODEL": "small"}})
    class Configured:
        def __init__(self):
            self.model = os.environ["MODEL"]

        def read(self):
            return self.model

    assert ray.get(spawn(Configured).read.remote()) == "small"


def test_working_dir_and_py_modules_supply_files_and_imports(tmp_path):
    project, package = tmp_path / "my project", tmp_path / "shipped_package"
    project.mkdir()
    package.mkdir()
    (project / "data.txt").write_text("data")
    (project / "project_module.py").write_text("VALUE = 'module'")
    (package / "__init__.py").write_text("VALUE = 'package'")

    def read():
        modules = map(importlib.import_module, ("project_module", "shipped_package"))
        return [Path("data.txt").read_text(), *(module.VALUE for module in modules)]

    environment = {"working_dir": str(project), "py_modules": [str(package)]}
    nested = call.options(runtime_env=environment).remote(
        lambda: read() + ray.get(call.remote(read))
    )
    assert ray.get(nested) == ["data", "module", "package"] * 2
    with pytest.raises((ImportError, FileNotFoundError)):
        ray.get(call.remote(read))


def test_pip_requirements_that_are_met_are_accepted():
    assert ray.get(call.options(runtime_env={"pip": ["cloudpickle>=1"]}).remote(int)) == 0


def test_pip_requirements_that_are_not_met_are_named(spawn):
    environment = {"runtime_env": {"pip": ["cloudpickle<1", "not-a-real-package"]}}
    message = r"(?s)cloudpickle<1.*not-a-real-package"
    with pytest.raises(RuntimeEnvSetupError, match=message):
        ray.get(call.options(**environment).remote(int), timeout=30)
    with pytest.raises(RuntimeEnvSetupError, match=message):
        ray.get(spawn(Actor.options(**environment)).call.remote(int), timeout=30)
