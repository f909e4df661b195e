"""The optimiser's rules. Each is a pure function of one node, and changes no result.

A filter is never moved. It stays where it was written, and so do its errors; what travels towards
the sources is the knowledge that rows which fail it will not be used. That knowledge passes only
steps that are pure, so it stops at a limit, a sample, a user's function, and anything that a
value could make fail.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sunglint.data._expressions.analysis import columns_of, has_arithmetic
from sunglint.data._expressions.expr import Expr
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import (
    Exchange,
    Limit,
    Map,
    Node,
    Partition,
    Read,
    Scan,
    Source,
    Summary,
    Union,
    Within,
    Zip,
    inputs_of,
    with_inputs,
)
from sunglint.data._plan.pushdown import Pushdown
from sunglint.data._plan.step import Columns, Step
from sunglint.data._transforms.columns import Blank, Prefilter

if TYPE_CHECKING:
    from sunglint.data._execution.submitter import Submitter
    from sunglint.data.context import DataContext

Conditions = tuple[Expr, ...]


@dataclass(frozen=True)
class Narrowed:
    """A source that has a `narrowed` method, with the advice that it will be given."""

    source: Source
    pushdown: Pushdown

    @property
    def name(self) -> str:
        return self.source.name

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        return self.source.summary(submitter, request)

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> Sequence[Partition]:
        narrowed: Source = self.source.narrowed(self.pushdown)  # type: ignore[attr-defined]
        return narrowed.partitions(submitter, request, count)


def _advised(read: Read, advice: Pushdown) -> Read:
    """An exchange's input is rewritten twice, so advice adds to what was given before."""
    source = read.source
    if isinstance(read.source, Narrowed):
        source, advice = read.source.source, read.source.pushdown & advice
    if not hasattr(source, "narrowed") or (advice.columns is None and not advice.conditions):
        return read
    return replace(read, source=Narrowed(source, advice))


def _then(node: Node, step: Step) -> Node:
    """Add one of the optimiser's own steps, unless an earlier rewrite has."""
    if isinstance(node, Within):
        # On the operand's own nodes, so that what it drops never leaves them.
        return replace(node, input=_then(node.input, step))
    added: Node = node
    while isinstance(added, Map) and isinstance(added.steps[0], Blank | Prefilter):
        if type(added.steps[0]) is type(step):
            return node
        added = added.input
    return Map(node, (step,), TaskPoolStrategy(), Request())


def settle_operand(node: Node, outer: DataContext) -> tuple[Node, list[DataContext]]:
    """An operand whose settings are its receiver's is no boundary."""
    while isinstance(node, Within):
        if (own := node.settings(outer)) != outer:
            return replace(node, context=own), [own]
        node = node.input
    return node, [outer] * len(inputs_of(node))


def push_limit(node: Node) -> Node:
    """Stop before the steps that give a row for each row, rather than after them."""
    if not isinstance(node, Limit):
        return node
    rows, before = node.rows, node.input
    while isinstance(before, Limit):
        rows, before = min(rows, before.rows), before.input
    # Without a row to work on, a user's function would not reveal its schema.
    if rows and isinstance(before, Map) and all(step.keeps_rows for step in before.steps):
        return replace(before, input=Limit(before.input, rows))
    return Limit(before, rows)


def push_conditions(node: Node, conditions: Conditions) -> tuple[Node, list[Conditions]]:
    """Given what the used rows of a node satisfy, say what those of each of its inputs do."""
    match node:
        case Read():
            return _advised(node, Pushdown(conditions=conditions)), []
        case Map():
            for step in reversed(node.steps):
                passed = map(step.before, conditions if step.is_pure else ())
                conditions = (*step.conditions, *(each for each in passed if each is not None))
            return node, [conditions]
        case Union() | Within():
            return node, [conditions] * len(inputs_of(node))
        case Exchange():
            return _filter_before_exchange(node, conditions)
    return node, [()] * len(inputs_of(node))


def _filter_before_exchange(
    node: Exchange, conditions: Conditions
) -> tuple[Node, list[Conditions]]:
    # An exchange may widen one block's integers to another's floats, which divide differently.
    portable = [each for each in conditions if not has_arithmetic(each)]
    shares = [
        tuple(each for each in portable if side in node.work.filterable(columns_of(each)))
        for side in range(len(node.inputs))
    ]
    inputs = [
        _then(each, Prefilter(share)) if share else each
        for each, share in zip(node.inputs, shares, strict=True)
    ]
    return with_inputs(node, inputs), shares


def push_columns(node: Node, wanted: Columns) -> tuple[Node, list[Columns]]:
    """Given the used columns of a node, say which those of each of its inputs are."""
    match node:
        case Read():
            return _advised(node, Pushdown(columns=wanted)), []
        case Map():
            for step in reversed(node.steps):
                wanted = step.needs(wanted)
        case Zip() if wanted is not None:
            # A second column named `x` becomes `x_1`.
            wanted |= {name[: end.start()] for name in wanted for end in re.finditer(r"_\d", name)}
        case Exchange():
            wanted = node.work.needs(wanted)
            moves_rows = node.work.keeps_rows or len(node.inputs) > 1
            if wanted is not None and moves_rows:
                node = with_inputs(node, [_then(each, Blank(wanted)) for each in node.inputs])
    return node, [wanted] * len(inputs_of(node))


def skip_partitions_past_limit(node: Node) -> Node:
    if not (isinstance(node, Limit) and isinstance(scan := node.input, Scan)):
        return node
    if not all(step.keeps_rows for step in scan.steps):
        return node
    known = itertools.accumulate(partition.rows or 0 for partition in scan.partitions)
    for count, rows in enumerate(known, 1):
        if rows >= node.rows and count < len(scan.partitions):
            kept = scan.partitions[:count]
            return Limit(replace(scan, partitions=kept, min_blocks=count), node.rows)
    return node


def run_alike(before: Node, node: Map) -> bool:
    """Whether two operators ask for the same tasks: as many, as large and in the same place."""
    if not isinstance(before, Read | Exchange | Scan | Map) or node.needs_min_rows:
        return False
    same = (before.compute, before.request) == (node.compute, node.request)
    return same and isinstance(node.compute, TaskPoolStrategy)


def fuse_tasks(node: Node) -> Node:
    """Run neighbours in one task, so that the blocks between them are never stored."""
    if not (isinstance(node, Map) and isinstance(before := node.input, Map | Scan)):
        return node
    if not run_alike(before, node):
        return node
    too_few = isinstance(before, Scan) and len(before.partitions) < before.min_blocks
    if too_few and not all(step.is_pure for step in node.steps):
        return node  # One large file would leave a user's function on one CPU.
    return replace(before, steps=before.steps + node.steps)
