"""What a training loop calls, and the state behind it in the worker's process."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sunglint.train import _files
from sunglint.train._barrier import Message, Proceed, Reply, Report, Upload, Uploaded
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._config import check_type, refuse
from sunglint.train._metrics import without_tensors

if TYPE_CHECKING:
    from sunglint.data import DataIterator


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
        return self._experiment_name

    def get_world_size(self) -> int:
        return self._world_size

    def get_world_rank(self) -> int:
        return self._world_rank

    def get_local_world_size(self) -> int:
        return self._local_world_size

    def get_local_rank(self) -> int:
        return self._local_rank

    def get_node_rank(self) -> int:
        return self._node_rank


class WorkerRun:
    """One worker's part in one attempt."""

    def __init__(self, context: TrainContext, folder: str, checkpoint: Checkpoint | None) -> None:
        self.context = context
        self.checkpoint = checkpoint
        self.shards: dict[str, DataIterator] = {}
        self.outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        """To the controller. None says that the loop has ended."""
        self.inbox: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._folder = folder
        self._reporting = threading.Lock()
        self._interrupted = False

    def report(self, report: Report, checkpoint: Checkpoint | None) -> None:
        if checkpoint is not None:
            checkpoint._require_folder()
            if _files.is_within(self._folder, checkpoint.path):
                raise ValueError(
                    f"The checkpoint {checkpoint.path} holds the run's own folder, so it cannot be "
                    "copied there. Save each checkpoint in a folder of its own."
                )
        with self._reporting:
            if self._interrupted:
                raise RuntimeError(
                    "An earlier report() failed midway, so this rank is out of step with the "
                    "others. Let that error end the training loop."
                )
            self._interrupted = True
            reply = self._ask(report)
            if isinstance(reply, Upload):
                if checkpoint is not None:
                    _files.copy_folder(checkpoint.path, reply.folder)
                reply = self._ask(Uploaded())
            assert isinstance(reply, Proceed)
            self.checkpoint = reply.checkpoint or self.checkpoint
            self._interrupted = False

    def _ask(self, message: Message) -> Reply:
        self.outbox.put(message)
        return self.inbox.get()


_run: WorkerRun | None = None
_run_pid = 0


def begin_run(run: WorkerRun) -> None:
    global _run, _run_pid
    _run, _run_pid = run, os.getpid()


def current_run(caller: str) -> WorkerRun:
    if _run is None:
        raise RuntimeError(
            f"{caller}() works only inside a training loop that a trainer's fit() is running."
        )
    return _run


def report(
    metrics: Mapping[str, Any],
    checkpoint: Checkpoint | None = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: None = None,
    delete_local_checkpoint_after_upload: bool | None = None,
    checkpoint_upload_fn: None = None,
    validation: bool = False,
) -> None:
    """Record metrics and, optionally, a checkpoint. Every rank must call this equally often.

    It returns once all ranks have called it and the checkpoint is safely in the run's folder.
    The ranks' checkpoint files are merged; the metrics and the folder's name are rank 0's.
    """
    run = current_run("report")
    if os.getpid() != _run_pid:
        raise RuntimeError("report() must be called by the worker, not by a process it forked.")
    refuse(
        "report",
        checkpoint_upload_mode=checkpoint_upload_mode,
        delete_local_checkpoint_after_upload=delete_local_checkpoint_after_upload,
        checkpoint_upload_fn=checkpoint_upload_fn,
        validation=validation,
    )
    if not isinstance(metrics, Mapping):
        raise TypeError(f"metrics must be a dict, not {type(metrics).__name__}.")
    if checkpoint is not None:
        check_type(checkpoint, Checkpoint, "checkpoint")
    if checkpoint_dir_name is not None:
        _files.check_folder_name(checkpoint_dir_name, "checkpoint_dir_name")
    message = Report(without_tensors(metrics), checkpoint is not None, checkpoint_dir_name)
    run.report(message, checkpoint)


def get_context() -> TrainContext:
    """Return this worker's ranks and the size of its group."""
    return current_run("get_context").context


def get_checkpoint() -> Checkpoint | None:
    """Return the run's latest checkpoint, from this attempt or any before it."""
    return current_run("get_checkpoint").checkpoint


def get_dataset_shard(dataset_name: str | None = None, state_dict: None = None) -> DataIterator:
    """Return this rank's share of one of the trainer's `datasets`. Each pass is an epoch."""
    shards = current_run("get_dataset_shard").shards
    refuse("get_dataset_shard", state_dict=state_dict)
    if dataset_name is None and len(shards) == 1:
        return next(iter(shards.values()))
    if dataset_name is None or dataset_name not in shards:
        raise KeyError(
            f"The trainer has no dataset named {dataset_name!r}. Its datasets are {list(shards)}."
        )
    return shards[dataset_name]
