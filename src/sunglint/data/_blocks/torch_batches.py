"""Turns batches into torch tensors on the consumer's device. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sunglint.core import device as worker_device
from sunglint.core.torch_transfer import Transfer, each_tensor, move


class Converter:
    """`collate` may run on any thread. `place` runs on the consumer's, with its CUDA stream."""

    def __init__(
        self, dtypes: Any, device: Any, collate_fn: Callable[[Any], Any] | None, pin_memory: bool
    ) -> None:
        if collate_fn is not None and not callable(collate_fn):
            raise ValueError(f"collate_fn must be callable, not {collate_fn!r}.")
        if collate_fn is not None and (dtypes is not None or device != "auto"):
            raise ValueError("With collate_fn, leave dtypes and device unset, and set them in it.")
        if device == "auto":
            device = worker_device.current()
        self._device = None if device is None else torch.device(device)
        self._dtypes = dtypes
        self._collate_fn = collate_fn
        self._pins = pin_memory and torch.cuda.is_available()
        self._transfer: Transfer | None = None
        if self._device is not None and self._device.type == "cuda":
            if not torch.cuda.is_available():
                raise RuntimeError(
                    f"Batches cannot go to {self._device}, because torch finds no GPU here. "
                    'Pass device="cpu", or install a build of torch with CUDA.'
                )
            self._transfer = Transfer(self._device)

    @property
    def is_slow(self) -> bool:
        """Whether `collate` does enough to be worth the handover to another thread."""
        on_accelerator = self._device is not None and self._device.type != "cpu"
        return self._collate_fn is not None or self._pins or on_accelerator

    def collate(self, batch: Any) -> Any:
        """Return what `place` takes."""
        if self._transfer is None:
            return self._tensors(batch)
        # A new thread's GPU is the first, which may be another rank's.
        with torch.cuda.device(self._transfer.device):
            return self._transfer.send(self._tensors(batch))

    def place(self, collated: Any) -> Any:
        if self._transfer is not None:
            return self._transfer.receive(collated)
        return collated if self._device is None else move(collated, self._device)

    def _tensors(self, batch: Any) -> Any:
        if isinstance(batch, dict):
            batch = {name: _owned(array) for name, array in batch.items()}
        if self._collate_fn is not None:
            collated = self._collate_fn(batch)
        else:
            collated = {name: _tensor(name, array, self._dtypes) for name, array in batch.items()}
        if not self._pins:
            return collated
        return each_tensor(collated, lambda each: each.pin_memory() if each.is_cpu else each)


def _owned(array: NDArray[Any]) -> NDArray[Any]:
    """Blocks are shared and read-only, and torch has no way to honour that."""
    array = np.require(array, requirements=["C", "W", "O"])
    if array.dtype == object:
        for position, row in enumerate(array):
            if isinstance(row, np.ndarray) and not row.flags.writeable:
                array[position] = row.copy()
    return array


def _tensor(name: str, array: NDArray[Any], dtypes: Any) -> torch.Tensor:
    if isinstance(dtypes, Mapping) and name not in dtypes:
        raise ValueError(f"dtypes has no entry for the column {name!r}. It has {list(dtypes)}.")
    dtype = dtypes[name] if isinstance(dtypes, Mapping) else dtypes
    if array.dtype == object and all(isinstance(row, np.ndarray) for row in array):
        if len(shapes := sorted({row.shape for row in array})) > 1:
            raise ValueError(
                f"The rows of the column {name!r} differ in shape, as {shapes[0]} and "
                f"{shapes[-1]} do. Resize them with map, or pad them in a collate_fn."
            )
        array = np.stack(list(array))
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"The column {name!r} holds values such as {array[0]!r}, which a tensor cannot hold. "
            "Drop or encode it with map_batches, or pass a collate_fn."
        )
    return torch.as_tensor(array, dtype=dtype)
