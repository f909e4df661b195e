"""A read of files, in any format: which fragments each task takes, and what it does with them."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import uris
from sunglint.data._blocks.block import Block, conform
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Partition, Summary
from sunglint.data._plan.pushdown import Bounds, Pushdown
from sunglint.data._sources.file_format import FileFormat, Fragment, Naming
from sunglint.data._sources.file_shuffle import FileShuffleConfig, shuffled
from sunglint.data._sources.files import REQUESTS_AT_ONCE, FileSet, group_evenly, is_local
from sunglint.data._sources.memory import block_count
from sunglint.data._sources.path_columns import PathColumns
from sunglint.data._sources.survey import FILE_OVERHEAD, Survey, require_fit, take_survey, widen_for

_FETCHED_AHEAD_BYTES = 2 * 2**20
"""Fragments up to this size are read several at a time from a remote store."""


@dataclass
class _Shared:
    """What a source has in common with those that are made from it."""

    surveys: dict[int | None, Survey] = field(default_factory=dict)
    """By the `type_inference_bytes` under which each was taken."""
    executions: int = 0


@dataclass(frozen=True, eq=False)
class FileSource:
    """Looks at its files when it is first used, and reads those same files from then on."""

    files: FileSet
    file_format: FileFormat
    path_columns: PathColumns = field(default_factory=PathColumns)
    shuffle: FileShuffleConfig | None = None
    counts_rows: bool = True
    """False if the format leaves out some of the rows that its inspections count."""
    pushdown: Pushdown = field(default_factory=Pushdown)
    _shared: _Shared = field(default_factory=_Shared)

    @property
    def name(self) -> str:
        return self.file_format.name

    @property
    def roots(self) -> tuple[str, ...]:
        """The files, folders and patterns that the user named."""
        return self.files.paths

    def narrowed(self, pushdown: Pushdown) -> FileSource:
        if self.path_columns.row_hash and "row_hash" in pushdown.tested:
            pushdown = replace(pushdown, conditions=())  # A file's own row_hash is not that one.
        # The format's own filter may test any column.
        return replace(self, pushdown=pushdown) if self.counts_rows else self

    def with_row_ids(self, column: str) -> FileSource:
        """With a column such as "a.parquet#7", which is the same for a row in every run."""
        return replace(self, path_columns=replace(self.path_columns, row_id=column))

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        survey = self._surveyed(submitter, request)
        return Summary(self._rows(survey.fragments), self._reading(survey).output_schema())

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        survey = self._surveyed(submitter, request)
        reading, fragments = self._reading(survey), survey.fragments
        if self.shuffle is not None:
            fragments = shuffled(fragments, self.shuffle, self._shared.executions)
            self._shared.executions += 1
        if not (fragments := self._wanted(fragments, survey)):
            return [Partition(reading.nothing, 0)]
        sizes = [fragment.nbytes + FILE_OVERHEAD for fragment in fragments]
        if count is None:
            cpus = submitter.grain.parallelism
            count = max(block_count(sum(sizes), submitter), cpus * self.file_format.tasks_per_cpu)
            count = cpus * math.ceil(count / cpus)  # No CPU is idle in the last round.
        return [
            Partition(
                functools.partial(reading.read, group),
                None if self.pushdown.conditions else self._rows(group),
                tuple(dict.fromkeys(uris.without_secrets(fragment.path) for fragment in group)),
            )
            for group in group_evenly(fragments, sizes, count)
        ]

    def _surveyed(self, submitter: Submitter, request: Request) -> Survey:
        surveys, depth = self._shared.surveys, submitter.context.type_inference_bytes
        if depth not in surveys:
            surveys[depth] = take_survey(
                self.files, self.file_format, self.path_columns, submitter, request
            )
        return surveys[depth]

    def _reading(self, survey: Survey) -> Reading:
        reading = Reading(
            *(self.files.filesystem, self.file_format, self.path_columns),
            *(self.pushdown, survey.schema, survey.complete),
        )
        reading.output_schema()  # A wrong name fails here, and not in every task.
        return reading

    def _rows(self, fragments: Sequence[Fragment]) -> int | None:
        counts = [fragment.rows for fragment in fragments if fragment.rows is not None]
        return sum(counts) if self.counts_rows and len(counts) == len(fragments) else None

    def _wanted(self, fragments: Sequence[Fragment], survey: Survey) -> list[Fragment]:
        """Leave out the files whose paths show that no row of theirs is used."""
        unwanted: set[str] = set()
        if self.pushdown.conditions and survey.complete and survey.schema is not None:
            tested = (self.pushdown.tested - survey.stored).intersection(survey.schema.names)
            paths = list(dict.fromkeys(fragment.path for fragment in fragments)) if tested else []
            values = (self.path_columns.values(path, survey.stored) for path in paths)
            parts = [{name: Bounds.exactly(each.get(name)) for name in tested} for each in values]
            matches = self.pushdown.may_match(survey.schema, parts) if parts else []
            unwanted.update(path for path, kept in zip(paths, matches, strict=True) if not kept)
        return [fragment for fragment in fragments if fragment.path not in unwanted]


@dataclass(frozen=True)
class Reading:
    """All that a read task needs but its fragments. Its size does not grow with the files."""

    filesystem: pafs.FileSystem
    file_format: FileFormat
    path_columns: PathColumns = field(default_factory=PathColumns)
    pushdown: Pushdown = field(default_factory=Pushdown)
    schema: pa.Schema | None = None
    all_inspected: bool = False

    def output_schema(self) -> pa.Schema | None:
        return None if self.schema is None else next(self.nothing()).schema

    def nothing(self) -> Iterator[Block]:
        empty = pa.Table.from_batches([], self.schema or pa.schema([]))
        yield self._finished(self._conformed(empty, empty.schema, ""), "", 0)

    def read(self, fragments: Sequence[Fragment]) -> Iterator[Block]:
        schema, any_block = self.schema, False
        for fragment, blocks in zip(fragments, self._scans(fragments), strict=True):
            path, values = fragment.path, None
            for position, block in blocks:
                if values is None:
                    values = self.path_columns.values(path, block.column_names)
                block = self.path_columns.add_values(block, values)
                if self.file_format.is_tabular:
                    if not (block.num_columns or block.num_rows):
                        continue
                    if schema is None:
                        schema = block.schema
                    elif self.schema is None:
                        schema = widen_for(schema, block.schema, path, self.file_format)
                    elif not self.all_inspected:
                        require_fit(schema, block.schema, path, self.file_format)
                    block = self._conformed(block, schema, path)
                any_block = True
                yield self._finished(block, path, position)
        if not any_block:
            yield from self.nothing()

    def _conformed(self, block: Block, schema: pa.Schema, path: str) -> Block:
        if self.pushdown.columns is not None:
            block = block.select([name for name in block.column_names if self.pushdown.reads(name)])
            schema = self.pushdown.blanked(schema)
        return conform(block, schema, uris.scrub(path))

    def _finished(self, block: Block, path: str, position: int) -> Block:
        names = self.file_format.select(block.schema).names
        whole = self.path_columns.add_identities(block, path, position)
        identities = (self.path_columns.row_hash and "row_hash", self.path_columns.row_id)
        names = [*(n for n in names if n not in identities), *filter(None, identities)]
        whole = self.file_format.finish(whole)
        return whole if names == whole.column_names else whole.select(names)

    def _scans(self, fragments: Sequence[Fragment]) -> Iterator[Iterable[tuple[int, Block]]]:
        small = all(fragment.nbytes <= _FETCHED_AHEAD_BYTES for fragment in fragments)
        if is_local(self.filesystem) or not (small and self.file_format.is_thread_safe):
            return map(self._scan, fragments)
        return _fetched_ahead(self._scan, fragments)

    def _scan(self, fragment: Fragment) -> Iterator[tuple[int, Block]]:
        with Naming(fragment.path):
            yield from self.file_format.scan(self.filesystem, fragment, self.pushdown, self.schema)


def _fetched_ahead(
    scan: Callable[[Fragment], Iterator[tuple[int, Block]]], fragments: Sequence[Fragment]
) -> Iterator[Iterable[tuple[int, Block]]]:
    """Only a fragment's first blocks are fetched early: a small archive can hold a great deal."""

    def begin(fragment: Fragment) -> Iterable[tuple[int, Block]]:
        blocks = scan(fragment)
        return itertools.chain(list(itertools.islice(blocks, 2)), blocks)

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        begun: collections.deque[Future[Iterable[tuple[int, Block]]]] = collections.deque()
        for fragment in fragments:
            begun.append(threads.submit(begin, fragment))
            if len(begun) == REQUESTS_AT_ONCE:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
