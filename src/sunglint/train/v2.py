"""Makes Ray's long import paths, such as `train.v2._internal.execution.callback`, lead to ours.

`core.ray_alias.MOVED_PACKAGES` lists them. Each is the same module object as the one it leads to.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType

from sunglint.core.ray_alias import MOVED_PACKAGES

__path__: list[str] = []

_RAYS = "ray.train.v2"


def _package(name: str) -> ModuleType:
    if name not in sys.modules:
        _place(name, module_from_spec(ModuleSpec(name, None, is_package=True)))
    return sys.modules[name]


def _place(name: str, module: ModuleType) -> None:
    parent, _, last = name.rpartition(".")
    setattr(_package(parent), last, module)
    sys.modules[name] = module


for _theirs, _ours in MOVED_PACKAGES.items():
    if _theirs.startswith((f"{_RAYS}.api.", f"{_RAYS}._internal.")):
        _place(__name__ + _theirs.removeprefix(_RAYS), importlib.import_module(_ours))
