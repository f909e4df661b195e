"""Adds a column of the bytes of the files that another column names."""

from __future__ import annotations

import functools
import logging
import urllib.parse
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.fs as pafs

from sunglint.core.uris import path_in, scrub
from sunglint.data._blocks.block import Block
from sunglint.data._expressions.evaluation import require_columns
from sunglint.data._expressions.kernels import plain
from sunglint.data._plan.step import Columns, Step
from sunglint.data._sources.files import locate
from sunglint.data._transforms.columns import with_column

if TYPE_CHECKING:
    from sunglint.data.context import DataContext

logger = logging.getLogger("sunglint.data")

_AT_ONCE = 16
_LARGEST_BINARY = 2**31 - 1
_OBJECT_STORES = ("s3://", "gs://", "gcs://")


@dataclass(frozen=True, eq=False)
class DownloadFiles(Step):
    column: str
    output: str
    filesystem: Any

    @property
    def name(self) -> str:
        return f"Download({self.column})"

    @property
    def keeps_rows(self) -> bool:
        return True

    def needs(self, wanted: Columns) -> Columns:
        return None if wanted is None else wanted - {self.output} | {self.column}

    def apply(self, blocks: Iterable[Block], context: DataContext) -> Iterator[Block]:
        fetcher = _Fetcher(self.filesystem)
        for block in blocks:
            if not (block.num_rows or block.num_columns):
                yield block
                continue
            start = 0
            # A block of names may stand for far more than a block of bytes.
            for files in _runs(fetcher.contents(self._uris(block)), context._block_bytes):
                rows = block.slice(start, len(files))
                fits = sum(len(each or b"") for each in files) <= _LARGEST_BINARY
                column = pa.array(files, pa.binary() if fits else pa.large_binary())
                yield with_column(rows, self.output, column)
                start += len(files)

    def _uris(self, block: Block) -> list[str | None]:
        require_columns(block.column_names, [self.column])
        uris = plain(block[self.column])
        if len(uris) and uris.type not in (pa.string(), pa.large_string(), pa.null()):
            raise TypeError(f"download needs paths or URIs, and {self.column!r} is {uris.type}.")
        return list(uris.to_pylist())


def _runs(files: Iterable[bytes | None], most_bytes: int) -> Iterator[list[bytes | None]]:
    """At least one run, though it be empty."""
    run: list[bytes | None] = []
    size = 0
    for file in files:
        if run and size + len(file or b"") > most_bytes:
            yield run
            run, size = [], 0
        run.append(file)
        size += len(file or b"")
    yield run


class _Fetcher:
    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem
        self._bucket = functools.cache(lambda root: locate(root, None))

    def contents(self, uris: list[str | None]) -> Iterator[bytes | None]:
        """In order, with None for what could not be read."""
        failures = []
        for uri, outcome in zip(uris, self._outcomes(uris), strict=True):
            if isinstance(outcome, Exception):
                failures.append(f"{uri}: {outcome}")
            yield None if isinstance(outcome, Exception) else outcome
        if failures:
            logger.warning(
                "%d of %d files could not be downloaded, and are null. The first is %s",
                *(len(failures), len(uris), scrub(failures[0])),
            )

    def _outcomes(self, uris: list[str | None]) -> Iterator[bytes | Exception | None]:
        running: deque[Future[bytes | Exception | None]] = deque()
        with ThreadPoolExecutor(_AT_ONCE, "sunglint-download") as threads:
            for uri in uris:
                running.append(threads.submit(self._fetch, uri))
                if len(running) == _AT_ONCE:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def _fetch(self, uri: str | None) -> bytes | Exception | None:
        if uri is None:
            return None
        try:
            filesystem, path = self._locate(uri)
            with filesystem.open_input_stream(path, compression=None) as stream:
                return bytes(stream.read())
        except (ImportError, MemoryError):
            raise  # No fault of this file's.
        except Exception as error:  # A filesystem may raise anything.
            return error

    def _locate(self, uri: str) -> tuple[pafs.FileSystem, str]:
        if self._filesystem is not None or not uri.startswith(_OBJECT_STORES):
            return locate(uri, self._filesystem)
        # Connecting to a bucket takes longer than reading a small file from it.
        path = path_in(uri)
        filesystem, _ = self._bucket(uri.replace(path, path.partition("/")[0], 1))
        return filesystem, urllib.parse.unquote(path)
