"""Stands in for `sunglint` on a cluster's nodes, until it has found the real one.

What a node has installed comes first, and must agree with the driver. What it lacks comes from the
folder `spare` beside this file. This cannot import anything of Sunglint's.
"""

import importlib.util
import json
import os
import platform
import runpy
import socket
import sys
import sysconfig
from importlib import metadata
from typing import Any, NoReturn


def _refuse(difference: str) -> NoReturn:
    raise ImportError(f"Sunglint cannot run on this node ({socket.gethostname()}): {difference}")


def _check_dependency(name: str, versions: dict[str, str], driver_platform: list[str]) -> None:
    from packaging.version import Version

    try:
        installed = metadata.version(name)
    except metadata.PackageNotFoundError:
        own_platform = [sysconfig.get_config_var("EXT_SUFFIX"), platform.machine()]
        if name == "msgspec" and own_platform != driver_platform:
            _refuse(
                f"it lacks msgspec, and the driver's was built for {' '.join(driver_platform)} "
                f"while the node is {' '.join(own_platform)}. Install Sunglint on the node."
            )
        return
    if Version(installed) < Version(versions["oldest"]):
        _refuse(
            f"the node has {name} {installed} and the driver has {versions['driver']}. "
            f"Install {name}>={versions['oldest']} on the node."
        )


def _import_real_package(here: str, manifest: dict[str, Any]) -> None:
    for name, versions in manifest["dependencies"].items():
        _check_dependency(name, versions, manifest["platform"])

    stand_in, path = sys.modules.pop("sunglint"), list(sys.path)
    spare = os.path.join(here, "spare")
    try:
        # A job that was submitted by another job has the stand-ins of both.
        others = [p for p in path if not os.path.isdir(os.path.join(p, "sunglint", "spare"))]
        sys.path[:] = [*others, spare]
        spec = importlib.util.find_spec("sunglint")
    finally:
        sys.path[:] = [*path, spare]
        sys.modules["sunglint"] = stand_in
    assert spec is not None
    assert spec.origin is not None
    assert spec.loader is not None
    version_file = os.path.join(os.path.dirname(spec.origin), "_version.py")
    found = runpy.run_path(version_file)["__version__"]
    if found != manifest["sunglint"]:
        _refuse(
            f"the node has Sunglint {found} and the driver has {manifest['sunglint']}. Install the "
            "same version on both, or remove it from the node so that the driver's is sent there."
        )
    sys.modules["sunglint"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "sunglint":
    with open(os.path.join(os.path.dirname(__file__), "manifest.json")) as _file:
        _import_real_package(os.path.dirname(__file__), json.load(_file))
