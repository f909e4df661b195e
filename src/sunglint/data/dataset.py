"""The dataset: a lazy plan. Its methods are in `_methods`, by topic."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

from sunglint.data._arguments import no_such_attribute
from sunglint.data._blocks.schema import Schema
from sunglint.data._methods.columns import ColumnMethods
from sunglint.data._methods.combining import CombiningMethods
from sunglint.data._methods.consuming import ConsumingMethods
from sunglint.data._methods.grouping import GroupingMethods
from sunglint.data._methods.inspecting import InspectingMethods
from sunglint.data._methods.joining import JoiningMethods
from sunglint.data._methods.mapping import MappingMethods
from sunglint.data._methods.reordering import ReorderingMethods
from sunglint.data._methods.splitting import SplittingMethods
from sunglint.data._methods.writing import WritingMethods
from sunglint.data._plan.nodes import (
    Stored,
)

__all__ = ["Dataset", "MaterializedDataset", "Schema"]


class Dataset(
    MappingMethods,
    SplittingMethods,
    ConsumingMethods,
    InspectingMethods,
    WritingMethods,
    ColumnMethods,
    ReorderingMethods,
    CombiningMethods,
    JoiningMethods,
    GroupingMethods,
):
    """Rows in blocks. Nothing runs until they are consumed, and then again each time.

    Create one with `read_csv`, `read_parquet`, `range` or `from_items`. Rows keep their order.
    """

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise AttributeError("A Dataset has no len(), since that may run it. Use count().")

    def __iter__(self) -> NoReturn:
        raise TypeError("A Dataset is not iterable itself. Use iter_batches() or iter_rows().")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_such_attribute(self, name)


class MaterializedDataset(Dataset):
    """A dataset whose blocks exist. They are freed when nothing refers to them."""

    _plan: Stored
