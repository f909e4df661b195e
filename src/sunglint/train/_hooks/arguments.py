"""The values that hooks are given, apart from states and scaling decisions."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sunglint.train._checkpoint import Checkpoint
    from sunglint.train._config import RunConfig, ScalingConfig
    from sunglint.train._data_config import DataConfig
    from sunglint.train.backend import BackendConfig


class FailureDecision(Enum):
    """What the run does about a failure."""

    RETRY = "RETRY"
    RAISE = "RAISE"


@dataclass(frozen=True)
class TrainRunContext:
    """What the trainer was given, and an id that is new for each `fit()`."""

    run_id: str
    run_config: RunConfig
    train_loop_config: dict[str, Any] | None
    scaling_config: ScalingConfig
    backend_config: BackendConfig
    dataset_config: DataConfig

    def get_run_config(self) -> RunConfig:
        """The same as `run_config`."""
        return self.run_config


@dataclass(frozen=True)
class WorkerGroupContext:
    """The group that one attempt asks for."""

    run_attempt_id: str
    num_workers: int
    resources_per_worker: dict[str, float]
    placement_strategy: str
    label_selector: list[dict[str, str]] | None
    """One for each worker."""


@dataclass(frozen=True)
class TrainingReport:
    """One `report()` of the whole group: the stored checkpoint, and rank 0's metrics."""

    checkpoint: Checkpoint | None
    metrics: dict[str, Any]
    validation: bool = False


@dataclass(frozen=True)
class WorkerStatus:
    """What is known of one rank."""

    running: bool
    error: BaseException | None = None
    training_report: TrainingReport | None = None
    return_value: Any = None


@dataclass(frozen=True)
class WorkerGroupPollStatus:
    """What is known of each rank."""

    worker_statuses: dict[int, WorkerStatus]

    @property
    def errors(self) -> dict[int, BaseException]:
        """The error of each rank that has one."""
        statuses = self.worker_statuses.items()
        return {rank: status.error for rank, status in statuses if status.error is not None}

    @property
    def finished(self) -> bool:
        """Whether no rank is still in its training loop."""
        return not any(status.running for status in self.worker_statuses.values())
