"""Moves the tensors in a batch to a device, for Data and Train. Importing this imports torch."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

_cuda: Any = torch.cuda  # Its streams and events have no annotations.


class Sent(NamedTuple):
    """A batch that may be read only after `Transfer.receive`."""

    batch: Any
    copies: list[torch.Tensor]
    arrived: Any
    """A CUDA event."""


class Transfer:
    """Copies to a GPU on a stream of its own, so that the next batch travels during this step."""

    def __init__(self, device: torch.device) -> None:
        self._stream = _copy_stream(
            _cuda.current_device() if device.index is None else device.index
        )
        self.device: torch.device = self._stream.device
        """With its index, since a bare "cuda" means another GPU on another thread."""

    def send(self, batch: Any) -> Sent:
        """Begin the copy, on any thread. From pinned memory, this returns at once."""
        copies: list[torch.Tensor] = []

        def begin(tensor: torch.Tensor) -> torch.Tensor:
            # This thread's stream may still be computing one that is on a GPU, and a sparse one
            # has no `record_stream`.
            if not tensor.is_cpu or tensor.layout != torch.strided:
                return tensor.to(self.device)
            with _cuda.stream(self._stream):
                copies.append(tensor.to(self.device, non_blocking=True))
            return copies[-1]

        return Sent(each_tensor(batch, begin), copies, self._stream.record_event())

    def receive(self, sent: Sent) -> Any:
        """Make this thread's stream wait for the copy, and return the batch."""
        consumer = _cuda.current_stream(self.device)
        consumer.wait_event(sent.arrived)
        for tensor in sent.copies:
            # Or, once it is freed, a later batch could overwrite it while a step still reads it.
            tensor.record_stream(consumer)
        return sent.batch


@functools.cache
def _copy_stream(gpu: int) -> Any:
    """One for each GPU, because torch keeps freed memory for the stream that allocated it."""
    return _cuda.Stream(gpu)


def move(batch: Any, device: torch.device) -> Any:
    """Copy the batch now."""
    return each_tensor(batch, lambda tensor: tensor.to(device))


def each_tensor(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Change the tensors in nested mappings, lists and tuples. The original is left as it is."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        data, *order = each_tensor([value.data, *value[2:]], change)
        return PackedSequence(data, value.batch_sizes, *order)
    if not isinstance(value, Mapping | list | tuple):
        return value
    before = list(value.values() if isinstance(value, Mapping) else value)
    after = [each_tensor(item, change) for item in before]
    if all(map(operator.is_, before, after)):
        return value
    if isinstance(value, Mapping):
        changed = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in zip(value, after, strict=True):
            changed[key] = item
        return changed
    return getattr(value, "_make", type(value))(after)
