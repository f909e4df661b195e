"""Loading an application from an import path, and running several at once."""

import asyncio
import sys

import pytest

from sunglint import serve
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
