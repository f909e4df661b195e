"""Runs a plan, and streams its output.

The executor has no thread. Each time that its reader asks for a piece, it collects what has
finished and starts what there is room for; tasks run on while the reader is busy.
"""

from __future__ import annotations

import itertools
import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from sunglint.core import objects
from sunglint.data._execution.allocation import Demand, allocate
from sunglint.data._execution.operators import Handlers, LimitOperator, MapOperator, Operator
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.nodes import (
    Exchange,
    Limit,
    Map,
    Node,
    Pieces,
    Read,
    Scan,
    Stored,
    chain,
    name_of,
)
from sunglint.data._plan.optimizer import optimize
from sunglint.history.events import LibraryEvent

_CANCEL_WAIT_S = 5


def execute(plan: Node, submitter: Submitter, *, writes: bool = False) -> Pieces:
    """Yield the plan's output in order. Closing the generator releases its tasks and pools.

    A plan that `writes` yields a row for each file, and on failure waits for its tasks to stop.
    """
    if isinstance(plan, Stored):
        yield from plan.pieces
        return
    story = _Story(submitter)
    story.tell("RUNNING", plan=[name_of(node) for node in chain(plan)])
    operators: list[Operator] = []
    outcome: dict[str, Any] = {"state": "FINISHED"}
    try:
        for node in chain(plan):
            if isinstance(node, Read | Map):
                submitter.check(name_of(node), node.request)
        task_cpus = _build(chain(optimize(_bind(plan, submitter))), submitter, operators)
        yield from _stream(operators, task_cpus, submitter)
    except (GeneratorExit, KeyboardInterrupt):
        outcome = {"state": "STOPPED"}
        raise
    except BaseException as error:
        outcome = {"state": "FAILED", "error": f"{type(error).__name__}: {error}"}
        raise
    finally:
        ending = [ref for operator in operators for ref in operator.stop()]
        if ending and writes:
            objects.wait(ending, num_returns=len(ending), timeout=_CANCEL_WAIT_S)
        figures = [{"name": each.name, "rows": each.rows_out} for each in operators]
        if writes and figures:
            figures[-1]["files"] = figures[-1].pop("rows")
        story.tell(**outcome, operators=figures)


def _bind(node: Node, submitter: Submitter) -> Node:
    """Replace each read with its partitions, which takes remote work."""
    if isinstance(node, Map | Limit):
        return replace(node, input=_bind(node.input, submitter))
    if isinstance(node, Exchange):
        outputs = node.work.partitions(node.inputs, lambda p: execute(p, submitter), submitter)
        return Scan(node.work.name, outputs, node.compute, node.request, min_blocks=0)
    if not isinstance(node, Read):
        return node
    partitions = node.source.partitions(submitter, node.request, node.num_blocks)
    min_blocks = node.num_blocks or submitter.capacity.parallelism
    return Scan(node.source.name, partitions, node.compute, node.request, min_blocks)


def _build(nodes: Sequence[Node], submitter: Submitter, operators: list[Operator]) -> float:
    """Fill `operators` one by one, so that the caller can stop them if a later one fails."""
    remote = [node for node in nodes if isinstance(node, Scan | Map)]
    demands = [Demand(name_of(node), node.compute, node.request) for node in remote]
    allocation = allocate(demands, submitter.capacity)
    allowances = iter(allocation.allowances)
    budget = submitter.memory_budget // max(len(remote), 1)
    for node in nodes:
        if isinstance(node, Stored):
            operators.append(Operator(name_of(node), node.pieces))
        elif isinstance(node, Limit):
            operators.append(LimitOperator(name_of(node), operators, node.rows))
        else:
            assert not isinstance(node, Read | Exchange)
            upstream = operators[-1] if operators else None
            operators.append(MapOperator(node, upstream, submitter, next(allowances), budget))
    return allocation.task_cpus


def _stream(operators: Sequence[Operator], task_cpus: float, submitter: Submitter) -> Pieces:
    last = operators[-1]
    while True:
        _advance(operators, task_cpus)
        if last.exhausted:
            return
        handlers: Handlers = {}
        for operator in operators:
            handlers |= operator.handlers()
        waitables = list(handlers)
        if not last.output:
            assert waitables, "Every operator is idle, and the plan has not finished."
            handlers[submitter.wait(waitables, lambda: _busy(operators))[0]]()
        elif ready := objects.wait(waitables, timeout=0, fetch_local=False)[0]:
            # Workers that have finished get their next task before the reader gets its piece.
            handlers[ready[0]]()
        else:
            piece = last.output.popleft()
            _advance(operators, task_cpus)
            yield piece
            del piece
            if not submitter.connected:
                raise RuntimeError("The session was shut down while a dataset was being read.")


def _advance(operators: Sequence[Operator], task_cpus: float) -> None:
    """Let operators act until none can. Later ones go first, as they free memory."""
    while True:
        used = sum(operator.cpus_in_flight for operator in operators)
        spare = task_cpus - used if used else math.inf
        if not any(operator.advance(spare) for operator in reversed(operators)):
            return


def _busy(operators: Sequence[Operator]) -> str:
    return " and ".join(operator.name for operator in operators if operator.handlers())


class _Story:
    """One execution's record in the history."""

    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._subject = f"dataset_{os.urandom(6).hex()}"
        self._sequence = itertools.count()

    def tell(self, state: str, **fields: Any) -> None:
        if self._submitter.connected:
            fields |= {"state": state, "label_selector": self._submitter.selector.to_dict()}
            event = LibraryEvent(
                "data.state", self._subject, next(self._sequence), time.time(), fields
            )
            self._submitter.engine.record([event])
