"""Each way to install Sunglint, and each extra alone, gives something that works."""

import json
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.ports import reserve_port

CHECKOUT = Path(__file__).parents[2]

CORE = """
import sunglint as ray
from sunglint.util.state import list_tasks

@ray.remote
class Doubler:
    def double(self, x):
        return 2 * x

print(ray.get(Doubler.remote().double.remote(ray.remote(abs).remote(-21))))
assert "abs" in [task.name for task in list_tasks()]
"""
DATA = """
import sunglint as ray

ray.data.range(7).map_batches(lambda batch: {"id": 2 * batch["id"]}).write_parquet("rows")
ray.data.read_parquet("rows").sort("id").write_csv("text")
print(ray.data.read_csv("text").sum("id"))
"""
TRAIN = """
import tempfile
from sunglint import data, train
from sunglint.train.data_parallel_trainer import DataParallelTrainer

def loop():
    total = sum(2 * row["id"] for row in train.get_dataset_shard("train").iter_rows())
    with tempfile.TemporaryDirectory() as folder:
        open(f"{folder}/weights", "w").close()
        train.report({"total": total}, checkpoint=train.Checkpoint.from_directory(folder))

config = train.RunConfig("run", "runs")
DataParallelTrainer(loop, datasets={"train": data.range(7)}, run_config=config).fit()
print(train.Result.from_path("runs/run").metrics["total"])
"""
SERVE = """
import os, urllib.request
from sunglint import serve

@serve.deployment
def double(request):
    return 2 * int(request.query_params["x"])

serve.start(http_options={"port": int(os.environ["PORT"])})
serve.run(double.bind())
print(urllib.request.urlopen(f"http://127.0.0.1:{os.environ['PORT']}/?x=21").read().decode())
"""


def check_the_dashboard(environment, sources, task):
    """It serves every file of its pages, and the last session, which ran `task`."""
    with subprocess.Popen(
        [environment.sunglint, "dashboard"],
        cwd=environment.folder,
        env=environment.variables,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        try:
            origin, token = re.match(r"(.*)/\?token=([\w-]+)", server.stdout.readline()).groups()

            def fetch(path):
                headers = {"authorization": f"Bearer {token}"}
                request = urllib.request.Request(origin + path, headers=headers)
                with urllib.request.urlopen(request, timeout=120) as response:
                    return response.read()

            static = sources / "src/sunglint/dashboard/_static"
            assert fetch("/") == (static / "index.html").read_bytes()
            for file in static.rglob("*.*"):
                assert fetch(f"/static/{file.relative_to(static)}") == file.read_bytes()
            assert b"plotly.js v" in fetch("/static/plotly.min.js")[:100]
            [session] = json.loads(fetch("/api/sessions"))["rows"]
            assert task.encode() in fetch(f"/api/sessions/{session['name']}/summary/tasks")
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def users_packages(new_environment):
    """What the example needs beside Sunglint. It is installed once, because torch is large."""
    environment = new_environment()
    pins = (CHECKOUT / "requirements-dev.txt").read_text()
    environment.pip_install(re.search(r"torch==\S+", pins)[0])
    environment.install("--no-deps", "scikit-learn")  # Only its file of digits is read.
    return environment.site_packages


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_each_kind_of_install_runs_the_digits_example_and_the_dashboard(
    way, new_environment, wheel, sdist, sources, users_packages
):
    """`git` installs the last commit, and the others the files as they are."""
    git = CHECKOUT.as_uri().replace("file://", "git+file://localhost")  # Older pips need a host.
    url = {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": git}
    environment = new_environment()
    environment.pip_install(f"sunglint[all] @ {url[way]}")
    assert {"matplotlib", "plotly", "pyarrow", "ray", "uvicorn"} <= set(environment.installed())
    (environment.site_packages / "users.pth").write_text(str(users_packages))

    output = environment.run(
        environment.python, sources / "examples/digits.py", PORT=str(reserve_port())
    )
    assert "RESTARTING" in output
    assert float(re.search(r"accuracy: (\S+)%", output)[1]) >= 95
    assert re.search(r"handwritten (\d): \{'digit': \1\}", output)
    check_the_dashboard(environment, sources, "TrainWorker.train")


def test_the_base_install_works_without_numpy_arrow_or_ray(new_environment, wheel):
    environment = new_environment()
    environment.install(wheel)
    assert not {"numpy", "pyarrow", "ray", "starlette"} & set(environment.installed())
    assert environment.run(environment.python, "-c", CORE) == "42\n"
    assert "Doubler.double" in environment.run(environment.sunglint, "summary", "tasks")
    assert "serve" in environment.run(environment.sunglint, "--help")


@pytest.mark.parametrize("extra", ["data", "train", "serve"])
def test_each_library_works_with_its_extra_alone(new_environment, wheel, extra):
    program = {"data": DATA, "train": TRAIN, "serve": SERVE}[extra]
    environment = new_environment()
    environment.install(f"{wheel}[{extra}]")
    assert environment.run(environment.python, "-c", program, PORT=str(reserve_port())) == "42\n"


def test_the_dashboard_works_with_its_extra_alone(new_environment, wheel, sources):
    environment = new_environment()
    environment.install(f"{wheel}[dashboard]")
    environment.run(environment.python, "-c", CORE)
    check_the_dashboard(environment, sources, "Doubler.double")


def test_a_replay_is_drawn_with_the_plot_extra_alone(new_environment, wheel):
    environment = new_environment()
    environment.install(f"{wheel}[plot]")
    (environment.folder / "trace.csv").write_text("time\n0\n1\n1.5\n4\n")
    arguments = ["trace.csv", "--service", "0.5", "--plot", "replay.png"]
    environment.run(environment.sunglint, "serve", "replay", *arguments)
    assert (environment.folder / "replay.png").read_bytes().startswith(b"\x89PNG")


def test_the_ray_engine_works_with_its_extra_alone(new_environment, wheel, sources):
    environment = new_environment()
    environment.install(f"{wheel}[ray]")
    python = environment.python
    program = f"{CORE}\nimport ray\nassert ray.is_initialized()"
    isolated = [python, sources / "tools/loopback-only"]
    assert environment.run(*isolated, python, "-c", program, SUNGLINT_ENGINE="ray") == "42\n"
