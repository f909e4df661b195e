"""Turns batches into torch tensors on the consumer's device. Importing this imports torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sunglint.core import device as worker_device


def converter(
    dtypes: Any, device: Any, collate_fn: Callable[[Any], Any] | None, pin_memory: bool
) -> Callable[[dict[str, NDArray[Any]]], Any]:
    if collate_fn is not None and (dtypes is not None or device != "auto"):
        raise ValueError("With collate_fn, leave dtypes and device unset, and set them in it.")
    if device == "auto":
        device = worker_device.current()
    target = torch.device("cpu" if device is None else device)
    pin = pin_memory and torch.cuda.is_available()

    def place(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if device is None and collate_fn is not None:
                return value
            return (value.pin_memory() if pin and value.is_cpu else value).to(
                target, non_blocking=pin
            )
        if type(value) is dict:
            return {key: place(item) for key, item in value.items()}
        return type(value)(map(place, value)) if type(value) in (list, tuple) else value

    def convert(batch: dict[str, NDArray[Any]]) -> Any:
        # Blocks are shared and read-only, and torch has no way to honour that.
        batch = {
            name: np.require(array, requirements=["C", "W", "O"]) for name, array in batch.items()
        }
        if collate_fn is not None:
            return place(collate_fn(batch))
        return {name: place(_tensor(name, array, dtypes)) for name, array in batch.items()}

    return convert


def _tensor(name: str, array: NDArray[Any], dtypes: Any) -> torch.Tensor:
    if isinstance(dtypes, Mapping) and name not in dtypes:
        raise ValueError(f"dtypes has no entry for the column {name!r}. It has {list(dtypes)}.")
    dtype = dtypes[name] if isinstance(dtypes, Mapping) else dtypes
    if array.dtype == object and all(isinstance(row, np.ndarray) for row in array):
        if len({row.shape for row in array}) > 1:
            raise ValueError(
                f"The rows of the column {name!r} differ in length. Pad them in a collate_fn."
            )
        array = np.stack(list(array))
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"The column {name!r} holds values such as {array[0]!r}, which a tensor cannot hold. "
            "Drop or encode it with map_batches, or pass a collate_fn."
        )
    return torch.as_tensor(array, dtype=dtype)
