"""The base install stays light, and says what to install for the rest."""

import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

HEAVY = {"numpy", "pandas", "pyarrow", "ray", "starlette", "torch"}
SLOW_TO_IMPORT = {"asyncio", "rich", "sqlite3", "typer"}


def python(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


def without(packages, source):
    """Run `source` where `packages` can be neither found nor imported."""
    return python(f"import sys; sys.modules.update(dict.fromkeys({sorted(packages)}))\n{source}")


def test_importing_sunglint_loads_nothing_heavy_and_starts_nothing():
    done = python("import sys, sunglint, threading; print(threading.active_count(), *sys.modules)")
    assert done.returncode == 0, done.stderr
    threads, *loaded = done.stdout.split()
    unwanted = {f"sunglint.{name}" for name in ("cli", "data", "engines", "serve", "train")}
    assert (threads, set(loaded) & (HEAVY | SLOW_TO_IMPORT | unwanted)) == ("1", set())


def test_the_base_install_requires_nothing_heavy():
    requirements = map(Requirement, metadata.requires("sunglint"))
    base = {each.name for each in requirements if "extra" not in str(each.marker)}
    assert "cloudpickle" in base
    assert not base & HEAVY


@pytest.mark.parametrize(
    ("extra", "statement"),
    [
        ("data", "import sunglint.data"),
        ("data", "import sunglint; sunglint.data"),
        ("data", "import sunglint; sunglint.alias_as_ray(); import ray.data"),
        ("train", "import sunglint.train"),
        ("serve", "from sunglint import serve"),
        ("ray", "import sunglint; sunglint.init(engine='ray')"),
    ],
)
def test_a_missing_extra_says_what_to_install(extra, statement):
    last_line = without(HEAVY, statement).stderr.splitlines()[-1]
    assert last_line.startswith("ModuleNotFoundError")
    assert last_line.endswith(f'pip install "sunglint[{extra}]"')


def test_the_command_line_works_with_no_extra():
    done = without(HEAVY, "from sunglint.cli import main; main(['--help'])")
    assert (done.returncode, done.stderr) == (0, "")
