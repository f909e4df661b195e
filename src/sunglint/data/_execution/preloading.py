"""Finds the slow imports that a pool's actors will make, so that a template can make them once."""

from __future__ import annotations

import importlib.util
import io
import sys
import types
from typing import Any

import cloudpickle

from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef

_SLOW = ("torch", "torchvision", "timm", "transformers", "sklearn")

# Arrow imports pandas, if it is there, the first time that it converts an array.
DATA_MODULES = ("sunglint.data", *(["pandas"] if importlib.util.find_spec("pandas") else []))
"""What every worker of a dataset needs."""


def slow_modules(value: object) -> tuple[str, ...]:
    """Those that the value's code refers to. Only ones that this process has imported count,
    since a constructor may need to set a variable before it imports another."""
    imported = [name for name in _SLOW if name in sys.modules]
    if not imported:
        return ()
    finder = _Finder()
    finder.dump(value)
    return tuple(name for name in imported if name in finder.names)


class _Finder(cloudpickle.Pickler):  # type: ignore[misc]
    """Walks what would be sent, without the data."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
        self.names: set[str] = set()

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, types.CodeType):
            self.names.update(name.partition(".")[0] for name in value.co_names)
        package = self._note(value)
        if isinstance(value, type | types.FunctionType) and package not in ("__main__", "sunglint"):
            # It is sent by name, so a worker imports its module and all that the module imports.
            module = sys.modules.get(value.__module__)
            for each in list(getattr(module, "__dict__", {}).values()):
                self._note(each)
        ends_here = package in _SLOW or isinstance(value, ObjectRef | ActorHandle)
        return "" if ends_here else None

    def _note(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            module = value.__name__
        else:
            module = (value if issubclass(kind, type | types.FunctionType) else kind).__module__
        package = str(module).partition(".")[0]
        self.names.add(package)
        return package
