"""What the file formats share: listing, settling on one schema, and grouping into tasks."""

from __future__ import annotations

import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.data._blocks.block import Block, conform, widen
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._plan.nodes import Partition, Summary
from sunglint.data._sources.files import File, FileSet, group_evenly
from sunglint.data._sources.memory import block_count

logger = logging.getLogger("sunglint.data")

_FILES_PER_INSPECTION = 1000
_FILE_OVERHEAD = 32 * 2**10
"""The bytes that could be read in the time that it takes to open a file."""


class Fragment(NamedTuple):
    """The smallest part of a file that can be read by itself."""

    path: str
    nbytes: int
    rows: int | None = None
    part: Any = None


class Inspection(NamedTuple):
    schema: pa.Schema
    fragments: list[Fragment]


class FileFormat(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def advice(self) -> str:
        """What to do when files disagree on a column's type."""

    def files_to_inspect(self, files: Sequence[File]) -> int:
        """How many of the first files to look into before any is read."""

    def inspect(self, filesystem: pafs.FileSystem, file: File) -> Inspection: ...
    def select(self, schema: pa.Schema) -> pa.Schema:
        """The columns that the user asked for, of all that there are."""

    def read(self, filesystem: pafs.FileSystem, fragment: Fragment) -> Iterable[Block]: ...


class _Survey(NamedTuple):
    schema: pa.Schema | None
    fragments: list[Fragment]
    complete: bool
    """Every file was inspected, so the schema is final."""


class FileSource:
    """Looks at its files when it is first used, and reads those same files from then on."""

    def __init__(self, files: FileSet, file_format: FileFormat) -> None:
        self.name = file_format.name
        self._files = files
        self._format = file_format
        self._survey: _Survey | None = None

    def summary(self, submitter: Submitter, request: Request) -> Summary:
        survey = self._surveyed(submitter, request)
        return Summary(_rows(survey.fragments), survey.schema)

    def partitions(
        self, submitter: Submitter, request: Request, count: int | None
    ) -> list[Partition]:
        schema, fragments, complete = self._surveyed(submitter, request)
        sizes = [fragment.nbytes + _FILE_OVERHEAD for fragment in fragments]
        read = functools.partial(_read, self._files, self._format, schema, complete)
        return [
            Partition(
                functools.partial(read, group),
                _rows(group),
                tuple(dict.fromkeys(fragment.path for fragment in group)),
            )
            for group in group_evenly(fragments, sizes, count or block_count(sum(sizes), submitter))
        ]

    def _surveyed(self, submitter: Submitter, request: Request) -> _Survey:
        if self._survey is not None:
            return self._survey
        # Looking at files needs the read's placement and environment, but none of its resources.
        kept = {k: v for k, v in request.options.items() if k not in ("num_gpus", "memory")}
        light = Request(kept | {"num_cpus": 0})
        (files,) = submitter.run_each(_list, "ListFiles", light, [(self._files,)])
        sample = files[: self._format.files_to_inspect(files)]
        inspections: list[Inspection] = []
        if sample:
            sizes = [file.size + _FILE_OVERHEAD for file in sample]
            tasks = max(submitter.capacity.parallelism, len(sample) // _FILES_PER_INSPECTION)
            calls = [(self._files, self._format, g) for g in group_evenly(sample, sizes, tasks)]
            for found in submitter.run_each(_inspect, "InspectFiles", light, calls):
                inspections += found

        schema = None
        strangers = []
        for file, inspection in zip(sample, inspections, strict=True):
            names = set(inspection.schema.names)
            if schema and names and names.isdisjoint(schema.names):
                strangers.append(file.path)
            known = inspection.schema if schema is None else schema
            schema = _widen(known, inspection.schema, file.path, self._format)
        if strangers:
            logger.warning(
                "%s has no column in common with the files before it, such as %s. Both are read, "
                "with nulls. If one is not data, leave it out with file_extensions= or a glob.",
                *(strangers[0], sample[0].path),
            )
        fragments = [fragment for each in inspections for fragment in each.fragments]
        fragments += [Fragment(file.path, file.size) for file in files[len(sample) :]]
        schema = None if schema is None else self._format.select(schema)
        self._survey = _Survey(schema, fragments, len(sample) == len(files))
        return self._survey


def _rows(fragments: Sequence[Fragment]) -> int | None:
    counts = [fragment.rows for fragment in fragments if fragment.rows is not None]
    return sum(counts) if len(counts) == len(fragments) else None


def _widen(known: pa.Schema, found: pa.Schema, path: str, file_format: FileFormat) -> pa.Schema:
    try:
        return widen(known, found, f"the earlier files and {path}")
    except ValueError as error:
        raise ValueError(f"{error} {file_format.advice}") from None


def _list(files: FileSet) -> Sequence[File]:
    return files.list()


def _inspect(files: FileSet, file_format: FileFormat, group: Sequence[File]) -> list[Inspection]:
    inspections: list[Inspection] = []
    for file in group:
        schema, fragments = file_format.inspect(files.filesystem, file)
        empty = pa.Table.from_batches([], schema)
        schema = files.add_path_columns(empty, file.path).schema.remove_metadata()
        if inspections and schema.equals(inspections[-1].schema):
            schema = inspections[-1].schema  # So that it is pickled once.
        inspections.append(Inspection(schema, fragments))
    return inspections


def _read(
    files: FileSet,
    file_format: FileFormat,
    schema: pa.Schema | None,
    schema_is_final: bool,
    fragments: Sequence[Fragment],
) -> Iterator[Block]:
    for fragment in fragments:
        for block in file_format.read(files.filesystem, fragment):
            block = files.add_path_columns(block, fragment.path).replace_schema_metadata()
            if schema is None:
                schema = block.schema
            elif not schema_is_final:
                schema = _widen(schema, block.schema, fragment.path, file_format)
            yield conform(block, schema, fragment.path)
