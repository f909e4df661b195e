"""The base install stays light, and says what to install for the rest."""

import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parent.parent
SDIST_FOLDERS = {".ci", ".github", "benchmarks", "docs", "examples", "src", "tests", "tools"}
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


@pytest.mark.parametrize("statement", ["import sunglint.train", "from sunglint.cli import main"])
def test_windows_is_refused_in_plain_words(statement):
    done = without({"fcntl", "pwd", "resource"}, f"sys.platform = 'win32'\n{statement}")
    last_line = done.stderr.splitlines()[-1]
    assert last_line == "ImportError: Sunglint runs on Linux and macOS. On Windows, use WSL."


def test_the_wheel_holds_the_package_alone_and_the_sdist_all_that_builds_and_tests_it(tmp_path):
    def build(kind, project):
        command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", tmp_path / kind]
        subprocess.run(command, cwd=project, check=True, capture_output=True)
        [path] = (tmp_path / kind).iterdir()
        return path

    def files(folder):
        found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        return {str(path) for path in found if "__pycache__" not in path.parts}

    name = f"sunglint-{metadata.version('sunglint')}"
    subprocess.run(["tar", "xf", build("sdist", CHECKOUT), "-C", tmp_path], check=True)
    sdist = tmp_path / name
    assert {path.name for path in sdist.iterdir() if path.is_dir()} <= SDIST_FOLDERS
    assert files(sdist / "tests") == files(CHECKOUT / "tests")

    with zipfile.ZipFile(build("wheel", sdist)) as wheel:
        names = set(wheel.namelist())
        assert wheel.read(f"{name}.dist-info/licenses/LICENSE") == (sdist / "LICENSE").read_bytes()
        assert b"sunglint = sunglint.cli:main" in wheel.read(f"{name}.dist-info/entry_points.txt")
    package = {each for each in names if not each.startswith(f"{name}.dist-info/")}
    assert package == files(CHECKOUT / "src")
    static = {each for each in package if each.startswith("sunglint/dashboard/_static/")}
    assert {Path(each).suffix for each in static} == {".css", ".html", ".js", ".svg"}
    assert {each for each in package - static if not each.endswith(".py")} == {"sunglint/py.typed"}
