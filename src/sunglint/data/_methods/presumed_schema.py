"""The schema of a dataset whose function was given no rows, and so was never called.

The function is presumed to keep its columns. Where no row goes on, an execution does without
that guess: it would fail a later operator that wants a column which the function adds.
"""

from __future__ import annotations

import pyarrow as pa

from sunglint.data._blocks.block import BlockInfo, Piece
from sunglint.data._execution.submitter import Submitter
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.nodes import (
    Exchange,
    Map,
    Node,
    Stored,
    Within,
    inputs_of,
    walk,
    with_inputs,
)
from sunglint.data._sharing.claims import Lent
from sunglint.data._transforms.bad_rows import UserStep
from sunglint.data._transforms.columns import Filter, Prefilter
from sunglint.data._transforms.map_batches import AddColumn
from sunglint.data.context import DataContext


def presumed_schema(plan: Node, context: DataContext, lent_cpus: Lent) -> pa.Schema | None:
    """For a plan that gave no block. Its inputs are run again, to find the last that gives one."""
    if not any(map(_calls_user, walk(plan))):
        return None
    context = plan.settings(context) if isinstance(plan, Within) else context
    schemas = [
        _found(node, context, lent_cpus) or presumed_schema(node, context, lent_cpus)
        for node in inputs_of(plan)
    ]
    if any(schema is None for schema in schemas):
        return None
    empty = [schema.empty_table() for schema in schemas if schema is not None]
    if isinstance(plan, Map) and _calls_user(plan):
        step = plan.steps[0]
        if isinstance(step, AddColumn) and step.column not in empty[0].column_names:
            return empty[0].schema.append(pa.field(step.column, pa.null()))
        return empty[0].schema
    if _keeps_columns(plan):
        return empty[0].schema
    submitter = Submitter(context, lent_cpus)
    inputs = [Stored([Piece(submitter.put(block), 0, *BlockInfo.of(block))]) for block in empty]
    try:
        return _found(with_inputs(plan, inputs), context, lent_cpus)
    except (ValueError, TypeError, KeyError):
        return None  # It wants a column that the function would have made.


def _calls_user(node: Node) -> bool:
    return isinstance(node, Map) and isinstance(node.steps[0], UserStep)


def _keeps_columns(node: Node) -> bool:
    """Filters and sorts need not be run, so they may use a column that the function adds."""
    if isinstance(node, Map):
        return all(isinstance(step, Filter | Prefilter) for step in node.steps)
    return isinstance(node, Exchange) and node.work.keeps_rows


def _found(plan: Node, context: DataContext, lent_cpus: Lent) -> pa.Schema | None:
    schema = DatasetBase(plan, context)._schema(lent_cpus)
    return None if schema is None else schema.base_schema
