"""LightGBM's distributed training on a group of workers."""

from typing import TYPE_CHECKING

from sunglint.train._frameworks import require_framework

require_framework(__name__, "lightgbm")

from sunglint.train.lightgbm._backend import LightGBMConfig, get_network_params
from sunglint.train.lightgbm._callback import RayTrainReportCallback
from sunglint.train.lightgbm._frames import normalize_pandas_for_lightgbm
from sunglint.train.lightgbm._trainer import LightGBMTrainer

__all__ = [
    "LightGBMConfig",
    "LightGBMTrainer",
    "RayTrainReportCallback",
    "get_network_params",
    "normalize_pandas_for_lightgbm",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"Sunglint does not provide train.lightgbm.{name}. See docs/frameworks.md."
        )
