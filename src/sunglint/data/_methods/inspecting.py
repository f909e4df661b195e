"""The methods that describe a dataset."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sunglint.data._blocks.block import count_rows
from sunglint.data._blocks.schema import Schema
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.nodes import (
    Stored,
    chain,
    name_of,
)

if TYPE_CHECKING:
    pass


class InspectingMethods(DatasetBase):
    def count(self) -> int:
        """The number of rows. Where the source knows it, no row is read."""
        rows = self._summary(self._plan).rows
        return count_rows(self._execute()) if rows is None else rows

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """The columns, or None if there are none. It may run the dataset up to its first row."""
        if fetch_if_missing or isinstance(self._plan, Stored):
            return self._schema(lent_cpus=0)
        return None if self._known_schema is None else Schema(self._known_schema)

    def __repr__(self) -> str:
        return f"Dataset({' -> '.join(map(name_of, chain(self._plan)))})"
