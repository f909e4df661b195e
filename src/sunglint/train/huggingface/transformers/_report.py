"""Reports the checkpoints that a `Trainer` saves."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sunglint import train


class RayTrainReportCallback(TrainerCallback):
    """Reports each checkpoint that the `Trainer` saves, with the latest value of each metric.

    The files of all ranks are in the reported checkpoint's subfolder `CHECKPOINT_NAME`, which is
    what `resume_from_checkpoint` and `from_pretrained` take. `validation` is that of `report`.
    """

    CHECKPOINT_NAME = "checkpoint"

    # For a subclass whose constructor does not call this one.
    _validation: bool | train.ValidationTaskConfig = False

    def __init__(self, *, validation: bool | train.ValidationTaskConfig = False) -> None:
        super().__init__()
        self._validation = validation

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Refuse to train a separate model in each worker."""
        require_one_model(args)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Report the checkpoint that has just been saved."""
        metrics = {name: value for entry in state.log_history for name, value in entry.items()}
        folder = saved_folder(args, state)
        names = _own_files(folder, args)
        if not names:
            train.report(metrics)
            return
        with tempfile.TemporaryDirectory() as links:
            for name in names:
                link = Path(links, self.CHECKPOINT_NAME, name)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(folder / name)
            train.report(metrics, train.Checkpoint(links), validation=self._validation)


def saved_folder(args: Any, state: Any) -> Path:
    """By its step, since `output_dir` may hold later ones, from another run or attempt."""
    return Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").absolute()


def require_one_model(args: Any) -> None:
    """Raise if Transformers does not know that this worker is one of several."""
    try:
        workers = train.get_context().get_world_size()
    except RuntimeError:
        return  # Outside a training loop, it is an ordinary Trainer.
    if args.world_size != workers:
        raise RuntimeError(
            f"Transformers sees {args.world_size} of the {workers} workers, so each would train a "
            "model of its own. Use a TorchTrainer, and create the TrainingArguments inside its "
            "loop, without changing ACCELERATE_USE_CPU."
        )


def _own_files(folder: Path, args: Any) -> list[str]:
    """Those that this rank uploads. Ranks may share the folder, so each file gets one owner."""
    args.distributed_state.wait_for_everyone()
    found = {
        str(path.relative_to(folder)): path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if path.is_file()
    }
    listings: list[dict[str, int]] = gather_object([found])
    if not any(TRAINER_STATE_NAME in listing for listing in listings):
        raise FileNotFoundError(
            f"The Trainer has just saved a checkpoint, but {folder} does not hold it. If "
            "save_total_limit deleted it in favour of another run's, give each run an output_dir "
            "of its own."
        )

    def owner(name: str) -> int:
        # The newest, since an earlier attempt may have left a file of that name on another node.
        return max(range(len(listings)), key=lambda rank: listings[rank].get(name, -1))

    return [name for name in found if owner(name) == args.process_index]
