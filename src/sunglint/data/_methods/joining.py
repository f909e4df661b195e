"""The method that matches the rows of two datasets by their keys."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sunglint.core.spelling import suggestion
from sunglint.data._arguments import whole_number
from sunglint.data._exchange.join import KINDS, Join
from sunglint.data._exchange.keys import key_names, require_keys
from sunglint.data._expressions.analysis import conjuncts
from sunglint.data._expressions.expr import Call, Column, Expr
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Exchange

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class JoiningMethods(DatasetBase):
    def join(
        self,
        ds: Dataset,
        join_type: str,
        num_partitions: int,
        on: Sequence[str] = ("id",),
        right_on: Sequence[str] | None = None,
        left_suffix: str | None = None,
        right_suffix: str | None = None,
        *,
        condition: Expr | None = None,
        partition_size_hint: int | None = None,
        aggregator_ray_remote_args: Mapping[str, Any] | None = None,
        validate_schemas: bool = False,
    ) -> Dataset:
        """Match rows with those of `ds` whose `right_on` columns equal their `on` columns.

        `join_type` is inner, left_outer, right_outer, full_outer, left_semi, right_semi, left_anti
        or right_anti. A null key matches nothing. Other columns that both sides have need a
        suffix. `condition` adds pairs of columns that must be equal, and that both stay.

        There are `num_partitions` tasks, or more if the rows would not fit in memory, so
        `partition_size_hint` has no effect. `validate_schemas` checks the keys now, not later.
        """
        other = self._operand(ds, "join")
        if not isinstance(join_type, str) or join_type not in KINDS:
            raise ValueError(f"{join_type!r} is not a join_type. {suggestion(join_type, KINDS)}")
        left = key_names(on, "on")
        right = left if right_on is None else key_names(right_on, "right_on")
        if len(left) != len(right):
            raise ValueError(f"on has {len(left)} columns, and right_on has {len(right)}.")
        for name, suffix in (("left_suffix", left_suffix), ("right_suffix", right_suffix)):
            if not isinstance(suffix, str | None):
                raise ValueError(f"{name} must be a string, not {suffix!r}.")
        work = Join(
            join_type,
            whole_number(num_partitions, "num_partitions"),
            (left, right),
            (left_suffix, right_suffix),
            () if condition is None else _equalities(condition),
        )
        request = Request.parse("join", TaskPoolStrategy(), aggregator_ray_remote_args)
        if validate_schemas:
            for dataset, keys, side in ((self, left, "left"), (ds, right, "right")):
                if schema := dataset._schema(0):
                    require_keys(schema.base_schema, keys, f"join, on its {side}")
        return self._derived(Exchange((self._plan, other), work, request=request))


def _equalities(condition: Any) -> tuple[tuple[str, str], ...]:
    pairs = []
    for part in conjuncts(condition) if isinstance(condition, Expr) else [condition]:
        match part:
            case Call(_operands=(Column(column=first), Column(column=second))) if (
                part.function.name == "=="
            ):
                pairs.append((first, second))
            case _:
                raise ValueError(
                    f'join: a condition is col("a") == col("b"), or several joined by &, and '
                    f"{part!r} is not. Use filter() after the join."
                )
    return tuple(pairs)
