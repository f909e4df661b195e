"""Hugging Face's `Trainer` in a TorchTrainer's loop."""

from sunglint.train._frameworks import require_framework

require_framework(__name__, "transformers")
require_framework(__name__, "accelerate")
require_framework(__name__, "torch")

from sunglint.train.huggingface.transformers._prepare import prepare_trainer
from sunglint.train.huggingface.transformers._report import RayTrainReportCallback

__all__ = ["RayTrainReportCallback", "prepare_trainer"]
