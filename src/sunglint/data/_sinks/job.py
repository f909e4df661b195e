"""Runs one write from the driver: the sink's hooks, its tasks, and the commit."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from sunglint.core import confinement, objects
from sunglint.core.storage.location import Location
from sunglint.core.strategies import NodeAffinitySchedulingStrategy
from sunglint.data._checkpoint.plan import Resumable
from sunglint.data._checkpoint.store import Checkpoint, Job
from sunglint.data._execution.executor import execute
from sunglint.data._execution.placement import check_operators, check_plan
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request, TaskPoolStrategy
from sunglint.data._plan.nodes import Map, Node
from sunglint.data._sinks.modes import SaveMode
from sunglint.data._sinks.parquet import ParquetDatasink
from sunglint.data._sinks.sql import SQLDatasink
from sunglint.data._sinks.step import Report, Write
from sunglint.data._sinks.transaction import Transaction, contents, new_write_id, repair
from sunglint.data.checkpoint import CheckpointConfig
from sunglint.data.datasource.datasink import Datasink, WriteResult
from sunglint.data.datasource.file_datasink import FileDatasink

logger = logging.getLogger("sunglint.data")


@dataclass
class WriteJob:
    sink: Datasink[Any]
    compute: TaskPoolStrategy
    request: Request
    submitter: Submitter
    schema_of: Callable[[Node], pa.Schema | None]

    def __post_init__(self) -> None:
        self._id = new_write_id()
        self._result: WriteResult[Any] = WriteResult(0, 0, [])
        self._folder: Location | None = None
        self._mode = SaveMode.APPEND
        if isinstance(self.sink, FileDatasink):
            self._folder = Location.parse(self.sink.path, self.sink.filesystem)
            self._mode = self.sink.mode
        if not self.sink.supports_distributed_writes:
            here = NodeAffinitySchedulingStrategy(self.submitter.engine.identity().node_id, False)
            options = {**self.request.options, "scheduling_strategy": here}
            self.request = replace(self.request, options=options)

    def run(self, plan: Node) -> None:
        context = self.submitter.context
        check_plan(plan, context)
        check_operators([(Write.name, self.request, context)])
        config = context.checkpoint_config
        resumable = config and Resumable.of(plan, config)
        if self._folder is not None:
            self._check_folder(self._folder)
        if config and resumable:
            self._run_checkpointed(resumable, config)
            return
        self._repair()
        if self._mode_allows():
            with self._hooks(plan), self._transaction() as transaction:
                reports = list(self._reports(plan, self._step(transaction)))
                if transaction:
                    self._commit_all(reports, transaction)

    def _commit_all(self, reports: list[Report], transaction: Transaction) -> None:
        assert self._folder is not None
        files = [file for report in reports for file in report.files]
        # One file with no rows keeps the schema of an empty dataset.
        files = [file for file in files if not file.is_empty] or files[:1]
        if not files:
            logger.warning("No file is written to %s, as the dataset has no rows.", self._folder)
        if isinstance(self.sink, ParquetDatasink):
            staging = transaction.staging.path
            files = self.sink.with_one_schema(files, staging, self.request, self.submitter)
        old = contents(self._folder) if self._mode is SaveMode.OVERWRITE else []
        transaction.check(files, replaceable=old)
        transaction.commit(files, old)

    def _run_checkpointed(self, resumable: Resumable, config: CheckpointConfig) -> None:
        if self._folder is not None and self._mode is SaveMode.OVERWRITE:
            resumable.refuse_reading(self._folder)
        output = self._folder.path if self._folder else None
        if isinstance(self.sink, SQLDatasink):
            output = self.sink.sql
        job = Job(resumable.source_name, config.id_column, self.sink.get_name(), output)
        with contextlib.closing(Checkpoint(config, job, self._folder)) as checkpoint:
            self._repair()  # Only now is it certain that no earlier run is alive.
            if not checkpoint.resume():
                if not self._mode_allows():
                    return
                checkpoint.begin()
            if not checkpoint.finished:
                self._require_shared(checkpoint.place, "checkpoint_path")
                plan = resumable.without(checkpoint.done)
                with self._hooks(plan), self._transaction() as transaction:
                    self._commit_each(plan, resumable, checkpoint, transaction)
            checkpoint.finish()

    def _commit_each(
        self,
        plan: Node,
        resumable: Resumable,
        checkpoint: Checkpoint,
        transaction: Transaction | None,
    ) -> None:
        step = self._step(transaction)
        step = replace(step, id_log=checkpoint.id_log, first_task=checkpoint.next_task)
        schema_only: list[Report] = []
        with contextlib.closing(self._reports(plan, step)) as reports:
            for group in resumable.whole_groups(reports, schema_only):
                checkpoint.commit(group, transaction)
        if not checkpoint.next_task and schema_only:
            checkpoint.commit(schema_only[:1], transaction)
        if self._mode is SaveMode.OVERWRITE:
            checkpoint.delete_other_output()

    def _step(self, transaction: Transaction | None) -> Write:
        return Write(self.sink, self._id, transaction.staging.path if transaction else None)

    def _reports(self, plan: Node, step: Write) -> Generator[Report, None, None]:
        bundles = bool(step.min_rows or step.min_bytes)
        writing = Map(plan, (step,), self.compute, self.request, needs_min_rows=bundles)
        with contextlib.closing(execute(writing, self.submitter, writes=True)) as pieces:
            for piece in pieces:
                for report in Report.all_in(objects.get(piece.ref).slice(piece.start, piece.rows)):
                    self._result.num_rows += report.rows
                    self._result.size_bytes += report.nbytes
                    self._result.write_returns.append(report.returned)
                    yield report

    @contextlib.contextmanager
    def _hooks(self, plan: Node) -> Iterator[None]:
        try:
            start = self.sink.on_write_start
            if not inspect.signature(start).parameters:
                self._call_hook(start)
            elif type(self.sink).on_write_start is not Datasink.on_write_start:
                # Finding the schema may take a task, so only if it is wanted.
                self._call_hook(start, self.schema_of(plan))
            yield
            self._call_hook(self.sink.on_write_complete, self._result)
        except Exception as error:
            self._call_hook(self.sink.on_write_failed, error)
            raise

    def _call_hook(self, hook: Callable[..., None], *args: Any) -> None:
        with confinement.within(self.submitter.selector):
            hook(*args)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[Transaction | None]:
        if (folder := self._folder) is None:
            yield None
            return
        is_new = folder.is_local and not folder.exists()
        transaction = Transaction(folder, self._id)
        try:
            transaction.begin()
            self._require_shared(transaction.staging, "The output folder")
            yield transaction
        except BaseException:
            # The first error is the one to raise, and the next write repeats what fails here.
            with contextlib.suppress(OSError):
                transaction.close()
                if is_new:
                    os.rmdir(folder.path)
            raise
        transaction.close()

    def _require_shared(self, folder: Location, what: str) -> None:
        if folder.is_local and self.sink.supports_distributed_writes:
            self.submitter.require_shared_folder(folder.path, what)

    def _check_folder(self, folder: Location) -> None:
        assert isinstance(self.sink, FileDatasink)
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file, and a write needs a folder.")
        if not (self.sink.try_create_dir or folder.on_object_store or folder.exists()):
            raise FileNotFoundError(f"There is no folder {folder}, and try_create_dir=False.")

    def _mode_allows(self) -> bool:
        if self._mode in (SaveMode.APPEND, SaveMode.OVERWRITE):
            return True
        if self._folder is None or not contents(self._folder):
            return True
        problem = f"{self._folder} already exists and holds files, and mode={self._mode.value!r}."
        if self._mode is not SaveMode.IGNORE:
            raise ValueError(problem)
        logger.warning("%s Nothing is written.", problem)
        return False

    def _repair(self) -> None:
        if self._folder is not None:
            repair(self._folder)
