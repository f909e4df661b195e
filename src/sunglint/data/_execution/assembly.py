"""Turns a plan whose partitions are known into operators, and allots them their resources."""

from __future__ import annotations

from collections.abc import Sequence

from sunglint.data._execution.allocation import Demand, allocate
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


def placed(
    plan: Node, submitter: Submitter, into_exchanges: bool = False
) -> list[tuple[Node, Submitter]]:
    """The plan's nodes, each after its inputs, with the submitter that it runs under."""
    found, pending = [], [(plan, submitter)]
    while pending:
        node, own = pending.pop()
        found.append((node, own))
        own = own.under(node.context) if isinstance(node, Within) else own
        if into_exchanges or not isinstance(node, Exchange):
            pending += [(each, own) for each in inputs_of(node)]
    return found[::-1]


def assemble(plan: Node, submitter: Submitter, pardons: Pardons) -> Operator:
    """The plan's last operator. Nothing is started."""
    built: list[Operator] = []
    for node, own in placed(plan, submitter):
        first = len(built) - len(inputs_of(node))
        built[first:] = [_operator(node, built[first:], own, pardons)]
    return built[0]


def _operator(
    node: Node, inputs: Sequence[Operator], submitter: Submitter, pardons: Pardons
) -> Operator:
    name, parallelism = name_of(node), submitter.capacity.parallelism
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


def allot(operators: Sequence[MapOperator]) -> dict[Submitter, float]:
    """Tell each operator its allowance. Return the CPUs' worth of tasks for each submitter."""
    groups: dict[Submitter, list[MapOperator]] = {}
    for operator in operators:
        groups.setdefault(operator.submitter, []).append(operator)
    task_cpus = {}
    for submitter, own in groups.items():
        # Datasets with different settings may still compete for the CPUs of the same nodes.
        demands = {
            operator: operator.demand if operator.submitter is submitter else _cpus_of(operator)
            for operator in operators
            if operator.submitter is submitter or operator.submitter.node_ids & submitter.node_ids
        }
        allocation = allocate(list(demands.values()), submitter.capacity)
        allowances = dict(zip(demands, allocation.allowances, strict=True))
        for operator in own:
            operator.allot(allowances[operator])
        task_cpus[submitter] = allocation.task_cpus
    return task_cpus


def _cpus_of(operator: MapOperator) -> Demand:
    return operator.demand._replace(request=Request({"num_cpus": operator.demand.request.cpus}))
