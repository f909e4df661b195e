"""Tells Accelerate, and so Transformers, that workers on CPUs are one group.

Unless asked for CPUs by name, it ignores their process group, and each trains a model of its own.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import distributed

from sunglint.train._worker.context import get_context
from sunglint.train.torch._prepare import get_device


def distribute_on_cpus() -> None:
    """Call this in a worker that has joined the process group."""
    if get_device().type != "cpu" or get_context().get_world_size() == 1:
        return
    # Also over a "false" that the driver inherited, as it does from `accelerate launch`.
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if accelerate := sys.modules.get("accelerate"):
        _join(accelerate)
    else:
        sys.meta_path.insert(0, _JoinsOnImport())


def _join(accelerate: ModuleType) -> None:
    """A bare PartialState() does not read the variable, and the first one decides for all."""
    # Without a group it would wait to form one. And a program may have its own accelerate.py.
    if distributed.is_initialized() and hasattr(accelerate, "PartialState"):
        accelerate.PartialState(cpu=True)


class _JoinsOnImport:
    """For a loop that imports Accelerate itself. Most never do, and importing it is slow."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "accelerate":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_join(module: ModuleType) -> None:
            execute(module)
            _join(module)

        loader.exec_module = execute_and_join
        return spec
