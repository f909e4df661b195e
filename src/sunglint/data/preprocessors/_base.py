"""What the ready-made preprocessors share: they read some columns, and write some."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sunglint.data._aggregation.arguments import column_names
from sunglint.data._aggregation.partials import Aggregation
from sunglint.data._aggregation.reducer import Reducer, is_number
from sunglint.data._blocks import batches
from sunglint.data._blocks.block import Block
from sunglint.data._exchange.keys import plain, require_columns
from sunglint.data.preprocessor import Preprocessor, _format_of

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class ColumnPreprocessor(Preprocessor):
    """By default each output column is made from one input column, which it replaces."""

    def __init__(self, columns: Sequence[str], output_columns: Sequence[str] | None) -> None:
        super().__init__()
        self.columns = list(column_names(columns, "columns"))
        self.output_columns = list(column_names(output_columns or self.columns, "output_columns"))
        if len(self.output_columns) != len(self.columns):
            raise ValueError(
                f"output_columns must have a name for each of {self.columns}, "
                f"and is {self.output_columns}."
            )

    def __repr__(self) -> str:
        names = [name for name in inspect.signature(type(self)).parameters if hasattr(self, name)]
        arguments = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__name__}({arguments})"

    def _reducers(self) -> list[Reducer]:
        """What must be computed to fit it."""
        return []

    def _learn(self, results: dict[str, Any]) -> dict[str, Any]:
        """`stats_`, from each reducer's result by its name."""
        return results

    def _transform_column(self, name: str, values: pa.Array) -> pa.Array:
        raise NotImplementedError

    def _fit(self, ds: Dataset) -> Preprocessor:
        fit_together([self], ds)
        return self

    def _transform_arrow(self, table: Block) -> Block:
        pairs = zip(self.columns, self._inputs(table), strict=True)
        outputs = [self._transform_column(name, values) for name, values in pairs]
        return with_columns(table, dict(zip(self.output_columns, outputs, strict=True)))

    def _inputs(self, table: Block) -> list[pa.Array]:
        require_columns(table.schema, self.columns, type(self).__name__)
        return [plain(table[name]) for name in self.columns]

    def _require_numbers(self, name: str, kind: pa.DataType) -> None:
        if not is_number(kind):
            raise ValueError(
                f"{type(self).__name__} needs numbers, and the column {name!r} is {kind}. "
                "Encode or cast it first."
            )

    def _transform_batch(self, data: Any) -> Any:
        """The result has the format of `data`. Other columns, and an index, are left untouched."""
        given = _format_of(data)
        if given == "pyarrow" or self._format() != "pyarrow":
            return super()._transform_batch(data)
        read = [name for name in self.columns if name in data]
        if len(read) < len(self.columns):
            read = list(data)  # For an error that lists them, or for the number of rows.
        table = self._transform_arrow(batches.to_block({name: data[name] for name in read}))
        dropped = [name for name in read if name not in table.column_names]
        written = table.select(self.output_columns)
        if given == "numpy":
            kept = {name: values for name, values in data.items() if name not in dropped}
            return kept | batches.to_batch(written, "numpy", False, writable=True)
        arrow_dtypes = any(hasattr(dtype, "pyarrow_dtype") for dtype in data.dtypes)
        result = data.drop(columns=dropped)
        for name, values in batches.to_batch(written, "pandas", arrow_dtypes, True).items():
            result[name] = values.set_axis(result.index)
        return result


def fit_together(preprocessors: Sequence[ColumnPreprocessor], ds: Dataset) -> None:
    """In one pass over `ds`."""
    wanted = [each._reducers() for each in preprocessors]
    reducers = tuple(itertools.chain.from_iterable(wanted))
    values = iter(ds._reduce(Aggregation((), reducers)) if reducers else ())
    for each, its_reducers in zip(preprocessors, wanted, strict=True):
        each.stats_ = each._learn({reducer.name: next(values) for reducer in its_reducers})
        each._fitted = True


def with_columns(table: Block, columns: Mapping[str, pa.Array]) -> Block:
    """A column that exists keeps its place. The metadata goes, as it describes the old types."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | dict(columns))
