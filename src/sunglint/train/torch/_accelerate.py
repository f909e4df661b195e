"""Tells Accelerate, and so Transformers, that workers on CPUs are one group.

Unless asked for CPUs by name, it ignores their process group, and each trains a model of its own.
"""

from __future__ import annotations

import importlib.util
import os

from sunglint.train._worker.context import get_context
from sunglint.train.torch._prepare import get_device


def distribute_on_cpus(driver_uses_accelerate: bool) -> None:
    """Call this in a worker that has joined the process group."""
    if get_device().type != "cpu" or get_context().get_world_size() == 1:
        return
    # Also over a "false" that the driver inherited, as it does from `accelerate launch`.
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if driver_uses_accelerate and importlib.util.find_spec("accelerate"):
        from accelerate import PartialState

        # A bare PartialState() does not read the variable, and the first one decides for all.
        PartialState(cpu=True)
