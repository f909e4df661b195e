"""Adapts a model and a data loader to the worker that they are in."""

from __future__ import annotations

import logging
import os
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from sunglint.core import device as worker_device
from sunglint.core import session
from sunglint.core.torch_transfer import Transfer, move
from sunglint.train._worker.context import current_run

logger = logging.getLogger("sunglint.train")

_LOADER_SETTINGS = (
    *("batch_size", "num_workers", "collate_fn", "pin_memory", "drop_last", "timeout"),
    *("worker_init_fn", "multiprocessing_context", "generator", "prefetch_factor"),
    *("persistent_workers", "in_order"),
)

_seed: int | None = None


def get_device() -> torch.device:
    """Return the device of this training worker."""
    current_run("get_device")
    return torch.device(worker_device.current() or "cpu")


def get_devices() -> list[torch.device]:
    """Return all of this worker's GPUs, or its one device if it has none."""
    first = get_device()
    own = session.engine().identity().gpu_ids
    if first.type != "cuda" or len(own) < 2:
        return [first]
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    return [torch.device("cuda", visible.index(gpu)) for gpu in own]


def enable_reproducibility(seed: int = 0) -> None:
    """Seed torch, NumPy, `random` and the loaders prepared from now on, in this worker.

    Torch then raises on an operation that has no deterministic form.
    """
    global _seed
    current_run("enable_reproducibility")
    np.random.seed(seed)  # First, because it is the strictest about its seed.
    random.seed(int(seed))
    torch.manual_seed(seed)
    _seed = int(seed)
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    # Without a fixed workspace, cuBLAS is not deterministic.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def forget_seed() -> None:
    global _seed
    _seed = None


def prepare_model(
    model: torch.nn.Module,
    move_to_device: bool | torch.device = True,
    parallel_strategy: str | None = "ddp",
    parallel_strategy_kwargs: dict[str, Any] | None = None,
) -> torch.nn.Module:
    """Move the model to this worker's device and, with several workers, wrap it in DDP or FSDP."""
    size = current_run("prepare_model").context.get_world_size()
    if parallel_strategy not in ("ddp", "fsdp", None):
        raise ValueError(
            f"Sunglint does not support parallel_strategy={parallel_strategy!r}. "
            'Use "ddp", "fsdp" or None.'
        )
    device = move_to_device if isinstance(move_to_device, torch.device) else get_device()
    if parallel_strategy == "fsdp" and size > 1:
        from sunglint.train.torch._fsdp import shard  # FSDP is slow to import.

        stays = not move_to_device and device.type != "cpu"
        return shard(model, None if stays else device, parallel_strategy_kwargs or {})
    if move_to_device:
        model = model.to(device)
    if parallel_strategy is None or size == 1:
        return model
    on_gpu = {"device_ids": [device], "output_device": device} if device.type == "cuda" else {}
    arguments: dict[str, Any] = on_gpu | (parallel_strategy_kwargs or {})
    return DistributedDataParallel(model, **arguments)


def prepare_data_loader(
    data_loader: DataLoader[Any],
    add_dist_sampler: bool = True,
    move_to_device: bool = True,
    auto_transfer: bool = True,
) -> DataLoader[Any]:
    """Give this rank its own share of the loader's dataset, on this worker's device.

    To shuffle anew, call `loader.sampler.set_epoch(epoch)` before each epoch. A loader that has
    a DistributedSampler or an IterableDataset is not split. With `auto_transfer`, the next batch
    is copied to the GPU while this one is in use. Give the loader `pin_memory=True` for that.
    """
    size = current_run("prepare_data_loader").context.get_world_size()
    is_split = isinstance(data_loader.sampler, DistributedSampler)
    is_stream = isinstance(data_loader.dataset, IterableDataset)
    if add_dist_sampler and size > 1 and not is_split and not is_stream:
        data_loader = _with_distributed_sampler(data_loader)
    if move_to_device and (device := get_device()).type != "cpu":
        return DeviceLoader(data_loader, device, auto_transfer)
    return data_loader


def _with_distributed_sampler(loader: DataLoader[Any]) -> DataLoader[Any]:
    if loader.batch_sampler is not None and loader.batch_size is None:
        raise ValueError(
            "A loader with its own batch_sampler cannot be split among ranks. Make that sampler "
            "yield only this rank's batches, and pass add_dist_sampler=False."
        )
    if not _draws_each_row_once(loader):
        logger.warning(
            "prepare_data_loader() replaces the loader's %s with one that draws from the whole "
            "dataset. Pass add_dist_sampler=False to keep it.",
            type(loader.sampler).__name__,
        )
    shuffle = not isinstance(loader.sampler, SequentialSampler)
    settings = {name: getattr(loader, name) for name in _LOADER_SETTINGS if hasattr(loader, name)}
    if _seed is not None:  # Torch seeds the loader's processes from this generator.
        settings["generator"] = torch.Generator().manual_seed(_seed)
    sampler: DistributedSampler[Any] = DistributedSampler(loader.dataset, shuffle=shuffle)
    return DataLoader(loader.dataset, sampler=sampler, **settings)


def _draws_each_row_once(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) is SequentialSampler


class DeviceLoader(DataLoader[Any]):
    """A loader whose batches arrive on a device. It is a DataLoader, for libraries that check."""

    def __init__(self, loader: DataLoader[Any], device: torch.device, ahead: bool) -> None:
        self._loader = loader
        self._device = device
        self._transfer = Transfer(device) if ahead and device.type == "cuda" else None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._transfer is None:
            return (move(batch, self._device) for batch in self._loader)
        return _one_ahead(iter(self._loader), self._transfer)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "_loader" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._loader, name)


def _one_ahead(batches: Iterator[Any], transfer: Transfer) -> Iterator[Any]:
    sent = map(transfer.send, batches)
    upcoming = next(sent, None)
    while upcoming is not None:
        batch, upcoming = transfer.receive(upcoming), next(sent, None)
        yield batch
