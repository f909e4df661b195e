"""The expression tree, and the operators and methods that build it."""

from __future__ import annotations

import builtins
import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from sunglint.core.spelling import suggestion
from sunglint.data._expressions import kernels
from sunglint.data._expressions.constants import to_scalar
from sunglint.data._expressions.kernels import Values
from sunglint.data.datatype import DataType

if TYPE_CHECKING:
    from sunglint.data._expressions import namespaces

T = TypeVar("T")

_LONGEST_TEXT = 200


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    kernel: Callable[..., Values]
    can_fail: bool = False
    """Whether some value of the right type makes it raise. The optimiser must not hide that."""
    constants: tuple[str, ...] = ()
    """The arguments that the kernel already holds, as text."""

    def __call__(self, *operands: Any) -> Expr:
        return Call(self, tuple(map(as_expr, operands)))

    @property
    def is_infix(self) -> bool:
        return self.name != "~" and not any(letter.isalpha() for letter in self.name)

    def text(self, operands: Sequence[str]) -> str:
        if self.name == "~":
            return f"~{operands[0]}"
        if self.is_infix:
            return f"({operands[0]} {self.name} {operands[1]})"
        return f"{operands[0]}.{self.name}({', '.join([*operands[1:], *self.constants])})"


def _binary(name: str, kernel: Callable[..., Values], can_fail: bool = False) -> Any:
    """A method, and its mirror image for when the expression is on the right."""
    function = Function(name, kernel, can_fail)
    return (lambda self, other: function(self, other)), (lambda self, other: function(other, self))


def _comparison(symbol: str, name: str) -> Callable[[Expr, Any], Expr]:
    function = Function(symbol, kernels.comparison(name))
    return lambda self, other: function(self, other)


def _unary(
    name: str, kernel: Callable[..., Values], doc: str, can_fail: bool = False
) -> Callable[[Expr], Expr]:
    function = Function(name, kernel, can_fail)

    def method(self: Expr) -> Expr:
        return function(self)

    method.__doc__ = doc
    return method


def _of_floats(name: str) -> Callable[[Expr], Expr]:
    doc = f"`pyarrow.compute.{name}` of each value, with integers taken as floats."
    return _unary(name, lambda values: pc.call_function(name, [kernels.as_float(values)]), doc)


