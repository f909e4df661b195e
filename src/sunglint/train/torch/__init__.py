"""PyTorch's DistributedDataParallel on a group of workers."""

import importlib.util
from typing import TYPE_CHECKING

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "sunglint.train.torch needs PyTorch. Install it with: pip install torch", name="torch"
    )

from sunglint.train.torch._backend import TorchConfig
from sunglint.train.torch._prepare import (
    enable_reproducibility,
    get_device,
    get_devices,
    prepare_data_loader,
    prepare_model,
)
from sunglint.train.torch._trainer import TorchTrainer

__all__ = [
    "TorchConfig",
    "TorchTrainer",
    "enable_reproducibility",
    "get_device",
    "get_devices",
    "prepare_data_loader",
    "prepare_model",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"Sunglint does not provide train.torch.{name}. docs/train.md lists what it does."
        )
