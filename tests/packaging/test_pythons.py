"""The sdist's own tests, against the installed wheel, in surroundings that CI does not have."""

import shutil
from importlib import metadata

import pytest
from packaging.requirements import Requirement

CORE = [
    "tests/core",
    "tests/conformance",
    "tests/engines/embedded",
    "--ignore=tests/core/test_torch_transfer.py",  # Torch would take gigabytes for each Python.
]
# At least one file for each dependency, and for each library's way through a whole job.
LIBRARIES = [
    "tests/cli/test_history.py",
    "tests/cli/test_main.py",
    "tests/dashboard/test_api.py",
    "tests/data/test_aggregates.py",
    "tests/data/test_csv.py",
    "tests/data/test_dataset.py",
    "tests/data/test_expressions.py",
    "tests/data/test_joins.py",
    "tests/data/test_tensors.py",
    "tests/data/test_writing.py",
    "tests/metrics/test_endpoint.py",
    "tests/serve/test_asgi.py",
    "tests/serve/test_commands.py",
    "tests/serve/test_config_files.py",
    "tests/serve/test_handles.py",
    "tests/serve/test_http.py",
    "tests/serve/test_http_limits.py",
    "tests/serve/test_websockets.py",
    "tests/train/test_ingest.py",
    "tests/train/test_report.py",
    "tests/train/test_trainer.py",
    "tests/train/test_validation.py",
]
FOR_CORE = ["hypothesis", "ipykernel", "pytest", "pytest-timeout", "threadpoolctl"]
FOR_LIBRARIES = ["cryptography", "duckdb", "fastapi", "httpx", "pandas", "pillow", "playwright"]


def run_tests(environment, sources, tests, **variables):
    if not (environment.folder / "tests").exists():
        for name in ("docs", "examples", "tests", "tools"):
            shutil.copytree(sources / name, environment.folder / name)
        shutil.copy(sources / "pyproject.toml", environment.folder)
    options = ["-q", "-m", "not ray", "--basetemp", environment.folder / "tmp"]
    print(environment.run(environment.python, "-m", "pytest", *options, *tests, **variables))


@pytest.fixture(scope="module")
def oldest(new_environment, wheel):
    """The oldest Python, and each dependency at the lowest version that Sunglint allows."""
    [package] = metadata.distributions(name="sunglint", path=[wheel])
    floors = {
        f"{requirement.name}=={clause.version}"
        for requirement in map(Requirement, package.requires)
        for clause in requirement.specifier
        if clause.operator == ">=" and requirement.name != "ray"  # CI runs Ray's floor.
    }
    environment = new_environment("3.10")
    environment.install(f"{wheel}[train,serve,dashboard,plot]", *floors, *FOR_CORE, *FOR_LIBRARIES)
    return environment


@pytest.fixture(scope="module")
def newest(new_environment, wheel):
    """The newest Python and dependencies, for a user who is not root."""
    environment = new_environment("3.13", unprivileged=True)
    environment.install(f"{wheel}[data]", *FOR_CORE)
    assert environment.run("id", "-u") != "0\n"
    return environment


def test_the_libraries_work_on_the_oldest_python_and_dependencies(oldest, sources):
    run_tests(oldest, sources, LIBRARIES)


def test_the_core_works_on_the_oldest_python_and_dependencies(oldest, sources):
    run_tests(oldest, sources, CORE)


@pytest.mark.parametrize("worker_start", ["fork", "exec"])
def test_the_core_works_on_the_newest_python_without_root(newest, sources, worker_start):
    run_tests(newest, sources, CORE, SUNGLINT_WORKER_START=worker_start)