class Expr:
    """A value for each row. Start from `col` or `lit`, and combine with Python's operators.

    Use `&`, `|` and `~` for and, or and not. As in Ray, `/`, `//` and `%` between integers round
    towards zero, and raise on a zero divisor.
    """

    _operands: tuple[Expr, ...] = ()

    __array_ufunc__ = None  # So that `numpy_scalar * expr` comes to __rmul__.
    __hash__ = object.__hash__

    __add__, __radd__ = _binary("+", kernels.add)
    __sub__, __rsub__ = _binary("-", kernels.arithmetic("subtract"))
    __mul__, __rmul__ = _binary("*", kernels.arithmetic("multiply"))
    __truediv__, __rtruediv__ = _binary("/", kernels.divide, can_fail=True)
    __floordiv__, __rfloordiv__ = _binary("//", kernels.floor_divide, can_fail=True)
    __mod__, __rmod__ = _binary("%", kernels.modulo, can_fail=True)
    __and__, __rand__ = _binary("&", kernels.logic("and_kleene"))
    __or__, __ror__ = _binary("|", kernels.logic("or_kleene"))
    __invert__ = _unary("~", kernels.logic("invert"), "Logical not. A null stays null.")

    __eq__ = _comparison("==", "equal")  # type: ignore[assignment]
    __ne__ = _comparison("!=", "not_equal")  # type: ignore[assignment]
    __lt__ = _comparison("<", "less")
    __le__ = _comparison("<=", "less_equal")
    __gt__ = _comparison(">", "greater")
    __ge__ = _comparison(">=", "greater_equal")

    is_null = _unary("is_null", pc.is_null, "Whether the value is missing. NaN is not.")
    is_not_null = _unary("is_not_null", pc.is_valid, "Whether there is a value, even NaN.")
    is_nan = _unary("is_nan", pc.is_nan, "Whether the value is NaN. A null gives null.")
    is_finite = _unary("is_finite", pc.is_finite, "False for NaN and infinity; null for null.")
    is_inf = _unary("is_inf", pc.is_inf, "True for infinity of either sign; null for null.")

    negate = __neg__ = _unary(
        "negate", pc.negate_checked, "Minus the value. Overflow is an error.", can_fail=True
    )
    abs = __abs__ = _unary(
        "abs", pc.abs_checked, "The magnitude. Overflow is an error.", can_fail=True
    )
    sign = _unary("sign", pc.sign, "-1, 0 or 1. NaN stays NaN.")
    round = _unary("round", pc.round, "The nearest whole number. A half goes to the even one.")
    ceil, floor, trunc = map(_of_floats, ("ceil", "floor", "trunc"))
    ln, log10, log2, exp = map(_of_floats, ("ln", "log10", "log2", "exp"))
    sin, cos, tan = map(_of_floats, ("sin", "cos", "tan"))
    asin, acos, atan = map(_of_floats, ("asin", "acos", "atan"))

    def power(self, exponent: Any) -> Expr:
        """Raise to a power, which may be an expression. An integer's must not be negative."""
        return Function("power", kernels.power, can_fail=True)(self, exponent)

    __pow__ = power

    def is_in(self, values: Iterable[Any] | Expr) -> Expr:
        """Whether the value is among `values`. A null is, only if they include None."""
        return Function("is_in", kernels.is_in)(self, _choices(values))

    def not_in(self, values: Iterable[Any] | Expr) -> Expr:
        """The opposite of `is_in`, so a null passes unless `values` includes None."""
        return Function("not_in", kernels.not_in)(self, _choices(values))

    def cast(self, target_type: DataType, *, safe: bool = True) -> Expr:
        """Convert to another type. Unless `safe` is False, losing information is an error."""
        target = target_type.to_arrow_dtype() if isinstance(target_type, DataType) else target_type
        if not isinstance(target, pa.DataType):
            raise TypeError(f"cast takes a DataType, such as DataType.int64(), not {target!r}.")
        kernel = functools.partial(pc.cast, target_type=target, safe=safe)
        return Function("cast", kernel, can_fail=True, constants=(f"{target}",))(self)

    def alias(self, name: builtins.str) -> Expr:
        """The same values, under a name."""
        return Alias(self, name)

    @property
    def name(self) -> builtins.str | None:
        """The name of a column or an alias, and otherwise None."""
        return None

    @property
    def str(self) -> namespaces.Strings:
        """The functions of text."""
        return _namespaces().Strings(self)  # type: ignore[no-any-return]

    @property
    def list(self) -> namespaces.Lists:
        """The functions of lists."""
        return _namespaces().Lists(self)  # type: ignore[no-any-return]

    @property
    def struct(self) -> namespaces.Structs:
        """The fields of structs."""
        return _namespaces().Structs(self)  # type: ignore[no-any-return]

    @property
    def dt(self) -> namespaces.Times:
        """The functions of dates and times."""
        return _namespaces().Times(self)  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        raise TypeError(
            f"{self!r} has a value for each row, so it is neither true nor false. Use &, | and ~ "
            "for and, or and not, with each comparison in brackets: (col('a') > 1) & col('b')."
        )

    def __repr__(self) -> builtins.str:
        text = fold(self, lambda node, operands: _shortened(node._text(operands)))
        return text[1:-1] if isinstance(self, Call) and self.function.is_infix else text

    def _text(self, operands: Sequence[builtins.str]) -> builtins.str:
        raise NotImplementedError

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise no_such_function("An expression", name, Expr)


@dataclass(frozen=True, eq=False, repr=False)
class Column(Expr):
    column: str

    @property
    def name(self) -> str:
        return self.column

    def _text(self, operands: Sequence[str]) -> str:
        return f"col({self.column!r})"


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expr):
    scalar: pa.Scalar

    def _text(self, operands: Sequence[str]) -> str:
        if isinstance(self.scalar, pa.ListScalar) and self.scalar.is_valid:
            return reprlib.repr(self.scalar.values[: reprlib.aRepr.maxlist + 1].to_pylist())
        return repr(self.scalar.as_py())

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow pickles a scalar as its Python value, which has no nanoseconds.
        return _first_of, (pa.repeat(self.scalar, 1),)


