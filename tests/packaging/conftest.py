"""Empty environments outside the checkout. Filling them needs the package index."""

import itertools
import os
import pwd
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from uv import find_uv_bin

CHECKOUT = Path(__file__).parents[2]
# They would lead a program to the checkout, or make it compile every module at every start.
LEFT_OUT = ("PYTHONPATH", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE", "CI", "PYTEST_CURRENT_TEST")
VARIABLES = {name: value for name, value in os.environ.items() if name not in LEFT_OUT}
NOBODY = pwd.getpwnam("nobody")
AS_NOBODY = {"user": NOBODY.pw_uid, "group": NOBODY.pw_gid, "extra_groups": []}


def run(*command, env=VARIABLES, **options):
    done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def find_python(version, workspace, user):
    """One that `user` can run: from PATH, from pyenv, or else from conda-forge."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    prefix = workspace / f"python-{version}"
    on_path = shutil.which(f"python{version}")
    for python in [on_path, *pyenv.glob(f"versions/{version}.*/bin/python"), prefix / "bin/python"]:
        try:
            if (
                python
                and not subprocess.run([python, "-V"], capture_output=True, **user).returncode
            ):
                return python
        except OSError:
            continue
    assert shutil.which("micromamba"), f"Install Python {version}, or micromamba, which can."
    channel = ["--override-channels", "-c", "conda-forge"]
    run("micromamba", "create", "-yq", "--no-pyc", "-p", prefix, *channel, f"python={version}")
    return prefix / "bin/python"


class Environment:
    """A virtual environment with nothing in it, not even pip, and a home folder beside it."""

    def __init__(self, folder, python, user):
        self.folder = folder
        self.python = folder / "venv/bin/python"
        self.sunglint = folder / "venv/bin/sunglint"
        self._user = user
        (folder / "home").mkdir(parents=True)
        run(python, "-m", "venv", "--without-pip", folder / "venv")
        [self.site_packages] = folder.glob("venv/lib/*/site-packages")
        home = {"HOME": str(folder / "home"), "SUNGLINT_HOME": str(folder / "home/sunglint")}
        self.variables = VARIABLES | home

    def install(self, *requirements):
        """With uv, which is far quicker than pip."""
        run(find_uv_bin(), "pip", "install", "-p", self.python, *requirements, cwd=self.folder)

    def pip_install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        run(*pip, "install", "--no-compile", *arguments, cwd=self.folder)

    def installed(self):
        """The version of each distribution, by name."""
        found = (each.stem.split("-") for each in self.site_packages.glob("*.dist-info"))
        return {re.sub(r"[_.]", "-", name).lower(): version for name, version in found}

    def run(self, *command, **variables):
        """Return the output of a command that must succeed."""
        if self._user:
            for folder, _, _ in os.walk(self.folder):
                os.chown(folder, NOBODY.pw_uid, NOBODY.pw_gid)
        return run(*command, cwd=self.folder, env=self.variables | variables, **self._user)


@pytest.fixture(scope="session")
def workspace(request):
    """Not under pytest's own folder, which other users cannot enter. Kept if a test fails."""
    folder = Path(tempfile.mkdtemp(prefix="sunglint-package-"))
    folder.chmod(0o755)
    yield folder
    if not request.session.testsfailed:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def new_environment(workspace):
    """`new_environment("3.10", unprivileged=True)`; by default, this Python and this user."""
    numbers = itertools.count()

    def new_environment(version=None, unprivileged=False):
        user = AS_NOBODY if unprivileged and os.geteuid() == 0 else {}
        python = find_python(version, workspace, user) if version else sys.executable
        return Environment(workspace / str(next(numbers)), python, user)

    return new_environment


@pytest.fixture(scope="session")
def sdist(workspace):
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", workspace, cwd=CHECKOUT)
    [path] = workspace.glob("*.tar.gz")
    return path


@pytest.fixture(scope="session")
def sources(sdist, workspace):
    """The unpacked sdist."""
    with tarfile.open(sdist) as archive:
        archive.extractall(workspace, filter="data")
    return workspace / sdist.name.removesuffix(".tar.gz")


@pytest.fixture(scope="session")
def wheel(sources, workspace):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", workspace, cwd=sources)
    [path] = workspace.glob("*.whl")
    return path
