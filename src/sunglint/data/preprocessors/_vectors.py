"""The preprocessors that treat a row as a vector or an image. They need no fitting."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from sunglint.data._aggregation.reducer import as_floats
from sunglint.data._blocks import batches, tensors
from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import plain, require_columns
from sunglint.data.preprocessors._base import ColumnPreprocessor, with_columns

logger = logging.getLogger(__name__)

_NORMS = {"l1": 1, "l2": 2, "max": np.inf}


class Normalizer(ColumnPreprocessor):
    """Scales each row of the columns to an "l1", "l2" or "max" norm of 1. Zeros stay zeros."""

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        norm: str = "l2",
        *,
        output_columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, output_columns)
        if norm not in _NORMS:
            raise ValueError(f"norm must be one of {list(_NORMS)}, not {norm!r}.")
        self.norm = norm

    def _transform_arrow(self, table: Block) -> Block:
        inputs = self._inputs(table)
        for name, values in zip(self.columns, inputs, strict=True):
            self._require_numbers(name, values.type)
        columns = np.stack([as_floats(values) for values in inputs])
        norms = np.linalg.norm(np.where(np.isnan(columns), 0, columns), _NORMS[self.norm], axis=0)
        columns /= np.where(norms == 0, 1, norms)
        outputs = (
            pa.array(column, mask=values.is_null().to_numpy(zero_copy_only=False))
            for column, values in zip(columns, inputs, strict=True)
        )
        return with_columns(table, dict(zip(self.output_columns, outputs, strict=True)))


class Concatenator(ColumnPreprocessor):
    """Replaces the columns with one of tensors, in which a null is NaN.

    With `flatten`, columns of lists or tensors are laid end to end with the others. A column that
    is missing is left out with a warning, unless `raise_if_missing`.
    """

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        output_column_name: str = "concat_out",
        dtype: DTypeLike | None = None,
        raise_if_missing: bool = False,
        flatten: bool = False,
    ) -> None:
        super().__init__(columns, None)
        self.output_columns = [output_column_name]
        self.output_column_name, self.dtype = output_column_name, dtype
        self.raise_if_missing, self.flatten = raise_if_missing, flatten

    def _transform_arrow(self, table: Block) -> Block:
        names = [name for name in self.columns if name in table.column_names]
        if self.raise_if_missing or not names:
            require_columns(table.schema, self.columns, "Concatenator")
        elif absent := [name for name in self.columns if name not in names]:
            logger.warning("Concatenator leaves out %s, as there are no such columns.", absent)
        parts = [self._dense(name, plain(table[name])) for name in names]
        if self.flatten:
            joined = np.hstack(
                [part.reshape(len(part), int(np.prod(part.shape[1:]))) for part in parts]
            )
        elif len({part.shape for part in parts}) == 1:
            joined = np.stack(parts, axis=1)
        else:
            shapes = {name: part.shape[1:] for name, part in zip(names, parts, strict=True)}
            raise ValueError(
                f"Concatenator cannot stack columns whose rows have the shapes {shapes}. "
                "Pass flatten=True to lay them end to end."
            )
        output = {self.output_column_name: tensors.from_numpy(joined)}
        return with_columns(table, output).drop_columns([n for n in names if n not in output])

    def _dense(self, name: str, values: pa.Array) -> NDArray[Any]:
        """An array whose first axis is the rows."""
        if tensors.is_list(values.type) or isinstance(values.type, pa.BaseExtensionType):
            array = self._stacked(name, values)
        else:
            self._require_numbers(name, values.type)
            as_they_are = not (values.null_count or pa.types.is_decimal(values.type))
            array = values.to_numpy(zero_copy_only=False) if as_they_are else as_floats(values)
        if self.dtype is None:
            return array
        if np.dtype(self.dtype).kind in "biu" and array.dtype.kind == "f" and np.isnan(array).any():
            raise ValueError(
                f"The column {name!r} has null values, which {np.dtype(self.dtype)} cannot hold. "
                "Fill them first, as with SimpleImputer."
            )
        return array.astype(self.dtype, copy=False)

    def _stacked(self, name: str, values: pa.Array) -> NDArray[Any]:
        if not values.null_count and tensors.is_tensor(values.type):
            if (array := tensors.to_numpy(values)).dtype != object:
                return array
        elif not values.null_count and tensors.is_list(values.type):
            lengths = values.value_lengths().to_numpy()
            if (lengths == (width := lengths.max(initial=0))).all():
                items = self._dense(name, values.flatten())
                return items.reshape(len(values), width, *items.shape[1:])
        raise ValueError(
            f"Concatenator needs every row of the column {name!r} to be numbers of one shape, "
            "and none to be null. Pad or fill them first."
        )


class TorchVisionPreprocessor(ColumnPreprocessor):
    """Applies `transform` to each image, or with `batched` to whole batches of them.

    It is given a tensor, or a NumPy array if it refuses that with a TypeError as `ToTensor` does.
    """

    _is_fittable = False

    def __init__(
        self,
        columns: Sequence[str],
        transform: Callable[[Any], Any],
        output_columns: Sequence[str] | None = None,
        batched: bool = False,
    ) -> None:
        super().__init__(columns, output_columns)
        self.torchvision_transform, self.batched = transform, batched

    def __repr__(self) -> str:
        return f"TorchVisionPreprocessor({self.columns}, transform={self.torchvision_transform!r})"

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        images = batches.to_batch(pa.table({name: values}), "numpy", False)[name]
        results = self._apply(images) if self.batched else [self._apply(each) for each in images]
        return batches.to_column(name, results)

    def _apply(self, array: NDArray[Any]) -> NDArray[Any]:
        import torch

        try:
            result = self.torchvision_transform(torch.from_numpy(np.array(array)))
        except TypeError:
            result = self.torchvision_transform(np.array(array))
        if isinstance(result, torch.Tensor):
            return result.numpy(force=True)
        if not isinstance(result, np.ndarray):
            raise ValueError(
                f"The transform must return a tensor or an array, not {type(result).__name__}."
            )
        return result