def _first_of(values: pa.Array) -> Literal:
    return Literal(values[0])


@dataclass(frozen=True, eq=False, repr=False)
class Call(Expr):
    function: Function
    _operands: tuple[Expr, ...]

    def _text(self, operands: Sequence[str]) -> str:
        return self.function.text(operands)

    def __reduce__(self) -> tuple[Any, ...]:
        # Flat, since pickle recurses, and a sum of 500 columns is a tree 500 deep.
        places = {id(node): (place, node) for place, node in enumerate(walk(self))}
        entries = [
            (node.function, [places[id(each)][0] for each in node._operands])
            if isinstance(node, Call)
            else node
            for _, node in places.values()
        ]
        return _unflattened, (entries,)


def _unflattened(entries: Sequence[Expr | tuple[Function, list[int]]]) -> Expr:
    nodes: list[Expr] = []
    for entry in entries:
        if not isinstance(entry, Expr):
            entry = Call(entry[0], tuple(nodes[place] for place in entry[1]))
        nodes.append(entry)
    return nodes[-1]


class Alias(Expr):
    """Only ever the root of a tree: `as_expr` unwraps it."""

    def __init__(self, named: Expr, name: str) -> None:
        self._operands = (as_expr(named),)
        self._name = column_name(name)

    @property
    def name(self) -> str:
        return self._name

    def _text(self, operands: Sequence[str]) -> str:
        return f"{operands[0]}.alias({self._name!r})"


class Star(Expr):
    def _text(self, operands: Sequence[str]) -> str:
        return "star()"


@dataclass(frozen=True, eq=False, repr=False)
class Download(Expr):
    column: str
    filesystem: Any

    def _text(self, operands: Sequence[str]) -> str:
        return f"download({self.column!r})"


def as_expr(value: Any) -> Expr:
    """An operand: an expression with one value for each row, or a constant."""
    if isinstance(value, Star):
        raise TypeError("star() stands for all columns, so it cannot be used as one value.")
    if isinstance(value, Download):
        raise TypeError(f"{value!r} must be a column by itself: with_column('bytes', {value!r}).")
    if isinstance(value, Expr):
        return value._operands[0] if isinstance(value, Alias) else value
    return Literal(to_scalar(value))


def _choices(values: Any) -> Expr:
    if isinstance(values, Expr):
        if not isinstance(as_expr(values), Literal):
            raise TypeError(
                f"is_in and not_in take a list of constants, not {values!r}. To look values up in "
                "a column, use join() with left_semi or left_anti."
            )
        return values
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return as_expr([values])
    return as_expr(list(values))


def column_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A column's name must be a str, not {name!r}.")
    return name


def no_such_function(owner: str, name: str, kind: type) -> AttributeError:
    known = [each for each in dir(kind) if not each.startswith("_")]
    hint = "" if name.startswith("_") else f" {suggestion(name, known)}"
    return AttributeError(f"{owner} has no {name!r}.{hint}")


def _namespaces() -> Any:
    from sunglint.data._expressions import namespaces  # They are built from this module.

    return namespaces


def _shortened(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return text if len(text) <= _LONGEST_TEXT else f"{text[:half]}...{text[3 - half :]}"


def walk(root: Expr) -> Iterator[Expr]:
    """Each node once, after its operands. It does not recurse, so any depth will do."""
    seen: set[int] = set()
    stack = [(root, False)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack += [(each, False) for each in reversed(node._operands)]


def fold(root: Expr, combine: Callable[[Expr, list[T]], T]) -> T:
    """Compute from the leaves up. A node that is used twice is computed once."""
    results: dict[int, T] = {}
    for node in walk(root):
        results[id(node)] = combine(node, [results[id(each)] for each in node._operands])
    return results[id(root)]
