"""The methods that describe a dataset."""

from __future__ import annotations

from dataclasses import replace

from sunglint.data._blocks.block import count_rows
from sunglint.data._blocks.schema import Schema
from sunglint.data._execution.executor import execute
from sunglint.data._execution.submitter import Submitter
from sunglint.data._insight.stats import describe, printable
from sunglint.data._methods.base import DatasetBase
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.explanation import explain
from sunglint.data._plan.nodes import Map, Node, Read, Stored, Within, inputs_of, name_of
from sunglint.data._sources.file_source import FileSource
from sunglint.data._transforms.columns import Blank

_MOST_NAMED = 12


class InspectingMethods(DatasetBase):
    def count(self) -> int:
        """The number of rows. Where the source knows it, no row is read."""
        self._check_placement()
        if (rows := self._summary(self._plan).rows) is not None:
            return rows
        no_columns = Map(self._plan, (Blank(frozenset()),), TaskPoolStrategy(), Request())
        return count_rows(execute(no_columns, self._submitter()))

    def schema(self, fetch_if_missing: bool = True) -> Schema | None:
        """The columns, or None if there are none. It may run the dataset up to its first row."""
        if fetch_if_missing or isinstance(self._plan, Stored):
            return self._schema(lent_cpus=0)
        return None if self._known_schema is None else Schema(self._known_schema)

    def columns(self, fetch_if_missing: bool = True) -> list[str] | None:
        """The names in `schema()`."""
        schema = self.schema(fetch_if_missing)
        return None if schema is None else schema.names

    def num_blocks(self) -> int:
        """Known only after `materialize()`."""
        if not isinstance(self._plan, Stored):
            raise NotImplementedError(
                "A dataset's blocks are decided as it runs. Use materialize().num_blocks()."
            )
        return len(self._plan.pieces)

    def size_bytes(self) -> int:
        """The size of the rows in memory. It runs the dataset, unless that is materialized."""
        return sum(piece.nbytes for piece in self._execute())

    def input_files(self) -> list[str]:
        """The files that the rows come from, in the order in which they are listed."""
        self._check_placement()
        found: list[str] = []
        pending = [(self._plan, self._context)]
        while pending:
            node, context = pending.pop()
            if isinstance(node, Stored):
                found += [path for piece in node.pieces for path in piece.files]
            elif isinstance(node, Read) and isinstance(node.source, FileSource):
                unshuffled = replace(node.source, shuffle=None)
                partitions = unshuffled.partitions(Submitter(context), node.request, 1)
                found += [path for partition in partitions for path in partition.files]
            context = node.settings(context) if isinstance(node, Within) else context
            pending += [(each, context) for each in reversed(inputs_of(node))]
        return list(dict.fromkeys(found))

    @property
    def name(self) -> str | None:
        """What progress lines, the history and metrics call this dataset and those made from it."""
        return self._name

    def set_name(self, name: str | None) -> None:
        """See `name`."""
        if not isinstance(name, str | None):
            raise TypeError(f"A dataset's name is a str or None, not {name!r}.")
        self._name = name

    def stats(self) -> str:
        """Where the time of the latest run went: the slowest operator, then each one's figures."""
        if not self._last_run:
            return "This dataset has not run. Consume it or materialize() it, and ask again."
        return describe(self._last_run[0]())

    def explain(self) -> None:
        """Print the plan as it was written and as it will run. This runs nothing."""
        print(explain(self._plan, self._context))

    def __repr__(self) -> str:
        parts = [] if self._name is None else [f"name={self._name!r}"]
        schema = self._known_schema
        if isinstance(self._plan, Stored):
            rows, schema = self._summary(self._plan)
            parts += [f"num_blocks={len(self._plan.pieces)}", f"num_rows={rows}"]
        else:
            parts.append(_outline(self._plan, depth=2))
        if schema is not None:
            columns = _shortened([f"{field.name}: {field.type}" for field in schema])
            parts.append(f"schema={{{', '.join(columns)}}}")
        return printable(f"{type(self).__name__}({', '.join(parts)})")


def _outline(node: Node, depth: int) -> str:
    """One line, in the order in which the rows flow."""
    names = []
    while len(inputs := inputs_of(node)) == 1:
        if not isinstance(node, Within):
            names.append(name_of(node))
        node = inputs[0]
    if inputs and depth:
        branches = _shortened([_outline(each, depth - 1) for each in inputs])
        names.append(f"{name_of(node)}[{', '.join(branches)}]")
    else:
        names.append(name_of(node))
    return " -> ".join(_shortened(names[::-1]))


def _shortened(items: list[str]) -> list[str]:
    if len(items) <= _MOST_NAMED:
        return items
    half = _MOST_NAMED // 2
    return [*items[:half], f"({len(items) - 2 * half} more)", *items[-half:]]
