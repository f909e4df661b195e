"""Loading an application from an import path, and running several at once."""

import asyncio
import sys

import pytest

from sunglint import serve
from sunglint.serve import _deploying
from sunglint.serve._definition.build import Builder
from sunglint.serve._files.document import ConfigError
from sunglint.serve._files.importing import load_application

MODULE = """\
from __future__ import annotations
import pydantic
from sunglint import serve

class Args(pydantic.BaseModel):
    size: int

Model = serve.deployment(dict)
app = Model.bind()

def typed(args: Args):
    return Model.bind(size=args.size)

def forgetful(args):
    Model.bind()

def failing(args):
    return args["size"]

def two(first, second): ...
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(MODULE)
    (tmp_path / "needy.py").write_text("import absent_package")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("served", None)


def test_a_builder_gets_its_args_as_the_model_that_it_declares(module):
    application = load_application("served.typed", {"size": "3"})
    assert application._bound_deployment.init_kwargs == {"size": 3}


@pytest.mark.parametrize(
    ("path", "args", "message"),
    [
        ("absent:app", {}, "no module named 'absent'. Give its folder with --app-dir"),
        ("needy:app", {}, r'(?s)failed.\nTraceback[^"]*"[^"]*needy.py.*absent_package'),
        ("served:ap", {}, "Did you mean 'app'"),
        ("served:Model", {}, r"Use dict.bind\(\)"),
        ("served:app", {"size": 1}, "takes no args"),
        ("served:typed", {"size": "big"}, r"(?s)does not accept these args.*size"),
        ("served:forgetful", {}, "returned None"),
        ("served:failing", {}, "KeyError: 'size'"),
        ("served:two", {}, "must take one parameter"),
    ],
)
def test_what_cannot_be_loaded_says_why(module, path, args, message):
    with pytest.raises(ConfigError, match=message):
        load_application(path, args)


def test_a_deployment_is_named_after_those_that_it_calls_so_overrides_mean_what_they_do_in_ray():
    step = serve.deployment(name="Step")(dict)
    builder = Builder("app", None, overrides={"Step_1": {"num_replicas": 3}})
    spec = builder.build(step.bind(inner=step.bind()))
    found = [(each.name, each.calls, each.num_replicas) for each in spec.deployments]
    assert found == [("Step", set(), 1), ("Step_1", {"Step"}, 3)]


def target(name, num_cpus=0):
    options = {"name": name, "ray_actor_options": {"num_cpus": num_cpus}}
    return serve.RunTarget(serve.deployment(**options)(lambda: name).bind(), name, None)


def test_run_many_deploys_all_or_if_they_do_not_fit_together_none(no_serve_yet):
    with pytest.raises(RuntimeError, match="applications 'a', 'b' failed"):
        serve.run_many([target("a", num_cpus=2), target("b", num_cpus=1)])
    assert serve.status().applications == {}
    early = serve.get_deployment_handle("a", "a", _check_exists=False)
    handles = serve.run_many([target("a"), target("b")], wait_for_applications_running=False)
    assert [each.remote().result() for each in (*handles, early)] == ["a", "b", "a"]
    asyncio.run(serve.shutdown_async())
    assert serve.status().applications == {}


def test_an_application_is_deleted_once_the_others_run_unless_it_is_in_their_way(no_serve_yet):
    def spec(name, num_cpus, *args):
        deployment = serve.deployment(ray_actor_options={"num_cpus": num_cpus})(dict)
        return Builder(name, None).build(deployment.bind(*args))

    def running():
        applications = serve.status().applications
        return {name for name in applications if applications[name].status == "RUNNING"}

    _deploying.deploy([spec("old", 1)])
    outcome = r"(?s)'bad' failed.*'good' is deployed.\nApplication 'old' is not deleted.$"
    with pytest.raises(RuntimeError, match=outcome):
        _deploying.deploy([spec("good", 0), spec("bad", 1, "no pairs")], ["old"])
    assert running() == {"old", "good"}
    _deploying.deploy([spec("big", 2)], ["old"])
    assert running() == {"big", "good"}
