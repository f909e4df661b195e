"""What every method of a dataset stands on: its plan and its context."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from sunglint.data._arguments import whole_number
from sunglint.data._blocks.block import Piece, count_rows, widen
from sunglint.data._blocks.schema import Schema
from sunglint.data._execution.executor import execute
from sunglint.data._execution.figures import Snapshot
from sunglint.data._execution.placement import check_plan
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.nodes import (
    Limit,
    Node,
    Pieces,
    Read,
    Stored,
    Summary,
    Union,
    Within,
)
from sunglint.data._sharing.claims import Lent
from sunglint.data.context import DataContext

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset, MaterializedDataset


class DatasetBase:
    def __init__(self, plan: Node, context: DataContext) -> None:
        self._plan = plan
        self._context = context
        self._known_schema: pa.Schema | None = None
        self._emptied_plan: Node | None = None
        """The plan that was materialised, if it gave no block to take a schema from."""
        self._name: str | None = None
        self._last_run: list[Snapshot] = []
        """The figures of the latest execution, or of the one that materialised this, if any."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last_run": []}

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

        derived = Dataset(plan, self._context.copy())
        derived._name = self._name
        return derived

    def _operand(self, other: object, call: str) -> Node:
        """The plan of a dataset that is to be combined with this one. It keeps its own settings."""
        if not isinstance(other, DatasetBase):
            raise TypeError(f"{call} takes Datasets, and was given a {type(other).__name__}.")
        # An equal selector is kept too, since this dataset's may yet be changed.
        is_placed = other._context.execution_options.label_selector
        if isinstance(other._plan, Stored) or (other._context == self._context and not is_placed):
            return other._plan
        return Within(other._plan, other._context.copy())

    def _holding(self, pieces: list[Piece]) -> MaterializedDataset:
        from sunglint.data.dataset import MaterializedDataset

        kept = [piece for piece in pieces if piece.rows] or pieces[:1]
        holder = MaterializedDataset(Stored(kept), self._context.copy())
        holder._name, holder._last_run = self._name, [*self._last_run]
        holder._emptied_plan = None if kept else self._emptied_plan or self._plan
        return holder

    def _check_placement(self) -> None:
        """An execution does this itself. It is for what may start other work before one."""
        if not isinstance(self._plan, Stored):
            check_plan(self._plan, self._context)

    def _submitter(self, lent_cpus: Lent = 0) -> Submitter:
        """For one execution, whose figures this dataset will keep."""
        return Submitter(self._context, lent_cpus, self._name, self._last_run)

    def _execute(self) -> Pieces:
        return execute(self._plan, self._submitter())

    def _summary(self, node: Node, lent_cpus: Lent = 0) -> Summary:
        if isinstance(node, Read):
            return node.source.summary(Submitter(self._context, lent_cpus), node.request)
        if isinstance(node, Stored):
            return Summary(count_rows(node.pieces), _widest([p.schema for p in node.pieces]))
        if isinstance(node, Limit):
            rows, schema = self._summary(node.input, lent_cpus)
            return Summary(None if rows is None else min(rows, node.rows), schema)
        if isinstance(node, Within):
            return DatasetBase(node.input, node.settings(self._context))._summary(
                node.input, lent_cpus
            )
        if isinstance(node, Union):
            counts, schemas = zip(*(self._summary(n, lent_cpus) for n in node.inputs), strict=True)
            return Summary(None if None in counts else sum(counts), _widest(schemas))
        return Summary()

    def _schema(self, lent_cpus: Lent) -> Schema | None:
        if self._known_schema is None:
            self._check_placement()
            self._known_schema = self._summary(self._plan, lent_cpus).schema
        if self._known_schema is None:
            # With a submitter of its own, so that this is not the run that `stats` tells of.
            submitter = Submitter(self._context, lent_cpus, self._name)
            with contextlib.closing(execute(self._plan, submitter)) as pieces:
                for piece in pieces:
                    self._known_schema = piece.schema
                    if piece.rows:
                        break
        return Schema(self._known_schema) if self._known_schema else None


def _widest(schemas: Sequence[pa.Schema | None]) -> pa.Schema | None:
    if not schemas or any(schema is None for schema in schemas):
        return None
    try:
        return functools.reduce(widen, schemas)
    except ValueError:
        return schemas[0]  # As for a dataset that has not run.
