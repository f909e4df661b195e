"""Data-parallel training that survives crashes, through Ray Train's API."""

import importlib
from typing import TYPE_CHECKING, Any

from sunglint.core.extras import require_extra
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._config import (
    CheckpointConfig,
    FailureConfig,
    LoggingConfig,
    RunConfig,
    ScalingConfig,
)
from sunglint.train._data_config import DataConfig
from sunglint.train._errors import ControllerError, TrainingFailedError, WorkerGroupError
from sunglint.train._faults import Fault, FaultKind
from sunglint.train._result import Result
from sunglint.train._scaling.preemption import PreemptionError, PreemptionInfo
from sunglint.train._validation.config import ValidationConfig, ValidationFn, ValidationTaskConfig
from sunglint.train._worker.context import (
    TrainContext,
    annotate,
    get_all_reported_checkpoints,
    get_checkpoint,
    get_context,
    get_dataset_shard,
    get_preemption_info,
    report,
)
from sunglint.train._worker.report_types import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
    ReportedCheckpointStatus,
)
from sunglint.train.backend import BackendConfig
from sunglint.train.callback import UserCallback

require_extra("train", "numpy", "pyarrow")

__all__ = [
    "BackendConfig",
    "Checkpoint",
    "CheckpointConfig",
    "CheckpointConsistencyMode",
    "CheckpointUploadMode",
    "ControllerError",
    "DataConfig",
    "FailureConfig",
    "Fault",
    "FaultKind",
    "LoggingConfig",
    "PreemptionError",
    "PreemptionInfo",
    "ReportedCheckpoint",
    "ReportedCheckpointStatus",
    "Result",
    "RunConfig",
    "ScalingConfig",
    "TrainContext",
    "TrainingFailedError",
    "UserCallback",
    "ValidationConfig",
    "ValidationFn",
    "ValidationTaskConfig",
    "WorkerGroupError",
    "annotate",
    "get_all_reported_checkpoints",
    "get_checkpoint",
    "get_context",
    "get_dataset_shard",
    "get_preemption_info",
    "report",
]

if TYPE_CHECKING:
    from sunglint.train import collective as collective
    from sunglint.train import torch as torch
else:
    _FRAMEWORKS = ("huggingface", "lightgbm", "lightning", "torch", "xgboost")

    def __getattr__(name: str) -> Any:
        if name in (*_FRAMEWORKS, "collective", "data_parallel_trainer", "v2"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(
            f"sunglint.train has no attribute {name!r}. "
            "docs/train.md lists the parts of Ray Train that Sunglint provides."
        )
