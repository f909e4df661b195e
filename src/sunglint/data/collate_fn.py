"""Base classes by which a `collate_fn` says which form of batch it wants."""

from __future__ import annotations

import abc
from typing import Any, ClassVar, Generic, TypeVar

import pyarrow as pa
from numpy.typing import NDArray

from sunglint.data._blocks import batches

__all__ = [
    "ArrowBatchCollateFn",
    "CollateFn",
    "DefaultCollateFn",
    "NumpyBatchCollateFn",
    "PandasBatchCollateFn",
]

Batch = TypeVar("Batch")


class CollateFn(abc.ABC, Generic[Batch]):
    """Makes what a training loop takes from a batch. Tensors in it are then moved to the device."""

    _format: ClassVar[batches.Format] = "numpy"

    @abc.abstractmethod
    def __call__(self, batch: Batch) -> Any: ...


class NumpyBatchCollateFn(CollateFn[dict[str, NDArray[Any]]]):
    """Is given a dict of arrays, as a plain function is."""


class ArrowBatchCollateFn(CollateFn[pa.Table]):
    """Is given an Arrow table."""

    _format = "pyarrow"


class PandasBatchCollateFn(CollateFn[Any]):
    """Is given a pandas DataFrame."""

    _format = "pandas"


class DefaultCollateFn(ArrowBatchCollateFn):
    """Makes a dict of tensors, as `iter_torch_batches` does. `num_workers` has no effect."""

    def __init__(
        self, dtypes: Any = None, device: Any = None, pin_memory: bool = False, num_workers: int = 4
    ) -> None:
        self.dtypes = dtypes
        self.device = device
        self.pin_memory = pin_memory

    def __call__(self, batch: pa.Table) -> Any:
        from sunglint.data._blocks.torch_batches import Converter

        converter = Converter(self.dtypes, self.device, None, self.pin_memory)
        return converter.place(converter.collate(batches.to_batch(batch, "numpy", False)))
