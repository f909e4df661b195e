"""What every method of a dataset stands on: its plan and its context."""

from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

import pyarrow as pa

from sunglint.data._arguments import whole_number
from sunglint.data._blocks.block import Piece, count_rows, widen
from sunglint.data._blocks.schema import Schema
from sunglint.data._execution.executor import execute
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.nodes import (
    Limit,
    Node,
    Pieces,
    Read,
    Stored,
    Summary,
)
from sunglint.data.context import DataContext

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset, MaterializedDataset


class DatasetBase:
    def __init__(self, plan: Node, context: DataContext) -> None:
        self._plan = plan
        self._context = context
        self._known_schema: pa.Schema | None = None

    @property
    def context(self) -> DataContext:
        """This dataset's own settings. Those derived from it start with a copy."""
        return self._context

    def limit(self, limit: int) -> Dataset:
        """The first `limit` rows. The work behind them stops once they exist."""
        rows = whole_number(limit, "limit", least=0)
        return self._derived(Limit(self._plan, rows))

    def _derived(self, plan: Node) -> Dataset:
        from sunglint.data.dataset import (
            Dataset,  # It is made of the classes that derive from this.
        )

        return Dataset(plan, self._context.copy())

    def _holding(self, pieces: list[Piece]) -> MaterializedDataset:
        from sunglint.data.dataset import MaterializedDataset

        kept = [piece for piece in pieces if piece.rows] or pieces[:1]
        return MaterializedDataset(Stored(kept), self._context.copy())

    def _execute(self, lent_cpus: float = 0) -> Pieces:
        return execute(self._plan, Submitter(self._context, lent_cpus))

    def _summary(self, node: Node, lent_cpus: float = 0) -> Summary:
        if isinstance(node, Read):
            return node.source.summary(Submitter(self._context, lent_cpus), node.request)
        if isinstance(node, Stored):
            schemas = [piece.schema for piece in node.pieces]
            try:
                schema = functools.reduce(widen, schemas) if schemas else None
            except ValueError:
                schema = schemas[0]  # As for a dataset that has not run.
            return Summary(count_rows(node.pieces), schema)
        if isinstance(node, Limit):
            rows, schema = self._summary(node.input, lent_cpus)
            return Summary(None if rows is None else min(rows, node.rows), schema)
        return Summary()

    def _schema(self, lent_cpus: float) -> Schema | None:
        if self._known_schema is None:
            self._known_schema = self._summary(self._plan, lent_cpus).schema
        if self._known_schema is None:
            with contextlib.closing(self._execute(lent_cpus)) as pieces:
                for piece in pieces:
                    self._known_schema = piece.schema
                    if piece.rows:
                        break
        return Schema(self._known_schema) if self._known_schema else None
