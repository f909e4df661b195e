"""Describes a plan as it was written and as it will run, without running any of it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from sunglint.data._plan.compute import TaskPoolStrategy
from sunglint.data._plan.nodes import Exchange, Map, Node, Read, Within, inputs_of, name_of
from sunglint.data._plan.optimizer import rewrite, settle
from sunglint.data._plan.rules import Narrowed, run_alike

if TYPE_CHECKING:
    from sunglint.data.context import DataContext


def explain(plan: Node, context: DataContext) -> str:
    """Each operator is above its input. `+` marks one that can share a task with that input."""
    lines = ["As written:", *_lines(plan, fused=False)]
    if context.enable_optimizer:
        lines += ["", "Optimised (+ can run in the same task as the line below):"]
        lines += _lines(rewrite(settle(plan, context)), fused=True)
    return "\n".join(lines)


def _lines(plan: Node, fused: bool) -> Iterator[str]:
    pending = [(plan, "  ", "  ")]
    while pending:
        node, first, indent = pending.pop()
        inputs = inputs_of(node)
        if isinstance(node, Within):
            pending.append((node.input, first, indent))
            continue
        joins = fused and isinstance(node, Map) and run_alike(node.input, node)
        details = "; ".join(_details(node))
        yield f"{first}{'+ ' * joins}{name_of(node)}{f'  [{details}]' if details else ''}"
        if len(inputs) == 1:
            pending.append((inputs[0], indent, indent))
        else:
            pending += [(each, f"{indent}  - ", f"{indent}    ") for each in reversed(inputs)]


def _details(node: Node) -> Iterator[str]:
    if isinstance(node, Read) and isinstance(node.source, Narrowed):
        pushdown = node.source.pushdown
        if pushdown.columns is not None:
            yield f"columns: {', '.join(sorted(pushdown.columns)) or 'none'}"
        if pushdown.conditions:
            yield f"skips by: {', '.join(map(repr, pushdown.conditions))}"
    if isinstance(node, Read | Map | Exchange):
        if node.compute != TaskPoolStrategy():
            yield repr(node.compute)
        # An environment may hold secrets, and a plan gets pasted into bug reports.
        for name, value in node.request.options.items():
            yield name if name == "runtime_env" else f"{name}={value!r}"
