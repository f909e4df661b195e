"""The last step of a plan that writes: it gives a task's blocks to the sink, and reports."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from sunglint.core.pickling import dumps
from sunglint.data._blocks.block import Block
from sunglint.data._checkpoint.ids import IdLog, TaskIds
from sunglint.data._execution.task import current_task
from sunglint.data._plan.step import Step
from sunglint.data._sinks.staging import Stage, StagedFile
from sunglint.data.context import DataContext
from sunglint.data.datasource.datasink import Datasink, TaskContext
from sunglint.data.datasource.file_datasink import FileDatasink


@dataclass
class Report:
    """What one task wrote. It is a single row, so that two attempts' reports cannot be mixed."""

    task_index: int
    rows: int = 0
    nbytes: int = 0
    returned: Any = None
    files: list[StagedFile] = field(default_factory=list)
    ids: TaskIds = field(default_factory=TaskIds)

    def to_block(self) -> Block:
        figures = {"rows": [self.rows], "bytes": [self.nbytes], "files": [len(self.files)]}
        return pa.table({**figures, "report": pa.array([dumps(self)], pa.large_binary())})

    @staticmethod
    def all_in(block: Block) -> list[Report]:
        return list(map(pickle.loads, block["report"].to_pylist())) if block.num_rows else []


@dataclass(frozen=True)
class Write(Step):
    sink: Datasink[Any]
    write_id: str
    staging: str | None = None
    id_log: IdLog | None = None
    first_task: int = 0
    name = "Write"

    @property
    def min_rows(self) -> int:
        return self.sink.min_rows_per_write or 0

    @property
    def min_bytes(self) -> int:
        return self.sink.min_bytes_per_write or 0

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        report = Report(self.first_task + current_task().number)
        sink = copy.copy(self.sink)
        if self.staging is not None:
            assert isinstance(sink, FileDatasink)
            sink._stage = Stage(self.staging)
            report.files = sink._stage.files
        if self.id_log is not None:
            blocks = self.id_log.noting(blocks, report.ids)
        failures: list[Exception] = []
        counted = _counted(blocks, report, failures)
        task = TaskContext(report.task_index, self.name, {"write_uuid": self.write_id})
        report.returned = sink.write(counted, task)
        if failures:
            raise failures[0]  # An earlier step's, which the sink caught: its rows are incomplete.
        for _ in counted:
            pass  # A sink need not read to the end, but the steps before it must get there.
        yield report.to_block()


def _counted(blocks: Iterable[Block], report: Report, failures: list[Exception]) -> Iterator[Block]:
    try:
        for block in blocks:
            report.rows += block.num_rows
            report.nbytes += block.nbytes
            yield block
    except Exception as error:
        failures.append(error)
        raise
