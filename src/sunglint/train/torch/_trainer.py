"""The trainer for PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sunglint.core.arguments import check_type
from sunglint.train._config import RunConfig, ScalingConfig
from sunglint.train._data_config import DataConfig
from sunglint.train._validation.config import ValidationConfig
from sunglint.train.data_parallel_trainer import DataParallelTrainer
from sunglint.train.torch._backend import TorchConfig

if TYPE_CHECKING:
    from sunglint.data import Dataset


class TorchTrainer(DataParallelTrainer):
    """A DataParallelTrainer whose workers begin in one `torch.distributed` process group."""

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        train_loop_config: dict[str, Any] | None = None,
        torch_config: TorchConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Dataset] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: None = None,
        resume_from_checkpoint: None = None,
    ) -> None:
        torch_config = torch_config or TorchConfig()
        check_type(torch_config, TorchConfig, "torch_config")
        super().__init__(
            train_loop_per_worker,
            train_loop_config=train_loop_config,
            backend_config=torch_config,
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )
