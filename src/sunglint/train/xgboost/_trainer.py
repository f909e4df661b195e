"""The trainer for XGBoost."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from sunglint.core.arguments import check_type
from sunglint.train import DataConfig, RunConfig, ScalingConfig, ValidationConfig
from sunglint.train._boosting import BoostingTrainer
from sunglint.train.xgboost._backend import XGBoostConfig

if TYPE_CHECKING:
    from sunglint.data import Dataset


class XGBoostTrainer(BoostingTrainer):
    """Runs a loop on workers in which `xgboost.train` makes one model from all their shards.

    Without a `dataset_config`, no row is dropped to make the shards equal. The arguments from
    `metadata` on were removed from Ray Train, and raise DeprecationWarning.
    """

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any] | None = None,
        *,
        train_loop_config: dict[str, Any] | None = None,
        xgboost_config: XGBoostConfig | None = None,
        scaling_config: ScalingConfig | None = None,
        run_config: RunConfig | None = None,
        datasets: Mapping[str, Dataset] | None = None,
        dataset_config: DataConfig | None = None,
        validation_config: ValidationConfig | None = None,
        metadata: None = None,
        resume_from_checkpoint: None = None,
        label_column: None = None,
        params: None = None,
        num_boost_round: None = None,
    ) -> None:
        xgboost_config = xgboost_config or XGBoostConfig()
        check_type(xgboost_config, XGBoostConfig, "xgboost_config")
        super().__init__(
            train_loop_per_worker,
            {"label_column": label_column, "params": params, "num_boost_round": num_boost_round},
            train_loop_config=train_loop_config,
            backend_config=xgboost_config,
            scaling_config=scaling_config,
            run_config=run_config,
            datasets=datasets,
            dataset_config=dataset_config,
            validation_config=validation_config,
            metadata=metadata,
            resume_from_checkpoint=resume_from_checkpoint,
        )
