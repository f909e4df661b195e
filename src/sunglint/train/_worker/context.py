"""What a training loop calls."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from sunglint.core.arguments import check_type
from sunglint.core.resources import check_amount
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._storage.layout import Storage, check_checkpoint_name
from sunglint.train._storage.metric_values import storable, without_tensors
from sunglint.train._validation.config import ValidationTaskConfig, request_from
from sunglint.train._worker.messages import Ask, Call, Meet, Note, Report
from sunglint.train._worker.report_types import (
    CheckpointConsistencyMode,
    CheckpointUploadMode,
    ReportedCheckpoint,
)
from sunglint.train._worker.uploads import Shipment

if TYPE_CHECKING:
    from sunglint.data import DataIterator
    from sunglint.train._scaling.preemption import PreemptionInfo
    from sunglint.train._worker.rank import Rank

logger = logging.getLogger("sunglint.train")

_SEVERITIES = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}


@dataclass(frozen=True)
class TrainContext:
    """A worker's place in its run. "Local" means among the workers on its node."""

    _experiment_name: str
    _world_size: int
    _world_rank: int
    _local_world_size: int
    _local_rank: int
    _node_rank: int

    def get_experiment_name(self) -> str:
        """`RunConfig.name`."""
        return self._experiment_name

    def get_world_size(self) -> int:
        """How many workers train in this attempt."""
        return self._world_size

    def get_world_rank(self) -> int:
        """This worker's number among them, from 0."""
        return self._world_rank

    def get_local_world_size(self) -> int:
        """How many of them are on this node."""
        return self._local_world_size

    def get_local_rank(self) -> int:
        """This worker's number among those on its node, from 0."""
        return self._local_rank

    def get_node_rank(self) -> int:
        """This node's number among those that have workers. Rank 0's is 0."""
        return self._node_rank

    def get_storage(self) -> Storage:
        """The run's folder: `experiment_fs_path` on `storage_filesystem`."""
        return current_run("get_storage").storage

    def get_metadata(self) -> NoReturn:
        """Removed from Ray Train: raises DeprecationWarning."""
        _removed("get_metadata", "Pass the values in train_loop_config.")

    def get_trial_name(self) -> NoReturn:
        """Removed from Ray Train: raises DeprecationWarning."""
        _removed("get_trial_name", "Use get_experiment_name().")

    def get_trial_id(self) -> NoReturn:
        """Removed from Ray Train: raises DeprecationWarning."""
        _removed("get_trial_id", "Use get_experiment_name().")

    def get_trial_resources(self) -> NoReturn:
        """Removed from Ray Train: raises DeprecationWarning."""
        _removed("get_trial_resources", "Use get_runtime_context().get_assigned_resources().")

    def get_trial_dir(self) -> NoReturn:
        """Removed from Ray Train: raises DeprecationWarning."""
        _removed("get_trial_dir", "Use get_storage().experiment_fs_path.")


def _removed(name: str, advice: str) -> NoReturn:
    raise DeprecationWarning(f"TrainContext.{name}() is deprecated. {advice}")


_run: Rank | None = None


def set_run(run: Rank | None) -> None:
    global _run
    _run = run


def has_run() -> bool:
    return _run is not None


def current_run(caller: str) -> Rank:
    if _run is None:
        raise RuntimeError(
            f"{caller}() works only inside a training loop that a trainer's fit() is running."
        )
    return _run


