"""Lets a `Trainer` evaluate on shards that differ in their number and size of batches.

Its loop gathers tensors of one shape from all ranks after every batch. So a rank that has run out
evaluates a filler, and the gathering here leaves fillers out, and pads and trims the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size


class EvaluationBatches(IterableDataset[Any]):
    """One rank's batches, and then fillers until every rank has run out."""

    def __init__(self, batches: Iterable[Any], accelerator: Any) -> None:
        self._batches, self._accelerator = batches, accelerator
        self._rows = 0
        """In this rank's current batch, or 0 for a filler."""
        self.total_rows = 0
        self.loss_is_next = False
        """Whether the next value to be gathered is the batch's loss."""

    def __iter__(self) -> Iterator[Any]:
        own, latest = iter(self._batches), None
        self.total_rows = 0
        while True:
            batch = next(own, None)
            self._rows = 0 if batch is None else find_batch_size(batch) or 1
            rows = self._of_all_ranks(self._rows)
            if not any(rows):
                return
            if batch is not None:
                latest = batch
            if not self.total_rows and not all(rows):
                # A rank with no rows at all borrows its filler.
                offered = gather_object([] if batch is None else [send_to_device(batch, "cpu")])
                latest = offered[0] if latest is None else latest
            self.total_rows += sum(rows)
            yield latest

    def gather(self, values: Any) -> Any:
        """Every rank's `values` for its current batch, in the order of the ranks."""
        if self.loss_is_next:
            # One copy for each row, so that the mean is over rows and not over batches.
            self.loss_is_next = False
            return self._gather_tensor(values[:1].repeat(self._rows))
        try:
            recursively_apply(lambda tensor: tensor, values, error_on_other_type=True)
        except TypeError:
            return gather_object(values if self._rows else [])
        return recursively_apply(self._gather_tensor, values)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor if tensor.ndim else tensor[None]
        if not self._rows:
            tensor = tensor[:0]
        lengths = self._of_all_ranks(len(tensor))
        padding = tensor.new_zeros(max(lengths) - len(tensor), *tensor.shape[1:])
        parts = self._accelerator.gather(torch.cat([tensor, padding])).tensor_split(len(lengths))
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    def _of_all_ranks(self, number: int) -> list[int]:
        own = torch.tensor([number], device=self._accelerator.device)
        return list(self._accelerator.gather(own).tolist())
