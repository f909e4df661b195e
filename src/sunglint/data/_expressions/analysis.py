"""What the optimiser asks of an expression."""

from __future__ import annotations

from collections.abc import Mapping

from sunglint.data._expressions.expr import Call, Column, Expr, Literal, fold, walk


def columns_of(*expressions: Expr) -> frozenset[str]:
    nodes = (node for expression in expressions for node in walk(expression))
    return frozenset(node.column for node in nodes if isinstance(node, Column))


def can_fail(expression: Expr) -> bool:
    """Whether some row could make it raise or have an effect, its types being right."""
    calls = (node for node in walk(expression) if isinstance(node, Call))
    return any(call.function.can_fail and not _is_safe_division(call) for call in calls)


def _is_safe_division(call: Call) -> bool:
    if call.function.name not in ("/", "//", "%") or not isinstance(
        by := call._operands[1], Literal
    ):
        return False
    divisor = by.scalar.as_py()
    return isinstance(divisor, int | float) and divisor > 0


def has_arithmetic(expression: Expr) -> bool:
    calls = (node for node in walk(expression) if isinstance(node, Call))
    return any(call.function.name in ("+", "-", "*", "/", "//", "%") for call in calls)


def conjuncts(condition: Expr) -> list[Expr]:
    """The parts that must all be true: `a`, `b` and `c` of `a & b & c`."""
    parts, pending = [], [condition]
    while pending:
        part = pending.pop()
        if isinstance(part, Call) and part.function.name == "&":
            pending += reversed(part._operands)
        else:
            parts.append(part)
    return parts


def renamed(expression: Expr, names: Mapping[str, str]) -> Expr:
    def rebuilt(node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, Column):
            return Column(names.get(node.column, node.column))
        return Call(node.function, tuple(operands)) if isinstance(node, Call) else node

    return fold(expression, rebuilt) if columns_of(expression) & names.keys() else expression
