"""Shards a model with FullyShardedDataParallel, on GPUs or on CPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.fsdp import FullyShardedDataParallel


def shard(
    model: torch.nn.Module, device: torch.device | None, arguments: Mapping[str, Any]
) -> torch.nn.Module:
    """FSDP moves the model to `device` part by part. Unless told, it refuses a CPU."""
    sharded = FullyShardedDataParallel(model, **{"device_id": device, **arguments})
    skip_offloading_on_cpus(sharded)
    return sharded


def skip_offloading_on_cpus(model: torch.nn.Module) -> None:
    """Keep `FullStateDictConfig(offload_to_cpu=True)` from crashing the process.

    FSDP copies the weights to the CPU and frees the originals. On a CPU, those are the same memory.
    """
    for module in FullyShardedDataParallel.fsdp_modules(model):
        handle = getattr(module, "_handle", None)
        if handle is not None and handle.device.type == "cpu":
            handle.to_cpu = contextlib.nullcontext
