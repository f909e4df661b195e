"""PyTorch's DistributedDataParallel on a group of workers."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        "sunglint.train.torch needs PyTorch. Install it with: pip install torch", name="torch"
    )

from sunglint.train.torch._backend import TorchConfig
from sunglint.train.torch._prepare import get_device, prepare_data_loader, prepare_model
from sunglint.train.torch._trainer import TorchTrainer

__all__ = ["TorchConfig", "TorchTrainer", "get_device", "prepare_data_loader", "prepare_model"]
