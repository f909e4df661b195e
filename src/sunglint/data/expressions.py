"""Expressions over columns, for `Dataset.filter` and `Dataset.with_column`.

They run on whole columns at once, and the optimiser can see into them, so a filter that is an
expression can skip files and row groups.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sunglint.data._expressions.expr import Column, Download, Expr, Star, as_expr, column_name
from sunglint.data._expressions.udf import Instance, Udf
from sunglint.data.datatype import DataType

__all__ = ["DataType", "Expr", "col", "download", "lit", "pyarrow_udf", "star", "udf"]


def col(name: str) -> Expr:
    """The column of that name."""
    return Column(column_name(name))


def lit(value: Any) -> Expr:
    """The same value in every row."""
    return as_expr(value)


def star() -> Expr:
    """Every column, in `select_columns([star(), (col("a") * 2).alias("b")])`."""
    return Star()


def download(uri_column_name: str, *, filesystem: Any = None) -> Expr:
    """The bytes of the file that each row names by a path or a URI, for `with_column`.

    A file that cannot be read gives a null, and a warning.
    """
    return Download(column_name(uri_column_name), filesystem)


def udf(return_dtype: DataType) -> Callable[[Any], Callable[..., Any]]:
    """Decorate a function of Arrow arrays, so that calling it on expressions gives an expression.

    It must return one value for each row, as an Arrow array, a NumPy array or a pandas Series.
    `return_dtype` is the column's type where there are no rows. A decorated class is called with
    its constructor's arguments first, and is constructed once in each actor of a pool.
    """
    if not isinstance(return_dtype, DataType):
        raise TypeError(
            f"Write @udf(return_dtype=DataType.int64()) or the like. {return_dtype!r} is not a "
            "DataType."
        )

    def caller(name: str, fn: Callable[..., Any]) -> Callable[..., Expr]:
        def call(*args: Any, **kwargs: Any) -> Expr:
            return Udf.call(name, fn, return_dtype, args, kwargs)

        return call

    def decorate(fn: Any) -> Callable[..., Any]:
        if not callable(fn) or (inspect.isclass(fn) and "__call__" not in dir(fn)):
            raise TypeError(f"udf takes a function, or a class with a __call__ method, not {fn!r}.")
        name = getattr(fn, "__name__", type(fn).__name__)

        def construct(*args: Any, **kwargs: Any) -> Callable[..., Expr]:
            return caller(name, Instance(fn, args, kwargs))

        wrapper = construct if inspect.isclass(fn) else caller(name, fn)
        return functools.update_wrapper(wrapper, fn, updated=())

    return decorate


pyarrow_udf = udf

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        raise AttributeError(
            f"sunglint.data.expressions has no {name!r}. It provides {', '.join(__all__)}."
        )
