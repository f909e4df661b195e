"""XGBoost's distributed training on a group of workers."""

from typing import TYPE_CHECKING

from sunglint.train._frameworks import require_framework

require_framework(__name__, "xgboost")

from sunglint.train.xgboost._backend import XGBoostConfig
from sunglint.train.xgboost._callback import RayTrainReportCallback
from sunglint.train.xgboost._trainer import XGBoostTrainer

__all__ = ["RayTrainReportCallback", "XGBoostConfig", "XGBoostTrainer"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise AttributeError(
            f"Sunglint does not provide train.xgboost.{name}. See docs/frameworks.md."
        )
