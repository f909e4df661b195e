"""The logical plan: an immutable tree that says what a dataset is. Building one runs nothing."""

from __future__ import annotations

import abc
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

import pyarrow as pa

from sunglint.data._blocks.block import Piece
from sunglint.data._plan.compute import Compute, Request, TaskPoolStrategy
from sunglint.data._plan.step import Columns, Reader, Step

if TYPE_CHECKING:
    from sunglint.data._execution.submitter import Submitter
    from sunglint.data.context import DataContext

Pieces = Generator[Piece, None, None]

TASK_BYTES = 32 * 2**20
"""The input of a read task, where a source can choose: enough to hide its overhead."""


class Partition(NamedTuple):
    """The input of one read task."""

    read: Reader
    rows: int | None = None
    files: tuple[str, ...] = ()
    inputs: Sequence[Piece] = ()
    """Stored rows, which the task is given as the arguments of `read`."""
    whole: bool = False
    """The blocks that `read` yields are neither joined nor cut."""


class Summary(NamedTuple):
    """What is known of a dataset without reading its rows."""

    rows: int | None = None
    schema: pa.Schema | None = None


class Source(Protocol):
    @property
    def name(self) -> str: ...
    def summary(self, submitter: Submitter, request: Request) -> Summary: ...
    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> Sequence[Partition]:
        """At most `count` partitions, or with None as many as suit the source's size."""


class Redistribution(abc.ABC):
    """Work that must see all of its input before it gives any output, such as a sort.

    It runs as a source does: `partitions` does the first half, and the second half is a task for
    each partition, which is retried, held back and fused with what follows like any read.
    """

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @abc.abstractmethod
    def partitions(
        self, inputs: Sequence[Node], run: Callable[[Node], Pieces], submitter: Submitter
    ) -> Sequence[Partition]:
        """`run` executes a plan, such as an input with a step added, as part of this execution."""

    @property
    def keeps_rows(self) -> bool:
        """Whether its output is the rows of its one input, in any order."""
        return False

    def needs(self, wanted: Columns) -> Columns:
        """The columns of its inputs from which the `wanted` ones of its output are made."""
        return None

    def filterable(self, columns: frozenset[str]) -> Sequence[int]:
        """The inputs from which rows that fail a test of these columns may be dropped first."""
        return ()


@dataclass(frozen=True, eq=False)
class Read:
    source: Source
    compute: TaskPoolStrategy = field(default_factory=TaskPoolStrategy)
    request: Request = field(default_factory=Request)
    num_blocks: int | None = None


@dataclass(frozen=True, eq=False)
class Scan:
    """A `Read` whose partitions are known, with the steps that were fused into it."""

    source_name: str
    partitions: Sequence[Partition]
    compute: TaskPoolStrategy
    request: Request
    min_blocks: int
    """With fewer partitions than this, their output is cut up for the next operator."""
    steps: tuple[Step, ...] = ()
    fed_by: tuple[int, ...] = ()
    """If it is an exchange's second half, the places in the figures of what the first half read."""


@dataclass(frozen=True, eq=False)
class Stored:
    pieces: Sequence[Piece]


@dataclass(frozen=True, eq=False)
class Map:
    input: Node
    steps: tuple[Step, ...]
    compute: Compute
    request: Request
    needs_min_rows: bool = False
    """Its first step's `min_rows` is a promise to the user, which fusion would break."""
    exact_rows: int | None = None
    """Each task but the last is given just this many rows. Set `needs_min_rows` with it."""


@dataclass(frozen=True, eq=False)
class Limit:
    input: Node
    rows: int


@dataclass(frozen=True, eq=False)
class Exchange:
    inputs: tuple[Node, ...]
    work: Redistribution
    compute: TaskPoolStrategy = field(default_factory=TaskPoolStrategy)
    request: Request = field(default_factory=Request)


@dataclass(frozen=True, eq=False)
class Union:
    inputs: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Mix:
    inputs: tuple[Node, ...]
    weights: tuple[float, ...]
    stops_on_shortest: bool


@dataclass(frozen=True, eq=False)
class Zip:
    inputs: tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Within:
    """Its input's rows, made under the settings of the dataset that the input came from."""

    input: Node
    context: DataContext

    def settings(self, outer: DataContext) -> DataContext:
        """Its context. With no selector of its own, it takes that of the dataset around it."""
        own, selector = self.context.execution_options, outer.execution_options.label_selector
        if own.label_selector or not selector:
            return self.context
        return replace(self.context, execution_options=replace(own, label_selector=selector))


Unary = Map | Limit | Within
Nary = Exchange | Union | Mix | Zip
Node = Read | Scan | Stored | Unary | Nary


def inputs_of(node: Node) -> tuple[Node, ...]:
    if isinstance(node, Nary):
        return node.inputs
    return (node.input,) if isinstance(node, Unary) else ()


def with_inputs(node: Node, inputs: Sequence[Node]) -> Node:
    if isinstance(node, Nary):
        return replace(node, inputs=tuple(inputs))
    return replace(node, input=inputs[0]) if isinstance(node, Unary) else node


def name_of(node: Node) -> str:
    match node:
        case Read():
            return node.source.name
        case Scan():
            return "->".join([node.source_name, *(step.name for step in node.steps)])
        case Map():
            return "->".join(step.name for step in node.steps)
        case Limit():
            return f"Limit({node.rows})"
        case Exchange():
            return node.work.name
        case Stored():
            return "Materialized"
        case Union() | Mix() | Zip() | Within():
            return type(node).__name__


def walk(node: Node) -> list[Node]:
    """All of a plan's nodes, each after its inputs."""
    found, pending = [], [node]
    while pending:
        found.append(pending.pop())
        pending += inputs_of(found[-1])
    return found[::-1]
