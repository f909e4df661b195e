"""The methods that select, rename, compute and filter by columns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sunglint.data._expressions.expr import Column, Download, Expr, Star, as_expr, column_name
from sunglint.data._expressions.parsing import parse
from sunglint.data._expressions.udf import instances_in
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import ActorPoolStrategy, Compute, Request, choose_compute
from sunglint.data._plan.nodes import Map
from sunglint.data._plan.step import Step
from sunglint.data._transforms.bad_rows import OnError, parse_on_error
from sunglint.data._transforms.columns import Drop, Filter, Rename, RenameAll, Select, WithColumns
from sunglint.data._transforms.download import DownloadFiles
from sunglint.data._transforms.map_rows import FilterRows
from sunglint.data._transforms.user_function import UserFunction

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class ColumnMethods(DatasetBase):
    """Each takes the remote options that `map_batches` does, such as `label_selector`."""

    def filter(
        self,
        fn: Callable[..., Any] | None = None,
        expr: str | Expr | None = None,
        *,
        compute: Compute | None = None,
        fn_args: Iterable[Any] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        fn_constructor_args: Iterable[Any] | None = None,
        fn_constructor_kwargs: Mapping[str, Any] | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
        on_error: OnError = "raise",
        **ray_remote_args: Any,
    ) -> Dataset:
        """The rows for which `fn(row)` is true, or else `expr` is: null counts as false.

        `expr` is an expression, such as `col("a") > 1`, or text, such as `"a > 1 and b == 'x'"`.
        It is far faster than `fn`, and lets a read skip files and row groups.
        """
        if (fn is None) == (expr is None):
            raise ValueError("filter takes exactly one of fn and expr.")
        if isinstance(fn, str | Expr):
            raise ValueError(f"fn must be a function. For an expression: filter(expr={fn!r}).")
        options = dict(ray_remote_args, num_cpus=num_cpus, num_gpus=num_gpus, memory=memory)
        arguments = fn_args, fn_kwargs, fn_constructor_args, fn_constructor_kwargs
        if fn is not None:
            function = UserFunction.parse(fn, *arguments)
            step = FilterRows(function, parse_on_error(on_error))
            placement = function.placement("filter", compute, concurrency, options)
            return self._derived(Map(self._plan, (step,), *placement))
        if on_error != "raise" or any(each is not None for each in arguments):
            raise ValueError(
                "fn_args, fn_kwargs, the constructor's arguments and on_error need fn, not expr."
            )
        condition = parse(expr) if isinstance(expr, str) else _expression(expr, "expr")
        compute = _compute(compute, concurrency, condition)
        return self._with_steps("filter", [Filter(condition)], compute, options)

    def with_column(
        self,
        column_name: str,
        expr: Expr,
        *,
        compute: Compute | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Add a column that is computed by an expression, or replace the one of that name."""
        options = dict(ray_remote_args, num_cpus=num_cpus, num_gpus=num_gpus, memory=memory)
        return self._assigning("with_column", {column_name: expr}, compute, options)

    def with_columns(
        self,
        exprs: Mapping[str, Expr] | None = None,
        *more_exprs: Mapping[str, Expr],
        compute: Compute | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Add or replace several columns. Each expression sees the columns as they were before."""
        assigned: dict[str, Expr] = {}
        for given in ({} if exprs is None else exprs, *more_exprs):
            if not isinstance(given, Mapping):
                raise TypeError(
                    f"with_columns takes dicts of names and expressions, not {given!r}."
                )
            assigned |= given
        options = dict(ray_remote_args, num_cpus=num_cpus, num_gpus=num_gpus, memory=memory)
        return self._assigning("with_columns", assigned, compute, options)

    def select_columns(
        self,
        cols: str | Sequence[str | Expr],
        *,
        compute: Compute | None = None,
        concurrency: int | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Only these columns, in this order. A Parquet read decodes no others.

        Beside names, `cols` may hold expressions that have an `alias`, and `star()`.
        """
        given = _listed(cols, "select_columns")
        chosen = [each for each in given if not isinstance(each, Star)]
        names = _distinct(map(_output_name, chosen), "select_columns")
        computed = {
            name: as_expr(each)
            for name, each in zip(names, chosen, strict=True)
            if not isinstance(each, str | Column)
        }
        if not given:
            raise ValueError("select_columns needs at least one column.")
        steps: Sequence[Step]
        if len(chosen) == len(given):
            steps = [WithColumns(computed), Select(names)] if computed else [Select(names)]
        else:
            steps = [WithColumns({name: Column(name) for name in names} | computed)]
        options = dict(ray_remote_args, num_cpus=num_cpus, num_gpus=num_gpus, memory=memory)
        compute = _compute(compute, concurrency, *computed.values())
        return self._with_steps("select_columns", steps, compute, options)

    def drop_columns(
        self,
        cols: str | Sequence[str],
        *,
        compute: Compute | None = None,
        concurrency: int | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """All columns but these."""
        names = _distinct(_listed(cols, "drop_columns"), "drop_columns")
        options = dict(ray_remote_args, num_cpus=num_cpus, num_gpus=num_gpus, memory=memory)
        steps = [Drop(names)] if names else []
        return self._with_steps("drop_columns", steps, _compute(compute, concurrency), options)

    def rename_columns(
        self,
        names: Sequence[str] | Mapping[str, str],
        *,
        concurrency: int | None = None,
        num_cpus: float | None = None,
        num_gpus: float | None = None,
        memory: float | None = None,
        **ray_remote_args: Any,
    ) -> Dataset:
        """Rename by a dict of old and new names, or by a list with a name for every column."""
        if isinstance(names, Mapping):
            old, new = (
                _distinct(names, "rename_columns"),
                _distinct(names.values(), "rename_columns"),
            )
            step: Step = Rename(dict(zip(old, new, strict=True)))
        elif isinstance(names, list | tuple):
            step = RenameAll(_distinct(names, "rename_columns"))
        else:
            raise TypeError(f"rename_columns takes a dict or a list of names, not {names!r}.")
        if not names:
            raise ValueError("rename_columns needs at least one name.")
        options = dict(ray_remote_args, num_cpus=num_cpus, num_gpus=num_gpus, memory=memory)
        return self._with_steps("rename_columns", [step], _compute(None, concurrency), options)

    def _assigning(
        self, call: str, assigned: Mapping[str, Expr], compute: Any, options: Mapping[str, Any]
    ) -> Dataset:
        match list(assigned.items()):
            case [(name, Download(column, filesystem))]:
                step = DownloadFiles(column, column_name(name), filesystem)
                return self._with_steps(call, [step], _compute(compute, None), options)
        computed = {
            column_name(name): _expression(each, f"The column {name!r}")
            for name, each in assigned.items()
        }
        steps = [WithColumns(computed)] if computed else []
        return self._with_steps(call, steps, _compute(compute, None, *computed.values()), options)

    def _with_steps(
        self, call: str, steps: Sequence[Step], compute: Compute, options: Mapping[str, Any]
    ) -> Dataset:
        request = Request.parse(call, compute, options)
        plan = Map(self._plan, tuple(steps), compute, request) if steps else self._plan
        return self._derived(plan)


def _compute(compute: Any, concurrency: Any, *expressions: Expr) -> Compute:
    """Actors if they are asked for, or if an expression has a class to construct."""
    on_actors = isinstance(compute, ActorPoolStrategy) or bool(instances_in(*expressions))
    return choose_compute(on_actors, compute, concurrency)


def _expression(value: Any, what: str) -> Expr:
    if not isinstance(value, Expr):
        advice = "For a function, use udf or map_batches." if callable(value) else "Use col or lit."
        raise TypeError(f"{what} needs an expression, not {value!r}. {advice}")
    return as_expr(value)


def _output_name(chosen: Any) -> Any:
    if not isinstance(chosen, Expr):
        return chosen
    if chosen.name is None:
        raise ValueError(f"{chosen!r} needs a name to be a column. Give it one with alias().")
    return chosen.name


def _listed(cols: Any, call: str) -> list[Any]:
    if isinstance(cols, str | Expr):
        return [cols]
    if not isinstance(cols, Iterable):
        raise TypeError(f"{call} takes a name or a list of names, not {cols!r}.")
    return list(cols)


def _distinct(given: Iterable[Any], call: str) -> tuple[str, ...]:
    names = tuple(given)
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"{call} takes the names of columns, and {name!r} is not a str.")
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{call} was given the name {name!r} {count} times.")
    return names
