"""Reads a linear formula over columns, such as `Tokens / 100 + 0.2`. Nothing is evaluated."""

from __future__ import annotations

import ast

CONSTANT = ""
Terms = dict[str, float]
"""The factor of each column, and under CONSTANT what is added."""

_LONGEST = 500


def parse_formula(text: str) -> Terms:
    try:
        if len(text) > _LONGEST:
            raise ValueError
        return _terms(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, ArithmeticError, MemoryError, RecursionError):
        raise ValueError(
            f"The service time {text[:_LONGEST]!r} is not a number, a column, or a sum of columns "
            f"times numbers, such as 'Tokens / 100 + 0.2', in at most {_LONGEST} characters."
        ) from None


def _terms(node: ast.expr) -> Terms:
    match node:
        case ast.Constant(value=int() | float() as number):
            return {CONSTANT: float(number)}
        case ast.Name(id=name) | ast.Constant(value=str() as name) if name:
            return {name: 1.0}
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _times(_terms(operand), -1)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as sign, right=right):
            one, other = _terms(left), _times(_terms(right), 1 if isinstance(sign, ast.Add) else -1)
            return {name: one.get(name, 0) + other.get(name, 0) for name in one | other}
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _times(_terms(left), 1 / _number(_terms(right)))
        case ast.BinOp(left=left, op=ast.Mult(), right=right):
            one, other = _terms(left), _terms(right)
            if set(one) == {CONSTANT}:
                one, other = other, one
            return _times(one, _number(other))
    raise ValueError


def _times(terms: Terms, factor: float) -> Terms:
    return {name: each * factor for name, each in terms.items()}


def _number(terms: Terms) -> float:
    if set(terms) != {CONSTANT}:
        raise ValueError
    return terms[CONSTANT]
