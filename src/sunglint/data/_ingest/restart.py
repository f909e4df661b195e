"""Cuts from a plan the work that comes before a mark, and has the rest mark its pieces.

A task's first block inherits the mark of its first input, so a mark reaches the output only where
no operator holds rows from before it. Marks pass maps and plain unions. Any other node is taken as
a source: it runs again, and its first rows are dropped before they reach the work that follows.
"""

from __future__ import annotations

import zlib
from dataclasses import replace

from sunglint.data._blocks.block import Mark, Piece, Tap, even_sizes
from sunglint.data._ingest.position import misfit
from sunglint.data._plan.nodes import (
    Limit,
    Map,
    Node,
    Scan,
    Stored,
    Union,
    Within,
    inputs_of,
    with_inputs,
)
from sunglint.data.context import DataContext


class Restart:
    def __init__(self, mark: Mark, context: DataContext) -> None:
        self._mark = mark
        self._context = context
        self._row = mark.row
        self._layout = 0
        self._inner_layout = 0
        """For marks with an offset, which also depends on the steps that share a source's tasks."""

    def trimmed(self, plan: Node) -> tuple[Node, dict[Node, Tap]]:
        """Given a plan whose partitions are known, what to run and what to tap in it."""
        mark, unit = self._mark, 0
        built: list[Node] = []
        taps: dict[Node, Tap] = {}
        for node, is_source in self._reached_by_marks(plan):
            if not is_source:
                first = len(built) - len(inputs_of(node))
                if isinstance(node, Limit):
                    node = replace(node, rows=max(0, node.rows - mark.row))
                built[first:] = [with_inputs(node, built[first:])]
                continue
            shape = [(p.rows, p.files) for p in node.partitions] if isinstance(node, Scan) else [0]
            self._layout = zlib.crc32(ascii(shape).encode(), self._layout)
            steps = node.steps if isinstance(node, Scan | Map) else ()
            inner = self._layout, type(node).__name__, sum(not step.keeps_rows for step in steps)
            self._inner_layout = zlib.crc32(ascii(inner).encode(), self._inner_layout)
            done = min(max(0, mark.unit - unit), len(shape))
            skip = mark.offset if unit + done == mark.unit and done < len(shape) else 0
            numbering = _Numbering(unit + done, skip, by_task=isinstance(node, Scan))
            if done == len(shape):
                built.append(Stored([]))
            elif isinstance(node, Stored):
                built.append(Stored([p for p in map(numbering, node.pieces) if p is not None]))
            else:
                built.append(_without(node, done) if isinstance(node, Scan) else replace(node))
                taps[built[-1]] = numbering
            unit += len(shape)
        if mark != Mark() and mark.layout != self._layout_for(mark):
            raise misfit("it is no longer divided into the same blocks")
        return built[0], taps

    def completed(self, piece: Piece) -> Piece:
        """Each piece of the output passes here, for its mark to say where in the output it is."""
        row, self._row = self._row, self._row + piece.rows
        if (mark := piece.mark) is None:
            return piece
        return piece._replace(mark=Mark(mark.unit, mark.offset, row, self._layout_for(mark)))

    def _layout_for(self, mark: Mark) -> int:
        return self._inner_layout if mark.offset else self._layout

    def _reached_by_marks(self, plan: Node) -> list[tuple[Node, bool]]:
        """The nodes, each after its inputs, and whether it is taken as a source."""
        found, pending = [], [(plan, self._context, True)]
        while pending:
            node, context, rows_are_the_outputs = pending.pop()
            match node:
                case Map():
                    # A seeded step's draws go by how many rows it has been given.
                    passes = not any(hasattr(step, "seed") for step in node.steps)
                    rows_are_the_outputs &= all(step.keeps_rows for step in node.steps)
                case Within():
                    passes, context = True, node.context
                case Union():
                    passes = not context.execution_options.preserve_order
                    rows_are_the_outputs = False
                case _:
                    passes = isinstance(node, Limit) and rows_are_the_outputs
            found.append((node, not passes))
            if passes:
                pending += [(each, context, rows_are_the_outputs) for each in inputs_of(node)]
        return found[::-1]


def _without(scan: Scan, done: int) -> Scan:
    count = len(scan.partitions)
    blocks = even_sizes(max(scan.min_blocks, count), count)
    return replace(scan, partitions=scan.partitions[done:], min_blocks=sum(blocks[done:]))


class _Numbering:
    """Marks every piece of one source, and drops the first `skip` rows."""

    def __init__(self, first_unit: int, skip: int, by_task: bool) -> None:
        self._first_unit = self._unit = first_unit
        self._skip = skip
        self._by_task = by_task
        self._offset = 0

    def __call__(self, piece: Piece) -> Piece | None:
        if self._by_task and piece.mark is not None and piece.mark.unit:
            if self._skip:
                raise misfit("the block in which the state was taken now has fewer rows")
            self._unit, self._offset = self._first_unit + piece.mark.unit, 0
        is_before = self._skip >= max(piece.rows, 1)  # An empty one would pass its mark on.
        dropped = min(self._skip, piece.rows)
        mark = Mark(self._unit, self._offset + dropped)
        self._skip -= dropped
        self._offset += piece.rows
        if is_before:
            return None
        return (piece.cut(dropped, piece.rows) if dropped else piece)._replace(mark=mark)
