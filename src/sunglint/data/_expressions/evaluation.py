"""Computes an expression over a block, and words what goes wrong."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import pyarrow as pa

from sunglint.core.spelling import suggestion
from sunglint.data._blocks.block import Block
from sunglint.data._expressions.expr import Call, Column, Expr, Literal, fold
from sunglint.data._expressions.kernels import Values, plain
from sunglint.data._expressions.udf import Udf


class UnknownColumnError(KeyError, ValueError):
    """A KeyError as in Ray, and a ValueError as every other complaint about the data is."""

    __str__ = ValueError.__str__


def require_columns(present: Sequence[str], names: Iterable[str]) -> None:
    known = set(present)
    for name in names:
        if name not in known:
            hint = suggestion(name, known) if known else "The rows have no columns."
            raise UnknownColumnError(f"There is no column {name!r}. {hint}")


def evaluate(expression: Expr, block: Block) -> pa.Array | pa.ChunkedArray:
    def value(node: Expr, operands: list[Values]) -> Values:
        if isinstance(node, Column):
            if block.schema.get_field_index(node.column) < 0:
                require_columns(block.column_names, [node.column])
            return block[node.column]
        if isinstance(node, Literal):
            return node.scalar
        assert isinstance(node, Call)
        if isinstance(node.function, Udf):
            return node.function.apply(operands, block.num_rows)
        return _applied(node, [plain(each) for each in operands], block.num_rows)

    result = fold(expression, value)
    return pa.repeat(result, block.num_rows) if isinstance(result, pa.Scalar) else result


def _applied(call: Call, operands: Sequence[Values], rows: int) -> Values:
    if not rows and all(isinstance(each, pa.Scalar) for each in operands):
        operands = [pa.repeat(operands[0], 0), *operands[1:]]  # With no row, no value can fail.
    try:
        return call.function.kernel(*operands)
    except (pa.ArrowNotImplementedError, TypeError) as error:
        if any(_type_is_a_guess(each) for each in operands):
            return pa.nulls(rows)
        types = " and ".join(str(each.type) for each in operands)
        detail = "" if "no kernel" in str(error) else f" {error}"
        raise TypeError(f"{call!r} cannot be computed from {types}.{detail}") from None
    except (ValueError, IndexError) as error:
        raise ValueError(f"{call!r} cannot be computed: {error}") from None


def _type_is_a_guess(values: Values) -> bool:
    """A function that returns only None, or an empty array, has not said what its column holds."""
    if pa.types.is_null(values.type):
        return True
    return not isinstance(values, pa.Scalar) and not len(values) and values.type == pa.float64()


def holds(condition: Expr, block: Block) -> pa.Array | pa.ChunkedArray:
    """For each row true, false or null."""
    mask = plain(evaluate(condition, block))
    if not (pa.types.is_boolean(mask.type) or _type_is_a_guess(mask)):
        raise TypeError(
            f"A filter needs true or false for each row, and {condition!r} gives {mask.type}. "
            "Compare it with something."
        )
    return mask.cast(pa.bool_())