def call_site() -> str:
    """The file and line from which the user called the function that calls this."""
    frame = sys._getframe(1)
    frame = frame.f_back or frame
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: CheckpointUploadMode = CheckpointUploadMode.SYNC,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: Callable[[Checkpoint, str], Checkpoint] | None = None,
    validation: bool | ValidationTaskConfig = False,
) -> None:
    """Record metrics and, optionally, a checkpoint. Every rank must call this equally often.

    It returns once all ranks have called it and, unless the mode is ASYNC, the checkpoint is safe
    in the run's folder. The ranks' files are merged; its metrics and its name are rank 0's.

    `checkpoint_upload_fn(checkpoint, name)` replaces the copying, and returns a Checkpoint
    inside the run's folder. The original is deleted afterwards by default only with ASYNC.

    With `validation`, the trainer's ValidationConfig measures the checkpoint once it is stored.
    """
    run, mode = current_run("report"), checkpoint_upload_mode
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, not {type(metrics).__name__}.")
    if checkpoint_dir_name is not None:
        check_checkpoint_name(checkpoint_dir_name)
    check_type(mode, CheckpointUploadMode, "checkpoint_upload_mode")
    in_background = mode is CheckpointUploadMode.ASYNC
    if (delete := delete_local_checkpoint_after_upload) is None:
        delete = in_background
    check_type(delete, bool, "delete_local_checkpoint_after_upload")
    if checkpoint_upload_fn is not None:
        if not callable(checkpoint_upload_fn):
            raise TypeError(
                f"checkpoint_upload_fn must be a function, not {checkpoint_upload_fn!r}."
            )
        if mode is CheckpointUploadMode.NO_UPLOAD:
            raise ValueError("With NO_UPLOAD, checkpoint_upload_fn would never be called.")
    shipment = None
    if checkpoint is not None:
        check_type(checkpoint, Checkpoint, "checkpoint")
        shipment = Shipment(checkpoint, mode, checkpoint_upload_fn, delete)
    request = None
    if validation:
        request = request_from(validation)
        if not run.can_validate:
            raise ValueError("report(validation=...) needs a validation_config on the trainer.")
        if checkpoint is None:
            raise ValueError("report(validation=...) needs a checkpoint, from the same rank.")
    message = Report(
        call_site(),
        without_tensors(metrics),
        checkpoint_dir_name,
        in_background=in_background,
        validation=request,
    )
    run.report(message, shipment)


def get_context() -> TrainContext:
    """Return this worker's ranks and the size of its group."""
    return current_run("get_context").context


def get_checkpoint() -> Checkpoint | None:
    """Return the run's latest stored checkpoint, from this attempt or any before it."""
    return current_run("get_checkpoint").checkpoint


def get_all_reported_checkpoints(
    consistency_mode: CheckpointConsistencyMode = CheckpointConsistencyMode.VALIDATED,
    timeout_s: float | None = None,
) -> list[ReportedCheckpoint]:
    """Return the checkpoints that the run keeps, worst or oldest first. Any one rank may ask.

    It waits for the uploads of all earlier reports, and with VALIDATED for their validations.
    After `timeout_s`, it returns what is stored.
    """
    run = current_run("get_all_reported_checkpoints")
    check_type(consistency_mode, CheckpointConsistencyMode, "consistency_mode")
    if timeout_s is not None:
        timeout_s = check_amount(timeout_s, "timeout_s")
    question = Ask(timeout_s, consistency_mode is CheckpointConsistencyMode.VALIDATED)
    listing: list[ReportedCheckpoint] = run.ask("get_all_reported_checkpoints()", question)
    return listing


def get_preemption_info() -> PreemptionInfo | None:
    """Return which ranks are about to lose their nodes, or None. Every rank must call this.

    All ranks get the same answer, so they can agree to report a last checkpoint.
    """
    message = Meet(call_site(), Call.PREEMPTION)
    info: PreemptionInfo | None = current_run("get_preemption_info").ask(
        message.call.value, message
    )
    return info


def annotate(
    message: str,
    severity: Literal["info", "warning", "error"] = "info",
    rank_zero_only: bool = True,
    **fields: Any,
) -> None:
    """Mark a moment in the rank's log, the run's journal and the history. It is no barrier."""
    run = current_run("annotate")
    check_type(message, str, "message")
    if severity not in _SEVERITIES:
        raise ValueError(f'severity must be "info", "warning" or "error", not {severity!r}.')
    if not rank_zero_only or run.context.get_world_rank() == 0:
        fields = storable(fields)
        logger.log(_SEVERITIES[severity], "%s%s", message, f" {json.dumps(fields)}" * bool(fields))
        run.ask("annotate()", Note({"message": message, "severity": severity, "fields": fields}))


def get_dataset_shard(
    dataset_name: str | None = None,
    state_dict: Mapping[str, Any] | None = None,
    *,
    split: bool = True,
) -> DataIterator:
    """Return this rank's share of one of the trainer's `datasets`. Each pass is an epoch.

    It goes on from where the shard's `state_dict()` was taken. `split=False` gives every row.
    """
    return current_run("get_dataset_shard").datasets.get(dataset_name, state_dict, split)
