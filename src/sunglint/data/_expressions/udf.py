"""A user's own function, as part of an expression."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from sunglint.data._blocks.batches import to_block
from sunglint.data._expressions.expr import Call, Expr, Function, walk
from sunglint.data._expressions.kernels import Values
from sunglint.data.datatype import DataType


class _Operand:
    """Marks the arguments that are expressions."""


@dataclass(frozen=True, eq=False)
class Udf(Function):
    can_fail: bool = True
    returns: DataType = DataType(object)  # noqa: RUF009  (it is immutable)
    arguments: Mapping[int | str, Any] = field(default_factory=dict)
    """By position or keyword. Constants are kept as they were given, so they may be any object."""

    @classmethod
    def call(
        cls,
        name: str,
        fn: Callable[..., Any],
        returns: DataType,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Expr:
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        operands = {key: each for key, each in given.items() if isinstance(each, Expr)}
        arguments = given | dict.fromkeys(operands, _Operand)
        return cls(name, fn, returns=returns, arguments=arguments)(*operands.values())

    def text(self, operands: Sequence[str]) -> str:
        positional, named = self._filled(operands, reprlib.repr)
        return f"{self.name}({', '.join([*positional, *(f'{k}={v}' for k, v in named.items())])})"

    def apply(self, operands: Sequence[Values], rows: int) -> Values:
        """Columns are passed as Arrow arrays, and constants as Python values."""
        if not rows:
            return pa.array([], self._declared() or pa.null())
        given = [each.as_py() if isinstance(each, pa.Scalar) else each for each in operands]
        positional, named = self._filled(given, lambda constant: constant)
        column = self._as_column(self.kernel(*positional, **named))
        if len(column) != rows:
            raise ValueError(
                f"{self.name} returned {len(column)} values for {rows} rows. It must return one "
                "for each."
            )
        return column

    def _filled(
        self, operands: Sequence[Any], constant: Callable[[Any], Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(operands)
        filled = {
            key: next(remaining) if each is _Operand else constant(each)
            for key, each in self.arguments.items()
        }
        named = {key: each for key, each in filled.items() if isinstance(key, str)}
        return [each for key, each in filled.items() if key not in named], named

    def _declared(self) -> pa.DataType | None:
        try:
            return self.returns.to_arrow_dtype()
        except TypeError:
            return None

    def _as_column(self, result: Any) -> Values:
        if isinstance(result, pa.Array | pa.ChunkedArray):
            return result
        if isinstance(result, np.ndarray):
            return to_block({self.name: result}).column(0)
        if type(result).__name__ == "Series":
            return pa.array(result)
        raise TypeError(
            f"{self.name} returned a {type(result).__name__}. It must return an Arrow array, a "
            "NumPy array or a pandas Series."
        )


class Instance:
    """A user's class and its arguments. It is constructed where it is called, and only once."""

    def __init__(self, cls: type, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._construct = functools.partial(cls, *args, **kwargs)
        self._constructed: Any = None

    def construct(self) -> None:
        if self._constructed is None:
            self._constructed = self._construct()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.construct()
        return self._constructed(*args, **kwargs)


def instances_in(*expressions: Expr) -> list[Instance]:
    nodes = (node for expression in expressions for node in walk(expression))
    kernels = (node.function.kernel for node in nodes if isinstance(node, Call))
    return [kernel for kernel in kernels if isinstance(kernel, Instance)]


def construct_instances(*expressions: Expr) -> None:
    for instance in instances_in(*expressions):
        instance.construct()
