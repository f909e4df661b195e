"""Turns a plan into one that skips committed rows, and checks that its ids can be trusted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from sunglint.core.storage.location import Location
from sunglint.data._blocks.block import Block
from sunglint.data._checkpoint.ids import DoneIds, ids_of
from sunglint.data._execution import task
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Map, Node, Read, Stored, name_of
from sunglint.data._plan.step import Columns, Step
from sunglint.data._sources.file_source import FileSource
from sunglint.data._transforms.attended import AttendedStep, Listener
from sunglint.data._transforms.sampling import Sample
from sunglint.data.checkpoint import (
    CheckpointConfig,
    InvalidCheckpointingConfig,
    InvalidCheckpointingOperators,
)
from sunglint.data.context import DataContext

if TYPE_CHECKING:
    from sunglint.data._sinks.step import Report


@dataclass(frozen=True)
class Resumable:
    """A source and the maps after it: the plans in which a row's fate depends on that row alone."""

    source: Read | Stored
    maps: tuple[Map, ...]
    column: str

    @classmethod
    def of(cls, plan: Node, config: CheckpointConfig) -> Resumable:
        maps: list[Map] = []
        # Resumed, a sample would give the rows that it left out a second chance.
        while isinstance(plan, Map) and not any(isinstance(step, Sample) for step in plan.steps):
            maps.insert(0, plan)
            plan = plan.input
        if not isinstance(plan, Read | Stored):
            raise InvalidCheckpointingOperators(
                f"A checkpointed write can have only maps and filters after its read, and this "
                f"one has {name_of(plan)}. Write that result first and read it again, or set "
                "ds.context.checkpoint_config = None."
            )
        if config.has_generated_id_column:
            if not (isinstance(plan, Read) and isinstance(plan.source, FileSource)):
                raise InvalidCheckpointingOperators(
                    f"Ids can be generated only for rows of files, and not for {name_of(plan)}. "
                    "Name a unique column as id_column."
                )
            plan = replace(plan, source=plan.source.with_row_ids(config.id_column))
        return cls(plan, tuple(maps), config.id_column)

    @property
    def source_name(self) -> str:
        return name_of(self.source)

    def refuse_reading(self, output: Location) -> None:
        source = self.source.source if isinstance(self.source, Read) else None
        for root in source.roots if isinstance(source, FileSource) else ():
            if f"{root}/".startswith(f"{output.path}/"):
                raise InvalidCheckpointingOperators(
                    f"A checkpointed write cannot overwrite {output}, which it reads: resumed, "
                    "it would take its own files for input. Write to another folder."
                )

    def without(self, done: DoneIds) -> Node:
        source = self.source
        # The read's own resources, so that the two fuse.
        compute = source.compute if isinstance(source, Read) else TaskPoolStrategy()
        request = source.request if isinstance(source, Read) else Request()
        plan = Map(source, (SkipDone(self.column, done),), compute, request)
        for node in self.maps:
            steps = tuple(KeepingIds(step, self.column) for step in node.steps)
            plan = replace(node, input=plan, steps=steps)
        return plan

    def whole_groups(
        self, reports: Iterable[Report], empty: list[Report]
    ) -> Iterator[list[Report]]:
        """The reports that can be committed together. Those of no rows go to `empty`.

        The rows made from one input row may be divided between two write tasks. If only the first
        were committed, a resumed job would skip that input, and the other's rows would be lost.
        """
        may_divide = not all(step.keeps_rows for node in self.maps for step in node.steps)
        group: list[Report] = []
        for report in reports:
            if not report.rows:
                empty += [report] if report.files and not empty else []
            elif not may_divide:
                yield [report]
            elif group and group[-1].ids.last != report.ids.first:
                yield group
                group = [report]
            else:
                group.append(report)
        if group:
            yield group


class _Skipped(NamedTuple):
    rows: int


@dataclass
class _SkipCount(Listener):
    """A task sees few ids. A repeat in another's shows as more rows skipped than were written."""

    step: SkipDone
    rows: int = 0

    def receive(self, note: Any) -> None:
        self.rows += note.rows if isinstance(note, _Skipped) else 0
        if self.rows > (done := self.step.done).count:
            raise InvalidCheckpointingConfig(
                f"The id column {self.step.column!r} is not unique: {done.count:,} rows are "
                f"committed, and at least {self.rows:,} rows of the input have their ids. Going on "
                f"would lose rows. Delete {done.folder.parent} and the output, and name a unique "
                "column or use generated_id_column."
            )


@dataclass(frozen=True)
class SkipDone(AttendedStep):
    column: str
    done: DoneIds
    name = "SkipCheckpointed"

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted | {self.column}

    def opened(self) -> tuple[Step, Listener]:
        return self, _SkipCount(self)

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        for block in blocks:
            if not block.num_rows:
                yield block
                continue
            ids = ids_of(block, self.column)
            if (repeated := _first_repeat(ids)) is not None:
                raise InvalidCheckpointingConfig(
                    f"The id column {self.column!r} has {repeated!r} more than once, so a resumed "
                    "job could lose rows. Name a unique column, or use generated_id_column."
                )
            if (done := self.done.among(ids)).any():
                task.report(_Skipped(int(done.sum())))
                block = block.filter(~done)
            yield block


@dataclass(frozen=True)
class KeepingIds(AttendedStep):
    """A step, and a check that each row that it makes has the id of a row that it was given."""

    step: Step
    column: str

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def min_rows(self) -> int:
        return self.step.min_rows

    @property
    def keeps_rows(self) -> bool:
        return self.step.keeps_rows

    def needs(self, wanted: Columns) -> Columns:
        needed = self.step.needs(None if wanted is None else wanted | {self.column})
        return None if needed is None else needed | {self.column}

    def opened(self) -> tuple[Step, Listener]:
        if not isinstance(self.step, AttendedStep):
            return super().opened()
        step, listener = self.step.opened()
        return replace(self, step=step), listener

    def started(self) -> Step:
        return replace(self, step=self.step.started())

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        given: list[pa.Array] = []
        made: list[pa.Array] = []
        for block in self.step.apply(self._noting(blocks, given), context):
            if block.num_rows and self.column not in block.column_names:
                raise self._error("drops it")
            yield from self._noting([block], made)
        if made:
            self._check(pa.chunked_array(given, given[0].type if given else made[0].type), made)

    def _noting(self, blocks: Iterable[Block], ids: list[pa.Array]) -> Iterator[Block]:
        for block in blocks:
            if block.num_rows:
                ids.append(ids_of(block, self.column))
            yield block

    def _check(self, given: pa.ChunkedArray, made: list[pa.Array]) -> None:
        if any(part.type != given.type for part in made):
            raise self._error("changes its type")
        if given.equals(pa.chunked_array(made)):
            return
        runs = pc.run_end_encode(pa.concat_arrays(made)).values
        if not pc.all(pc.is_in(runs, given)).as_py():
            raise self._error("changes its values")
        if (repeated := _first_repeat(runs)) is not None:
            raise self._error(
                f"puts other rows between those that it makes from the id {repeated!r}. "
                "Keep each id's rows together"
            )

    def _error(self, fault: str) -> Exception:
        return InvalidCheckpointingOperators(
            f"A checkpointed write knows rows by the column {self.column!r}, "
            f"and {self.name} {fault}."
        )


def _first_repeat(ids: pa.Array) -> object:
    if len(ids) < 2 or pc.all(pc.less(ids[:-1], ids[1:])).as_py():
        return None
    counts = ids.value_counts()
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else None
