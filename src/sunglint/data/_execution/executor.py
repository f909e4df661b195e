"""Runs a plan, with the first halves of its exchanges, as one execution."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

from sunglint.core import objects
from sunglint.data._blocks.block import Tap
from sunglint.data._execution.assembly import assemble, placed
from sunglint.data._execution.figures import State, Tally
from sunglint.data._execution.operators import Operator, tree
from sunglint.data._execution.placement import check_plan
from sunglint.data._execution.scheduling import Scheduler
from sunglint.data._execution.submitter import Submitter
from sunglint.data._execution.tolerance import Pardons
from sunglint.data._insight.observer import Observer
from sunglint.data._plan.nodes import (
    Exchange,
    Node,
    Pieces,
    Read,
    Scan,
    Stored,
    inputs_of,
    name_of,
    with_inputs,
)
from sunglint.data._plan.optimizer import optimize, rewrite, settle

_CANCEL_WAIT_S = 5

Resume = Callable[[Node], tuple[Node, Mapping[Node, Tap]]]
"""Given a plan whose partitions are known, the part that is still to run, and taps for it."""


def execute(
    plan: Node, submitter: Submitter, *, writes: bool = False, resume: Resume | None = None
) -> Pieces:
    """Yield the plan's output in order. Closing the generator releases its tasks and pools.

    A plan that `writes` yields reports of that, and on failure waits for its tasks to stop.
    """
    if isinstance(plan, Stored):
        yield from plan.pieces
        return
    execution = _Execution(submitter)
    with execution.observed() as tally:
        check_plan(plan, submitter.context)
        plan = settle(plan, submitter.context)
        with contextlib.closing(execution.run(plan, submitter, writes, resume)) as pieces:
            for piece in pieces:
                with tally.with_consumer():
                    yield piece
                del piece


class _Execution:
    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._pardons = Pardons(submitter.context.max_errored_blocks)
        self._running: list[Operator] = []
        """The last operator of each plan that has begun and has not been stopped."""
        self._tally = Tally(submitter.name, submitter.memory_budget, submitter.selector.to_dict())
        submitter.last_run[:] = [self._tally.snapshot]
        self._observer = Observer(self._tally.snapshot, submitter)
        submitter.on_news = self._on_news

    def _on_news(self) -> None:
        self._note_labels()
        self._observer.tick()

    def _note_labels(self) -> None:
        """Figures outlive the session, so they keep the labels of the nodes that they name."""
        if (unknown := self._tally.unlabelled_nodes()) and self._submitter.connected:
            labels = {node.node_id: node.labels for node in self._submitter.engine.nodes()}
            self._tally.label_nodes({node: labels.get(node, {}) for node in unknown})

    @contextlib.contextmanager
    def observed(self) -> Iterator[Tally]:
        state: State = "FINISHED"
        reason = None
        try:
            yield self._tally
        except (GeneratorExit, KeyboardInterrupt):
            state = "STOPPED"
            raise
        except BaseException as error:
            state, reason = "FAILED", f"{type(error).__name__}: {error}"
            raise
        finally:
            # An exchange that failed may have left its first half unread.
            for last in [*self._running]:
                self._stop(last, waits=False)
            if state != "FAILED":  # The session itself may be what failed.
                self._note_labels()
            self._tally.end(state, reason)
            self._observer.end()

    def run(
        self, plan: Node, submitter: Submitter, writes: bool = False, resume: Resume | None = None
    ) -> Pieces:
        plan = self._prepared(plan, submitter)
        plan, taps = resume(plan) if resume else (plan, {})
        last = assemble(plan, submitter, self._pardons, taps)
        del plan, taps  # Stored rows are freed as they are used.
        if writes:
            last.figures.writes, last.figures.rows_expected = True, None
        self._enlist(last)
        self._running.append(last)
        try:
            yield from Scheduler(last, submitter).stream()
        finally:
            self._stop(last, waits=writes)

    def _enlist(self, last: Operator) -> None:
        operators = [*tree(last)][::-1]
        places = {each: place for place, each in enumerate(operators, len(self._tally.operators))}
        for operator in operators:
            operator.figures.inputs += tuple(places[each] for each in operator.inputs)
        self._tally.operators += [operator.figures for operator in operators]

    def _stop(self, last: Operator, waits: bool) -> None:
        if last in self._running:
            self._running.remove(last)
            ending = [ref for operator in tree(last) for ref in operator.stop()]
            if ending and waits:
                objects.wait(ending, num_returns=len(ending), timeout=_CANCEL_WAIT_S)

    def _prepared(self, plan: Node, submitter: Submitter) -> Node:
        if not submitter.context.enable_optimizer:
            return self._bound(plan, submitter)
        return optimize(self._bound(rewrite(plan), submitter))

    def _bound(self, plan: Node, submitter: Submitter) -> Node:
        """Replace each read and exchange with its partitions, which takes remote work."""
        built: list[Node] = []
        for node, own in placed(plan, submitter):
            if isinstance(node, Read | Exchange):
                built.append(self._scan(node, own))
            else:
                first = len(built) - len(inputs_of(node))
                built[first:] = [with_inputs(node, built[first:])]
        return built[0]

    def _scan(self, node: Read | Exchange, submitter: Submitter) -> Scan:
        first = len(self._tally.operators)
        if isinstance(node, Read):
            partitions = node.source.partitions(submitter, node.request, node.num_blocks)
            min_blocks = node.num_blocks or submitter.grain.parallelism
        else:
            run = functools.partial(self.run, submitter=submitter)
            partitions, min_blocks = node.work.partitions(node.inputs, run, submitter), 0
        fed_by = self._tally.unread_since(first)
        return Scan(name_of(node), partitions, node.compute, node.request, min_blocks, (), fed_by)
