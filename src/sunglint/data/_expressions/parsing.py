"""Reads a filter that is written as text, in Python's syntax. The text is never run."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from sunglint.core.spelling import suggestion
from sunglint.data._expressions.expr import Column, Expr, as_expr

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: operator.invert,
    ast.USub: operator.neg,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: Expr.is_in,
    ast.NotIn: Expr.not_in,
}
_FUNCTIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    "is_null": (1, Expr.is_null),
    "is_not_null": (1, Expr.is_not_null),
    "is_valid": (1, Expr.is_not_null),
    "is_nan": (1, Expr.is_nan),
    "is_in": (2, Expr.is_in),
}
_INSTEAD: dict[type[ast.AST], str] = {
    ast.BitAnd: "Write `and` for &.",
    ast.BitOr: "Write `or` for |.",
    ast.Invert: "Write `not` for ~.",
    ast.Is: "Write is_null(column).",
    ast.IsNot: "Write is_not_null(column).",
}
_USE_COL = "For more than text can say, build the filter with sunglint.data.expressions.col."


def parse(text: str) -> Expr:
    try:
        return _built(ast.parse(text.strip(), mode="eval").body)
    except SyntaxError as error:
        reason = f"{error.msg}. It is written as in Python, such as \"a == 1 and b != 'x'\"."
    except (RecursionError, MemoryError):
        reason = f"it is nested too deeply. {_USE_COL}"
    except (ValueError, TypeError) as error:
        reason = str(error)
    raise ValueError(f"The filter {text!r} cannot be read: {reason}")


def _built(node: ast.expr) -> Expr:
    match node:
        case ast.Name() | ast.Attribute():
            return Column(_dotted(node))
        case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant()):
            return as_expr(_constant(node))
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return as_expr([_constant(item) for item in items])
        case ast.UnaryOp(symbol, operand):
            return as_expr(_operator(symbol, node)(_built(operand)))
        case ast.BinOp(left, symbol, right):
            return as_expr(_operator(symbol, node)(_built(left), _built(right)))
        case ast.BoolOp(symbol, parts):
            return functools.reduce(_operator(symbol, node), map(_built, parts))
        case ast.Compare(first, symbols, others):
            terms = [_built(term) for term in (first, *others)]
            links = zip(symbols, terms, terms[1:], strict=False)
            return as_expr(
                functools.reduce(operator.and_, (_operator(s, node)(a, b) for s, a, b in links))
            )
        case ast.Call(ast.Name(name), arguments, []):
            return _called(name, arguments)
    raise ValueError(f"{ast.unparse(node)} is not supported. {_USE_COL}")


def _operator(symbol: ast.AST, node: ast.expr) -> Callable[..., Any]:
    if type(symbol) not in _OPERATORS:
        advice = _INSTEAD.get(type(symbol), _USE_COL)
        raise ValueError(f"{ast.unparse(node)} is not supported. {advice}")
    return _OPERATORS[type(symbol)]


def _dotted(node: ast.expr) -> str:
    """`sepal.length` is the column of that name."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name):
            return f"{_dotted(owner)}.{name}"
    raise ValueError(f"{ast.unparse(node)} is not the name of a column. {_USE_COL}")


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
    raise ValueError(f"{ast.unparse(node)} is not a constant. Text needs quotes around it.")


def _called(name: str, arguments: list[ast.expr]) -> Expr:
    if name not in _FUNCTIONS:
        raise ValueError(f"there is no function {name!r}. {suggestion(name, _FUNCTIONS)}")
    count, function = _FUNCTIONS[name]
    if len(arguments) != count:
        wanted = "one argument" if count == 1 else f"{count} arguments"
        raise ValueError(f"{name} takes {wanted}, not {len(arguments)}.")
    return function(*map(_built, arguments))
