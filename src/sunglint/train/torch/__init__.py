"""PyTorch's DistributedDataParallel on a group of workers."""

from typing import TYPE_CHECKING

from sunglint.train._frameworks import require_framework

require_framework(__name__, "torch")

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
