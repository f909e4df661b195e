"""A step turns a stream of blocks into another, inside one task. Neighbouring steps fuse."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from sunglint.data._blocks.block import Block

if TYPE_CHECKING:
    from sunglint.data._expressions.expr import Expr
    from sunglint.data.context import DataContext

Reader = Callable[..., Iterable[Block]]
"""The first stage of a task. Its arguments are the blocks of its partition's `inputs`."""

Columns = frozenset[str] | None
"""Some columns by name, or with None all of them."""


class Step(abc.ABC):
    """The defaults promise the optimiser nothing."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterable[Block]: ...

    @property
    def min_rows(self) -> int:
        """How many rows a task should be given, where there are that many."""
        return 0

    @property
    def min_bytes(self) -> int:
        """How many bytes a task should be given, where there are that many."""
        return 0

    @property
    def keeps_rows(self) -> bool:
        """Whether each row in gives one row out, in the same order."""
        return False

    @property
    def shapes_blocks(self) -> bool:
        """Whether its output is stored as it is yielded, with no block joined, cut or dropped."""
        return False

    def needs(self, wanted: Columns) -> Columns:
        """The columns of its input from which the `wanted` ones of its output are made."""
        return None

    @property
    def is_pure(self) -> bool:
        """Whether it is cheap, runs no code of the user's, and cannot fail on some row's value."""
        return False

    @property
    def conditions(self) -> tuple[Expr, ...]:
        """What is true of every row that it lets through."""
        return ()

    def before(self, condition: Expr) -> Expr | None:
        """A condition on its output, put in terms of its input. Asked only of a pure step."""
        return None

    def started(self) -> Step:
        """The step, ready to apply. An actor calls this once, and a task each time."""
        return self
