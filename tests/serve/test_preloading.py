"""Replicas fork from a template that has made their slow imports."""

import os
import subprocess
import sys

import pytest

# A stand-in for a slow library. A fork of the process that imported it sees another's pid.
TIMM = """
import os, time
PID, HOME = os.getpid(), os.environ.get("TIMM_HOME")
while os.path.exists("hold"):
    open("held", "w").close()
    time.sleep(0.01)
"""

SHARED = """
import os, signal, time, psutil
import sunglint, timm
from sunglint import serve
from sunglint.serve._control import launch
from sunglint.util.state import list_actors

def until(condition):
    while not (found := condition()):
        time.sleep(0.01)
    return found

@serve.deployment(ray_actor_options={"num_cpus": 2})
class Model:
    def __call__(self):
        return os.getpid(), timm.PID, os.getenv("OMP_NUM_THREADS"), open("imports").read()

@serve.deployment(ray_actor_options={"num_cpus": 0})
class Front:
    def __init__(self, model):
        self.model = model

    async def __call__(self):
        import sys
        return "timm" in sys.modules, *await self.model.remote()

sunglint.init(num_cpus=2)
open("hold", "w").close()

def warn_sooner(controller):
    import logging
    from sunglint.serve._control import replicas
    replicas._SLOW_IMPORT_S = 0.1
    replicas.logger.addHandler(logging.FileHandler("warnings"))

serve.start(proxy_location="Disabled")
controller = sunglint.get_actor(launch.CONTROLLER_NAME, launch.NAMESPACE)
sunglint.get(controller.__ray_call__.remote(warn_sooner))
serve.run_many([serve.RunTarget(Model.bind(), "doomed", None)], wait_for_applications_running=False)
until(lambda: os.path.exists("held"))
free = sunglint.available_resources().get("CPU")
assert free == 2, "A replica that holds CPUs while it waits is taken to be short of them."
until(lambda: "'Model' has waited 0 s for timm to be imported" in open("warnings").read())
serve.delete("doomed")

target = serve.RunTarget(Front.bind(Model.bind()), "default", None)
[front] = serve.run_many([target], wait_for_applications_running=False)
alive = [("class_name", "=", "ServeController"), ("state", "=", "ALIVE")]
pid = until(lambda: list_actors(filters=alive))[0].pid
os.kill(pid, signal.SIGKILL)
assert serve.status().applications["default"].status == "DEPLOYING"
os.remove("hold")
front_has_it, first, template, threads, _ = front.remote().result()
assert not front_has_it
assert threads == "2"

serve.delete("default")
second, same, _, imports = serve.run(Model.bind(), route_prefix=None).remote().result()
assert len({first, second, template}) == 3
assert imports.split() == [str(os.getpid()), str(template)] and same == template

narrow = Model.options(ray_actor_options={"num_cpus": 1}).bind()
_, other, threads, _ = serve.run(narrow, route_prefix=None).remote().result()
assert other != template and threads == "1"
serve.delete("default")
until(lambda: not psutil.Process(other).children())  # Or the template could never be dropped.
"""

SETS_A_VARIABLE = {
    "module": """
os.environ["TIMM_HOME"] = "mine"
import timm

def home():
    return timm.HOME

@serve.deployment
class Model:
    def __call__(self):
        return home()
""",
    "constructor": """
import timm

@serve.deployment
class Model:
    def __call__(self):
        os.environ["TIMM_HOME"] = "mine"
        import timm
        return timm.HOME
""",
}

FROM_A_FILE = """
from sunglint import serve
from sunglint.cli.serve_targets import Target
from sunglint.serve._files.deploying import deploy_config

open("serve.yaml", "w").write("applications: [{import_path: 'model:app', route_prefix: null}]")
deploy_config(Target("serve.yaml", [], ".", *[None] * 7).read(), ".")
assert serve.get_app_handle("default").remote().result() == "mine"
"""


AFTER_INIT = """
import sunglint
sunglint.init()
from model import app, serve
assert serve.run(app, route_prefix=None).remote().result() == "mine"
"""

FROM_A_CHECKOUT = """
import sys, sunglint
from sunglint import serve
sunglint.init()
sys.path.insert(0, "checkout")
import timm
app = serve.deployment(lambda: timm.HOME, name="home").bind()
assert serve.run(app, route_prefix=None).remote().result() == "mine"
"""


def run(program, folder):
    (installed := folder / "site-packages").mkdir()
    (installed / "timm.py").write_text(TIMM + "print(PID, file=open('imports', 'a'), flush=True)")
    (folder / "main.py").write_text(program)
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    variables["PYTHONPATH"] = str(installed)
    ended = subprocess.run(
        [sys.executable, "main.py"], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")
def test_one_slow_import_holds_no_cpus_and_outlasts_a_delete_and_a_controllers_death(tmp_path):
    run(SHARED, tmp_path)


@pytest.mark.parametrize(
    ("place", "program"),
    [("module", FROM_A_FILE), ("module", AFTER_INIT), ("constructor", FROM_A_FILE)],
    ids=["a config's module", "a module imported after init", "constructor"],
)
def test_a_variable_that_is_set_before_a_slow_import_takes_effect(place, program, tmp_path):
    model = f"import os\nfrom sunglint import serve\n{SETS_A_VARIABLE[place]}\napp = Model.bind()"
    (tmp_path / "model.py").write_text(model)
    run(program, tmp_path)


def test_a_checkout_of_a_library_is_not_replaced_by_the_installed_one(tmp_path):
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/timm.py").write_text("HOME = 'mine'")
    run(FROM_A_CHECKOUT, tmp_path)
