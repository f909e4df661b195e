"""The methods that make one dataset of several."""

from __future__ import annotations

import enum
import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.nodes import Mix, Node, Union, Zip

if TYPE_CHECKING:
    from sunglint.data.dataset import Dataset


class MixStoppingCondition(enum.Enum):
    """When `Dataset.mix` ends."""

    STOP_ON_SHORTEST = "stop_on_shortest"
    """When it is the turn of a dataset that has run out."""
    STOP_ON_LONGEST_DROP = "stop_on_longest_drop"
    """When all have run out."""


class CombiningMethods(DatasetBase):
    def union(self, *other: Dataset) -> Dataset:
        """This dataset's rows, and then those of each of the others.

        With `execution_options.preserve_order`, it takes one block from each in turn, as Ray does.
        """
        inputs = self._operands(other, "union")
        if not self._context.execution_options.preserve_order:
            nested = (each.inputs if isinstance(each, Union) else [each] for each in inputs)
            inputs = tuple(each for plans in nested for each in plans)
        return self._derived(Union(inputs))

    def zip(self, *other: Dataset) -> Dataset:
        """The columns of all the datasets, side by side. They must have as many rows.

        A name that is taken gets a suffix: a second `id` is `id_1`, and a third `id_2`.
        """
        return self._derived(Zip(self._operands(other, "zip")))

    def mix(
        self,
        *other: Dataset,
        weights: Sequence[float] | None = None,
        stopping_condition: MixStoppingCondition = MixStoppingCondition.STOP_ON_LONGEST_DROP,
    ) -> Dataset:
        """Interleave the datasets' blocks, so that their rows come in the ratio of `weights`.

        For a finer mix, make the blocks small with `repartition(target_num_rows_per_block=...)`.
        """
        inputs = self._operands(other, "mix")
        weights = [1.0] * len(inputs) if weights is None else list(weights)
        if len(weights) != len(inputs):
            raise ValueError(f"mix has {len(inputs)} datasets and {len(weights)} weights.")
        if not all(isinstance(w, numbers.Real) and 0 < w < math.inf for w in weights):
            raise ValueError(f"The weights of mix must be numbers above 0, not {weights}.")
        shortest = MixStoppingCondition(stopping_condition) is MixStoppingCondition.STOP_ON_SHORTEST
        return self._derived(Mix(inputs, tuple(map(float, weights)), shortest))

    def _operands(self, others: Sequence[Dataset], call: str) -> tuple[Node, ...]:
        return (self._plan, *(self._operand(other, call) for other in others))
