"""Has a `Trainer` take the batches of a dataset's shard as they are."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset
from transformers import DataCollatorWithPadding, Trainer, default_data_collator
from transformers.trainer_utils import get_last_checkpoint

from sunglint.data import DataIterator, Dataset
from sunglint.data.iterator import Epochs
from sunglint.train.huggingface.transformers._evaluation import EvaluationBatches
from sunglint.train.huggingface.transformers._report import require_one_model
from sunglint.train.huggingface.transformers._training import TrainingBatches

logger = logging.getLogger("sunglint.train")

T = TypeVar("T")


def prepare_trainer(trainer: T) -> T:
    """Let a `transformers.Trainer` read `get_dataset_shard(name).iter_torch_batches(...)`.

    Those batches reach the model unchanged, and a checkpoint resumes at the next one. Any other
    dataset is left to Transformers. The trainer is changed in place, and returned.
    """
    given: Any = trainer
    if not isinstance(given, Trainer):
        raise TypeError(f"prepare_trainer takes a transformers.Trainer, not {trainer!r}.")
    require_one_model(given.args)
    evaluated = given.eval_dataset
    datasets = [*evaluated.values()] if isinstance(evaluated, dict) else [evaluated]
    shards = [_shard_behind(dataset) for dataset in (given.train_dataset, *datasets)]
    if any(shards) and _has_own_collator(given):
        logger.warning(
            "The Trainer's data_collator is not applied to the batches of a dataset's shard. "
            "Collate them with iter_torch_batches(collate_fn=...)."
        )
    if any(shards[1:]):
        _check_evaluation(given.args)
    if not isinstance(given, _ReadsShards):
        given.__class__ = type(type(given).__name__, (_ReadsShards, type(given)), {})
    return trainer


class _ReadsShards(Trainer):
    """Goes in front of the trainer's own class."""

    _training: TrainingBatches | None = None
    _evaluating: EvaluationBatches | None = None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (shard := _shard_behind(self.train_dataset)) is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        batches = TrainingBatches(self.train_dataset, shard)
        folder, skips_none = resume_from_checkpoint, self.args.ignore_data_skip
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not skips_none:
            skips_none = batches.resume(Path(folder))
        self.callback_handler.callbacks.insert(0, batches)
        try:
            with (
                _setting(self, _training=batches),
                _setting(self.args, ignore_data_skip=skips_none),
            ):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.remove_callback(batches)

    def get_train_dataloader(self) -> Any:
        if (shard := _shard_behind(self.train_dataset)) is None:
            return super().get_train_dataloader()
        return _loader(self._training or TrainingBatches(self.train_dataset, shard))

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, str):
            dataset = self.eval_dataset[dataset]
        if _shard_behind(dataset) is None:
            return super().get_eval_dataloader(eval_dataset)
        return _loader(EvaluationBatches(dataset, self.accelerator))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if _shard_behind(test_dataset) is None:
            return super().get_test_dataloader(test_dataset)
        return _loader(EvaluationBatches(test_dataset, self.accelerator))

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        batches = getattr(dataloader, "dataset", None)
        if not isinstance(batches, EvaluationBatches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        _check_evaluation(self.args)
        with (
            _setting(self, _evaluating=batches, gather_function=batches.gather),
            # That would count the fillers' tokens in the other ranks' losses.
            _setting(self.args, average_tokens_across_devices=False),
        ):
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        return output._replace(num_samples=batches.total_rows)

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        loss, logits, labels = super().prediction_step(*args, **kwargs)
        if self._evaluating is not None:
            self._evaluating.loss_is_next = loss is not None
        return loss, logits, labels


def _shard_behind(dataset: object) -> DataIterator | None:
    """None for a dataset that is Transformers' to load."""
    if isinstance(dataset, Epochs) and dataset.batches_of is not None:
        return dataset.batches_of
    if isinstance(dataset, Epochs | DataIterator | Dataset):
        raise TypeError(
            "A Trainer reads a Sunglint dataset as batches. Pass it "
            "get_dataset_shard(name).iter_torch_batches(batch_size=...)."
        )
    return None


def _loader(batches: IterableDataset[Any]) -> DataLoader[Any]:
    """Accelerate never sees this, or it would deal rank 0's shard out to all ranks.

    With no generator of its own, each pass would draw from the one that a checkpoint restores.
    """
    return DataLoader(batches, None, collate_fn=lambda batch: batch, generator=torch.Generator())


def _has_own_collator(trainer: Any) -> bool:
    """Whether it has another than the one that Transformers picks when given none."""
    collator = trainer.data_collator
    pads = trainer.processing_class is not None and type(collator) is DataCollatorWithPadding
    return not pads and collator is not default_data_collator


def _check_evaluation(args: Any) -> None:
    if args.batch_eval_metrics:
        raise NotImplementedError(
            "Sunglint does not support batch_eval_metrics on a dataset's shard. To save memory, "
            "use the Trainer's preprocess_logits_for_metrics."
        )


@contextlib.contextmanager
def _setting(target: object, **values: object) -> Iterator[None]:
    before = {name: getattr(target, name) for name in values}
    vars(target).update(values)
    try:
        yield
    finally:
        vars(target).update(before)
