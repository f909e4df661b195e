"""Turns a plan whose partitions are known into operators, and allots them their resources."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sunglint.data._blocks.block import Tap
from sunglint.data._execution.allocation import Demand
from sunglint.data._execution.feeds import Abreast, Bundles, Partitions
from sunglint.data._execution.map_operator import MapOperator
from sunglint.data._execution.merging import Concatenation, Interleaving
from sunglint.data._execution.operators import LimitOperator, Operator, StoredOperator
from sunglint.data._execution.submitter import Submitter
from sunglint.data._execution.tolerance import Pardons
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import (
    Exchange,
    Limit,
    Map,
    Mix,
    Node,
    Scan,
    Stored,
    Union,
    Within,
    Zip,
    inputs_of,
    name_of,
)


def placed(plan: Node, submitter: Submitter) -> list[tuple[Node, Submitter]]:
    """The plan's nodes, each after its inputs, with the submitter that it runs under."""
    found, pending = [], [(plan, submitter)]
    while pending:
        node, own = pending.pop()
        found.append((node, own))
        own = own.under(node.context) if isinstance(node, Within) else own
        if not isinstance(node, Exchange):
            pending += [(each, own) for each in inputs_of(node)]
    return found[::-1]


def assemble(
    plan: Node, submitter: Submitter, pardons: Pardons, taps: Mapping[Node, Tap] | None = None
) -> Operator:
    """The plan's last operator. Nothing is started."""
    built: list[Operator] = []
    for node, own in placed(plan, submitter):
        first = len(built) - len(inputs_of(node))
        built[first:] = [_operator(node, built[first:], own, pardons)]
        if taps and node in taps:
            built[-1].tap = taps[node]
    return built[0]


def _operator(
    node: Node, inputs: Sequence[Operator], submitter: Submitter, pardons: Pardons
) -> Operator:
    name, parallelism = name_of(node), submitter.grain.parallelism
    match node:
        case Within():
            return inputs[0]
        case Stored():
            return StoredOperator(name, node.pieces, parallelism)
        case Limit():
            return LimitOperator(name, inputs[0], node.rows)
        case Union() if submitter.context.execution_options.preserve_order:
            return Interleaving(name, inputs)
        case Union():
            return Concatenation(name, inputs, parallelism)
        case Mix():
            return Interleaving(name, inputs, node.weights, node.stops_on_shortest)
        case Zip():
            demand = Demand(name, TaskPoolStrategy(), Request())
            operator = MapOperator(demand, (), Abreast(inputs), inputs, submitter, pardons)
            stages, rows = [name], inputs[0].figures.rows_expected
        case Scan():
            demand = Demand(name, node.compute, node.request)
            feed = Partitions(node.partitions, node.min_blocks, parallelism)
            operator = MapOperator(demand, node.steps, feed, (), submitter, pardons)
            operator.figures.inputs = node.fed_by
            operator.figures.tasks_expected = len(node.partitions)
            counts = [partition.rows for partition in node.partitions]
            stages, rows = [node.source_name], None if None in counts else sum(filter(None, counts))
        case Map():
            demand = Demand(name, node.compute, node.request)
            bundles = Bundles(inputs[0], node)
            operator = MapOperator(demand, node.steps, bundles, inputs, submitter, pardons)
            stages, rows = [], inputs[0].figures.rows_expected
        case _:
            raise AssertionError(f"{name} has not been bound.")
    steps = () if isinstance(node, Zip) else node.steps
    stages += [step.name for step in steps]
    operator.figures.step_s = [(stage, 0.0) for stage in stages]
    operator.figures.step_rows = [0] * len(stages)
    operator.figures.rows_expected = rows if all(step.keeps_rows for step in steps) else None
    return operator
