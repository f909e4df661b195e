"""The values that `report()` and `get_all_reported_checkpoints()` take and give."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import Any

from sunglint.train._checkpoint import Checkpoint


class CheckpointUploadMode(Enum):
    """How a reported checkpoint gets into the run's folder."""

    ASYNC = "ASYNC"
    """On a side thread, while training goes on. The files must stay until they are copied."""
    SYNC = "SYNC"
    """Before `report()` returns."""
    NO_UPLOAD = "NO_UPLOAD"
    """The training loop has put it there."""


class CheckpointConsistencyMode(Enum):
    """What `get_all_reported_checkpoints()` waits for: uploads, or validations too."""

    COMMITTED = "COMMITTED"
    VALIDATED = "VALIDATED"


class ReportedCheckpointStatus(Enum):
    """COMMITTED means stored, with no validation asked for. The others follow a validation."""

    COMMITTED = "COMMITTED"
    PENDING_VALIDATION = "PENDING_VALIDATION"
    VALIDATED = "VALIDATED"
    VALIDATION_TIMEOUT = "VALIDATION_TIMEOUT"
    VALIDATION_FAILED = "VALIDATION_FAILED"


@dataclass
class ReportedCheckpoint:
    """A checkpoint that the run still keeps, with its report's metrics and its validation's."""

    checkpoint: Checkpoint
    metrics: dict[str, Any]
    status: ReportedCheckpointStatus
    reason: str | None = None
    """Why its validation failed or timed out."""
