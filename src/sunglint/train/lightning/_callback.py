"""Reports a Lightning checkpoint and its metrics at the end of an epoch."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import psutil

from sunglint.core.arguments import check_count, check_type
from sunglint.core.context import get_runtime_context
from sunglint.train import Checkpoint, CheckpointUploadMode, ValidationTaskConfig, report


class ReportsEpochs:
    """Reports `trainer.callback_metrics`, `epoch`, `step` and a checkpoint, as an epoch ends.

    It does so every `checkpoint_frequency` epochs. The other two arguments go to `report()`.
    To resume, give `Trainer.fit` the checkpoint's file CHECKPOINT_NAME as its `ckpt_path`.
    """

    CHECKPOINT_NAME = "checkpoint.ckpt"

    def __init__(
        self,
        checkpoint_upload_mode: CheckpointUploadMode | None = None,
        validation: bool | ValidationTaskConfig = False,
        checkpoint_frequency: int = 1,
    ) -> None:
        super().__init__()
        mode = (
            CheckpointUploadMode.SYNC if checkpoint_upload_mode is None else checkpoint_upload_mode
        )
        check_type(mode, CheckpointUploadMode, "checkpoint_upload_mode")
        if mode is CheckpointUploadMode.NO_UPLOAD:
            raise ValueError(
                "This callback saves to a temporary folder, so with checkpoint_upload_mode="
                "NO_UPLOAD its checkpoints would be lost. Use SYNC or ASYNC."
            )
        if validation and not isinstance(validation, bool | ValidationTaskConfig):
            raise TypeError(
                f"validation must be a bool or a ValidationTaskConfig, not {validation!r}."
            )
        self.checkpoint_upload_mode = mode
        self.validation = validation
        self.checkpoint_frequency = check_count(checkpoint_frequency, "checkpoint_frequency")

    @functools.cached_property
    def tmpdir_prefix(self) -> str:
        """This worker's folder for checkpoints that have yet to be stored."""
        context = get_runtime_context()
        on_node = Path(context.get_temp_dir(), f"lightning-{context.get_node_id()}")
        for folder in on_node.glob("*"):
            if folder.name.isdigit() and not psutil.pid_exists(int(folder.name)):
                shutil.rmtree(folder, ignore_errors=True)  # What a killed worker left.
        return str(on_node / str(os.getpid()))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (trainer.current_epoch + 1) % self.checkpoint_frequency:
            return
        position = {"epoch": trainer.current_epoch, "step": trainer.global_step}
        report(
            {**trainer.callback_metrics, **position},
            self._save(trainer),
            checkpoint_upload_mode=self.checkpoint_upload_mode,
            delete_local_checkpoint_after_upload=True,
            validation=trainer.is_global_zero and self.validation,
        )

    def _save(self, trainer: Any) -> Checkpoint | None:
        """All ranks save to one path, as FSDP insists. One rank for each disk then takes it."""
        strategy = trainer.strategy
        if any(kind.__name__ == "AsyncCheckpointIO" for kind in type(strategy.checkpoint_io).mro()):
            raise RuntimeError(
                "With AsyncCheckpointIO, a checkpoint would be reported before it is written. "
                "Remove it, and use RayTrainReportCallback(CheckpointUploadMode.ASYNC)."
            )
        own = Path(self.tmpdir_prefix, uuid.uuid4().hex)
        common = Path(strategy.broadcast(f"{own}-saving"))
        for folder in (own.parent, common):
            folder.mkdir(parents=True, exist_ok=True)
        trainer.save_checkpoint(str(common / self.CHECKPOINT_NAME), weights_only=False)
        if trainer.is_global_zero:
            common.rename(own)
        strategy.barrier()
        if not trainer.is_global_zero:
            with contextlib.suppress(FileNotFoundError):
                common.rename(own)
            with contextlib.suppress(OSError):
                own.rmdir()  # Unless it holds shards.
        return Checkpoint.from_directory(own) if own.exists() else None
