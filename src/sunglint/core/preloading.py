"""Finds the slow imports that a class's actors will make, so that a template can make them once."""

from __future__ import annotations

import io
import os
import sys
import types
from collections.abc import Mapping
from typing import Any

import cloudpickle

from sunglint.core import session
from sunglint.core.actor_handle import ActorHandle
from sunglint.core.refs import ObjectRef

_SLOW = ("torch", "torchvision", "timm", "transformers", "sentence_transformers", "sklearn")
TRANSFORMERS_MODULES = (
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
"""`import transformers` loads almost nothing until a name in it is used."""
_READ_AT_IMPORT = (
    *("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "TIMM_", "SKLEARN_"),
    *("TORCH_", "PYTORCH_", "OMP_", "MKL_", "OPENBLAS_"),
)
"""How the names begin of variables that take effect only if they are set before those imports."""


def slow_modules(value: object, apart: tuple[type, ...] = ()) -> tuple[str, ...]:
    """Those that the value's code refers to, leaving out objects of the `apart` types.

    Only ones that this process has imported count, since a constructor may need to set a variable
    before it imports another. For that reason there are none if the code names such a variable,
    or if one has changed since the session began: a module that workers import may be setting it.
    """
    imported = [name for name in _SLOW if name in sys.modules]
    if not imported or _settings_have_changed():
        return ()
    finder = _Finder(apart)
    finder.dump(value)
    if finder.names_a_setting:
        return ()
    found = tuple(name for name in imported if name in finder.names)
    has_models = "transformers" in found and "torch" in imported
    return found + TRANSFORMERS_MODULES if has_models else found


def slow_modules_are_installed() -> bool:
    """False if this process has one from a checkout, which a template may miss, or keep stale."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in _SLOW)
    return all("/site-packages/" in file or "/dist-packages/" in file for file in files if file)


def _settings_have_changed() -> bool:
    def settings(variables: Mapping[str, str]) -> dict[str, str]:
        return {name: variables[name] for name in variables if name.startswith(_READ_AT_IMPORT)}

    return session.is_initialized() and settings(os.environ) != settings(session.variables_at_start)


class _Finder(cloudpickle.Pickler):  # type: ignore[misc]
    """Walks what would be sent, without the data."""

    def __init__(self, apart: tuple[type, ...]) -> None:
        super().__init__(io.BytesIO(), protocol=5, buffer_callback=lambda _: None)
        self.names: set[str] = set()
        self.names_a_setting = False
        self._apart = (ObjectRef, ActorHandle, *apart)

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, types.CodeType):
            self.names.update(name.partition(".")[0] for name in value.co_names)
            if "environ" in value.co_names:
                texts = (each for each in value.co_consts if isinstance(each, str))
                self.names_a_setting |= any(text.startswith(_READ_AT_IMPORT) for text in texts)
        package = self._note(value)
        if isinstance(value, type | types.FunctionType) and package not in ("__main__", "sunglint"):
            # It is sent by name, so a worker imports its module and all that the module imports.
            module = sys.modules.get(value.__module__)
            for each in list(getattr(module, "__dict__", {}).values()):
                self._note(each)
        ends_here = package in _SLOW or isinstance(value, self._apart)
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
