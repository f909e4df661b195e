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
import concurrent.futures, os, time
import sunglint, timm
from sunglint import serve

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
with concurrent.futures.ThreadPoolExecutor() as pool:
    deploying = pool.submit(serve.run, Front.bind(Model.bind()), route_prefix=None)
    while not os.path.exists("held"):
        time.sleep(0.01)
    free = sunglint.available_resources().get("CPU")
    os.remove("hold")
    front_has_it, first, template, threads, _ = deploying.result().remote().result()
assert free == 2, "A replica that holds CPUs while it waits is taken to be short of them."
assert not front_has_it
assert threads == "2"

serve.delete("default")
second, same, _, imports = serve.run(Model.bind(), route_prefix=None).remote().result()
assert len({first, second, template}) == 3
assert imports.split() == [str(os.getpid()), str(template)] and same == template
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


def run(program, folder):
    (folder / "timm.py").write_text(TIMM + "print(PID, file=open('imports', 'a'), flush=True)")
    (folder / "main.py").write_text(program)
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    ended = subprocess.run(
        [sys.executable, "main.py"], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has templates")
def test_a_slow_module_is_imported_once_and_before_any_replica_takes_its_cpus(tmp_path):
    run(SHARED, tmp_path)


@pytest.mark.parametrize("place", SETS_A_VARIABLE)
def test_a_variable_that_is_set_before_a_slow_import_takes_effect(place, tmp_path):
    model = f"import os\nfrom sunglint import serve\n{SETS_A_VARIABLE[place]}\napp = Model.bind()"
    (tmp_path / "model.py").write_text(model)
    run(FROM_A_FILE, tmp_path)
