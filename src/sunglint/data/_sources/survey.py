"""The look at a read's files that comes before its tasks: their names, sizes and one schema."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core import uris
from sunglint.data._blocks.block import widen
from sunglint.data._execution.submitter import Submitter
from sunglint.data._plan.compute import Request
from sunglint.data._sources.file_format import FileFormat, Fragment, Inspection, Naming
from sunglint.data._sources.files import File, FileSet, group_evenly, map_requests
from sunglint.data._sources.path_columns import PathColumns
from sunglint.data._sources.streams import Span

logger = logging.getLogger("sunglint.data")

FILE_OVERHEAD = 32 * 2**10
"""The bytes that could be read in the time that it takes to open a file."""
_FILES_PER_TASK = 1000
_SPANS_PER_TASK = 8


class Survey(NamedTuple):
    schema: pa.Schema | None
    """Of the inspected files and of all paths, before the format selects from it."""
    fragments: list[Fragment]
    complete: bool
    """Every file was inspected, so each is known to fit the schema."""
    stored: frozenset[str]
    """The columns that some inspected file holds itself."""


def without_resources(request: Request) -> Request:
    """Looking at a source needs the read's placement and environment, and nothing else."""
    kept = {k: v for k, v in request.options.items() if k not in ("num_gpus", "memory")}
    return Request(kept | {"num_cpus": 0})


def take_survey(
    file_set: FileSet,
    file_format: FileFormat,
    path_columns: PathColumns,
    submitter: Submitter,
    request: Request,
) -> Survey:
    request = without_resources(request)
    (files,) = submitter.run_each(_list, "ListFiles", request, [(file_set,)])
    sample = files[: file_format.files_to_inspect(files, submitter.context.type_inference_bytes)]

    def inspect(units: Sequence[tuple[File, Span | None]]) -> list[Inspection | None]:
        sizes = [FILE_OVERHEAD + (s.stop - s.start if s else file.size) for file, s in units]
        work = sum(1 / (_SPANS_PER_TASK if span else _FILES_PER_TASK) for _, span in units)
        tasks = max(submitter.capacity.parallelism, int(work))
        groups = group_evenly(units, sizes, tasks) if units else []
        calls = [(file_set.filesystem, file_format, group) for group in groups]
        found = submitter.run_each(_inspect, "InspectFiles", request, calls)
        return list(itertools.chain.from_iterable(found))

    spans: list[Sequence[Span | None]] = [file_format.spans(file) or [None] for file in sample]
    parts = iter(inspect([(f, s) for f, each in zip(sample, spans, strict=True) for s in each]))
    joined = [_join(file_format, list(itertools.islice(parts, len(each)))) for each in spans]
    wholes = iter(inspect([(f, None) for f, each in zip(sample, joined, strict=True) if not each]))
    inspections = [found for each in joined if (found := each or next(wholes))]

    fragments = [fragment for each in inspections for fragment in each.fragments]
    on_disk = sum(file.size for file in sample)
    growth = sum(fragment.nbytes for fragment in fragments) / on_disk if on_disk else 1
    for file in files[len(sample) :]:
        fragments += [
            f._replace(nbytes=int(f.nbytes * growth)) for f in file_format.fragments(file)
        ]
    if not (sample and file_format.is_tabular):
        return Survey(None, fragments, False, frozenset())
    schemas = {file.path: each.schema for file, each in zip(sample, inspections, strict=True)}
    filled = {fragment.path for fragment in fragments if fragment.rows}
    empty = schemas.keys() - filled if filled else set()
    fragments = [fragment for fragment in fragments if fragment.path not in empty]
    for path in empty:
        # An empty file's types are often guesses: pandas makes an empty column float64.
        schemas[path] = pa.schema((name, pa.null()) for name in schemas[path].names)
    schema, stored = _one_schema(schemas, files, file_format, path_columns)
    return Survey(schema, fragments, len(sample) == len(files), stored)


def _join(file_format: FileFormat, found: Sequence[Inspection | None]) -> Inspection | None:
    if len(found) == 1:
        return found[0]
    parts = [part for part in found if part is not None]
    if len(parts) < len(found):
        return None
    with Naming(parts[0].fragments[0].path):
        if (whole := file_format.join(parts)) is None:
            return None
    starts = itertools.accumulate((each.rows or 0 for each in whole.fragments), initial=0)
    numbered = [f._replace(position=at) for f, at in zip(whole.fragments, starts, strict=False)]
    return Inspection(whole.schema, numbered)


def _one_schema(
    schemas: dict[str, pa.Schema],
    files: Sequence[File],
    file_format: FileFormat,
    path_columns: PathColumns,
) -> tuple[pa.Schema, frozenset[str]]:
    merged, last, stranger = pa.schema([]), None, None
    stored: set[str] = set()
    for path, schema in schemas.items():
        if schema is not last:
            if stored and schema and stored.isdisjoint(schema.names):
                stranger = stranger or path
            stored.update(schema.names)
            merged = widen_for(merged, schema, path, file_format) if merged else schema
            last = schema
    if stranger:
        logger.warning(
            "%s has no column in common with the files before it, such as %s. Both are read, "
            "with nulls. If one is not data, leave it out with file_extensions= or a glob.",
            *(uris.scrub(stranger), uris.scrub(next(iter(schemas)))),
        )
    added: set[str] = set()
    for path, _ in files:
        names = path_columns.values(path, schemas[path].names if path in schemas else stored).keys()
        if new := [path_columns.field(name) for name in names if name not in added]:
            added.update(names)
            merged = widen_for(merged, pa.schema(new), f"the path {path}", file_format)
    return merged, frozenset(stored)


def widen_for(known: pa.Schema, found: pa.Schema, path: str, file_format: FileFormat) -> pa.Schema:
    try:
        return widen(known, found, f"the earlier files and {path}")
    except ValueError as error:
        raise ValueError(uris.scrub(f"{error} {file_format.advice}")) from None


def require_fit(known: pa.Schema, found: pa.Schema, path: str, file_format: FileFormat) -> None:
    """For a file that was not inspected. Other tasks have passed on rows, so `known` is final."""
    before = dict(zip(known.names, known.types, strict=True))
    for each in widen_for(known, found, path, file_format):
        if each.type != before.get(each.name):
            raise ValueError(
                f"The column {each.name!r} is {found.field(each.name).type} in {uris.scrub(path)}, "
                f"and {before.get(each.name, 'missing')} in the first files, from which the types "
                "were taken. To take them from every file, at the cost of parsing each twice, set "
                "ds.context.type_inference_bytes = None."
            )


def _list(files: FileSet) -> Sequence[File]:
    return files.list()


def _inspect(
    filesystem: pafs.FileSystem, file_format: FileFormat, units: Sequence[tuple[File, Span | None]]
) -> list[Inspection | None]:
    def inspect(unit: tuple[File, Span | None]) -> Inspection | None:
        file, span = unit
        try:
            with Naming(file.path):
                return file_format.inspect(filesystem, file, span)
        except ValueError:
            if span is None:
                raise
            return None  # The cut may be at fault. If the file is, a look at all of it will say.

    inspections = map_requests(inspect, units, filesystem)
    last = pa.schema([])
    for index, found in enumerate(inspections):
        if found is not None:
            # Equal schemas become one object, which is pickled once.
            last = last if found.schema.equals(last) else found.schema.remove_metadata()
            inspections[index] = found._replace(schema=last)
    return inspections
