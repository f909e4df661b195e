"""Feeds a shard's batches to a `Trainer`, and keeps their position in its checkpoints.

Transformers resumes data of unknown length by skipping batches of the first pass, which is wrong
for a checkpoint from any later pass. So the position is saved and restored here instead.
"""

from __future__ import annotations

import itertools
import json
import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from sunglint.train.huggingface.transformers._report import saved_folder

if TYPE_CHECKING:
    from sunglint.data.iterator import DataIterator, Epochs

logger = logging.getLogger("sunglint.train")

POSITION_FILE = "shard_position.json"


class TrainingBatches(IterableDataset[Any], TrainerCallback):
    """The batches of one call of `train()`. As a callback, it must come before any that reports."""

    def __init__(self, batches: Epochs[Any], shard: DataIterator) -> None:
        if batches.may_be_uneven:
            raise ValueError(
                "The ranks' shards of train_dataset may differ in length, and every rank must take "
                "as many steps. Leave that dataset out of DataConfig's keep_all_rows."
            )
        self._batches, self._shard = batches, shard
        self._passes = 0
        self._taken = 0
        """The batches of this pass that have been handed over, also before a restart."""
        self._to_skip = 0
        self._is_resumed = False
        self._is_done = False

    def resume(self, checkpoint: Path) -> bool:
        """Go on from where the checkpoint was saved. False if it does not say where that was."""
        file = checkpoint / POSITION_FILE
        if not file.is_file():
            logger.warning(
                "%s has no %s, so it resumes at the right batch only if it was saved in the first "
                "pass over the data.",
                checkpoint,
                POSITION_FILE,
            )
            return False
        saved = json.loads(file.read_text())
        self._passes, self._taken = saved["passes"], saved["batches"]
        self._is_resumed = True
        if saved["shard"] is None:
            self._to_skip = self._taken
            logger.warning(
                "train_dataset has a shuffle with no seed, so the rest of this pass will repeat "
                "some rows and miss others. Give every shuffle a seed to resume exactly."
            )
            return True
        try:
            self._shard.load_state_dict(saved["shard"])
        except ValueError as error:
            advice = "To resume on other data, set TrainingArguments' ignore_data_skip."
            raise ValueError(f"{error} {advice}") from None
        return True

    def __iter__(self) -> Iterator[Any]:
        if self._is_done:
            return
        if self._taken and not self._is_resumed:  # A callback has cut the last pass short.
            self._passes, self._taken = self._passes + 1, 0
        before, self._is_resumed = self._taken, False
        if (yield from self._one_pass()) == before > 0:
            # The checkpoint came after a pass's last batch, and an empty pass would end training.
            yield from self._one_pass()

    def _one_pass(self) -> Generator[Any, None, int]:
        skip, self._to_skip = self._to_skip, 0
        for batch in itertools.islice(self._batches, skip, None):
            self._taken += 1
            yield batch
        taken, self._taken = self._taken, 0
        self._passes += 1
        return taken

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Resumed from its last checkpoint, Transformers would take one step more.
        self._is_done = state.global_step >= state.max_steps

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Transformers' own formula, but from counts that outlast a restart.
        most = state.max_steps * args.gradient_accumulation_steps
        state.epoch = self._passes + self._taken / most

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        folder = saved_folder(args, state)
        if not (args.should_save and folder.is_dir()):
            return  # One rank's position serves all ranks, also another number of them.
        try:
            position = self._shard.state_dict()
        except ValueError:
            position = None  # A shuffle has no seed.
        saved = {"passes": self._passes, "batches": self._taken, "shard": position}
        (folder / POSITION_FILE).write_text(json.dumps(saved))
