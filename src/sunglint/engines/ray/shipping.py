"""Packs Sunglint and its dependencies for nodes that lack them.

What is uploaded is a package named `sunglint` whose `__init__` is `shipped_init.py`. Ray puts it at
the front of each worker's path, so it runs before anything else of ours.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import platform
import shutil
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import sunglint

PACKAGE = os.path.dirname(os.path.realpath(sunglint.__file__))

# What a worker imports, and the oldest versions that do. Ray itself brings packaging and psutil.
WORKER_DEPENDENCIES = {"cloudpickle": "3.0", "msgspec": "0.19", "platformdirs": "4", "tblib": "3"}


def import_paths() -> list[str]:
    """The program's own part of `sys.path`. Workers find it wherever they share the disk."""
    installed = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
    paths = [os.path.abspath(path) for path in sys.path if os.path.isdir(path or ".")]
    # Ray puts each at the front in turn, where any copy of Sunglint would hide the one in use.
    return [
        path
        for path in paths[::-1]
        if not (path.startswith(installed) or os.path.isfile(f"{path}/sunglint/__init__.py"))
    ]


@contextlib.contextmanager
def staged() -> Iterator[list[str]]:
    """Yield the `py_modules` to upload, which exist until the block ends."""
    with tempfile.TemporaryDirectory(prefix="sunglint-") as scratch:
        root = Path(scratch, "sunglint")
        root.mkdir()
        shutil.copy(Path(__file__).with_name("shipped_init.py"), root / "__init__.py")
        for name in ("sunglint", *WORKER_DEPENDENCIES):
            spec = importlib.util.find_spec(name)
            assert spec is not None
            assert spec.origin is not None
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(os.path.dirname(spec.origin), root / "spare" / name, ignore=caches)
        manifest = {
            "sunglint": sunglint.__version__,
            "platform": [sysconfig.get_config_var("EXT_SUFFIX"), platform.machine()],
            "dependencies": {
                name: {"oldest": oldest, "driver": _version(name)}
                for name, oldest in WORKER_DEPENDENCIES.items()
            },
        }
        (root / "manifest.json").write_text(json.dumps(manifest))
        yield [str(root)]


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # This driver was itself started from a shipped copy.
        return str(importlib.import_module(name).__version__)
