"""Applies the rules to a whole plan, giving one with the same rows and less work."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from sunglint.data._plan import rules
from sunglint.data._plan.nodes import Node, inputs_of, walk, with_inputs

if TYPE_CHECKING:
    from sunglint.data.context import DataContext

Known = TypeVar("Known")


def settle(plan: Node, context: DataContext) -> Node:
    """Give each operand the settings that it runs under, now that its receiver's are final."""
    return _downward(plan, rules.settle_operand, context)


def rewrite(plan: Node) -> Node:
    """Push limits, filters and columns towards the sources, before those are partitioned."""
    plan = _downward(plan, _push_limit, None)
    plan = _downward(plan, rules.push_conditions, rules.Conditions())
    return _downward(plan, rules.push_columns, None)


def optimize(plan: Node) -> Node:
    """Fuse operators and skip partitions, once the partitions are known."""
    return _assembled(walk(plan), rules.skip_partitions_past_limit, rules.fuse_tasks)


def _push_limit(node: Node, nothing: None) -> tuple[Node, list[None]]:
    node = rules.push_limit(node)
    return node, [nothing] * len(inputs_of(node))


def _downward(
    plan: Node, rule: Callable[[Node, Known], tuple[Node, Sequence[Known]]], known: Known
) -> Node:
    """Apply a rule from the output to the sources. It tells each input what it knows of it."""
    visited, pending = [], [(plan, known)]
    while pending:  # Not recursive, as a loop in the user's code can make a plan of any depth.
        node, told = rule(*pending.pop())
        visited.append(node)
        pending += zip(inputs_of(node), told, strict=True)
    return _assembled(visited[::-1])


def _assembled(nodes: Sequence[Node], *changes: Callable[[Node], Node]) -> Node:
    """Join nodes, each listed after its inputs, into a plan. Each is changed once it has them."""
    built: list[Node] = []
    for node in nodes:
        first = len(built) - len(inputs_of(node))
        node = with_inputs(node, built[first:])
        for change in changes:
            node = change(node)
        built[first:] = [node]
    return built[0]
