"""Sets aside the rows on which a user's function fails, for `on_error=`.

A task reports its bad rows to the process that runs the dataset, which counts and keeps them. A
row is known by its operator, its values and how many equal rows that run met before it, so that
running a dataset again keeps nothing twice.
"""

from __future__ import annotations

import hashlib
import logging
import os
import posixpath
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from sunglint.core import uris
from sunglint.core.remote_errors import frames_after
from sunglint.data._arguments import optional_number
from sunglint.data._blocks import columns, foreign, python_objects
from sunglint.data._blocks.block import Block
from sunglint.data._execution import task
from sunglint.data._transforms.attended import AttendedStep, Listener
from sunglint.data._transforms.user_function import UserFunction
from sunglint.exceptions import RayError

if TYPE_CHECKING:
    from typing_extensions import Self

    from sunglint.data.dataset import MaterializedDataset

logger = logging.getLogger("sunglint.data")

_COLUMN = "_error"
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_ERROR = pa.struct(
    [(name, pa.string()) for name in ("operator", "type", "message", "traceback", "id")]
    + [("files", pa.list_(pa.string()))]
)


class TooManyBadRowsError(RayError):
    """An operator set aside more rows than its `BadRows.limit`."""


class BadRows:
    """Pass one as `on_error=` to keep the rows on which a function raises, and carry on.

    Rows are kept in this object, or as Parquet files in the folder `path`. A dataset that runs in
    another process, as under `streaming_split` or Train, needs a `path`. An operator that meets
    more than `limit` bad rows in one run fails it.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, limit: int | None = None
    ) -> None:
        self.path = None if path is None else os.fspath(path)
        if self.path is not None and not uris.is_uri(self.path):
            self.path = os.path.abspath(os.path.expanduser(self.path))
        self.limit = optional_number(limit, "limit", least=0)
        self._held: list[Block] | None = []
        self._seen: set[str] = set()

    def count(self) -> int:
        """How many rows have been set aside so far."""
        return sum(block.num_rows for block in self._blocks())

    def to_dataset(self) -> MaterializedDataset:
        """The rows as their function was given them, each with one more column, "_error".

        That is a dict of "operator", "type", "message", "traceback", "files" and a unique "id".
        """
        from sunglint.data._sources.from_memory import from_blocks

        return from_blocks(list(self._blocks()) or [pa.table({_COLUMN: pa.nulls(0, _ERROR)})])

    def __repr__(self) -> str:
        path = self.path and uris.without_secrets(self.path)
        return f"BadRows(path={path!r}, limit={self.limit})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None, "_seen": set()}

    def _keep(self, block: Block) -> None:
        block = _unseen(block, self._seen)
        if not block.num_rows:
            return
        if self.path is None:
            self._in_memory().append(block)
            return
        import pyarrow.parquet as pq

        files, folder = _open(self.path)
        files.create_dir(folder)
        name = f"{_digest(_ids(block))}.parquet"
        staged = posixpath.join(folder, f".{os.urandom(8).hex()}")
        pq.write_table(block, staged, filesystem=files)
        files.move(staged, posixpath.join(folder, name))

    def _in_memory(self) -> list[Block]:
        if self._held is None:
            raise ValueError(
                "This BadRows was made in another process, which would never see its rows. "
                "Give it a folder that both can reach: BadRows(path)."
            )
        return self._held

    def _blocks(self) -> Iterator[Block]:
        if self.path is None:
            yield from self._in_memory()
            return
        import pyarrow.fs
        import pyarrow.parquet as pq

        files, folder = _open(self.path)
        seen: set[str] = set()
        found = files.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
        for path in sorted(each.path for each in found if each.extension == "parquet"):
            with pq.ParquetFile(path, filesystem=files) as file:
                if _COLUMN in file.schema_arrow.names:
                    yield _unseen(foreign.adopt(file.read()), seen)


OnError: TypeAlias = Literal["raise"] | BadRows


def parse_on_error(on_error: Any) -> BadRows | None:
    if isinstance(on_error, BadRows):
        return on_error
    if on_error != "raise":
        raise ValueError(
            f'on_error must be "raise" or a sunglint.data.BadRows(), not {on_error!r}. A BadRows '
            "skips the rows on which the function fails, and keeps them with their errors."
        )
    return None


def _open(path: str) -> tuple[Any, str]:
    import pyarrow.fs

    if uris.is_uri(path):
        return uris.resolve(path, "The path of BadRows")
    return pyarrow.fs.LocalFileSystem(), path


def _ids(block: Block) -> list[str]:
    return [error["id"] for error in block[_COLUMN].to_pylist()]


def _unseen(block: Block, seen: set[str]) -> Block:
    ids = _ids(block)
    fresh = [each not in seen for each in ids]
    seen.update(ids)
    return block.filter(pa.array(fresh, pa.bool_()))


def _digest(values: Sequence[Any]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for value in values:
        is_dense = isinstance(value, np.ndarray) and value.dtype != object
        digest.update(value.tobytes() if is_dense else repr(value).encode(errors="replace"))
        digest.update(b"\0")
    return digest.hexdigest()


class _Note(NamedTuple):
    step: str
    rows: Block
    errors: list[dict[str, Any]]


@dataclass(frozen=True)
class UserStep(AttendedStep):
    """A step that calls a user's function, and may set aside the rows on which that fails."""

    fn: UserFunction
    bad_rows: BadRows | None = None
    token: str = field(default="", kw_only=True)
    """Tells this step's notes from those of the steps that it is fused with."""

    def started(self) -> Self:
        return replace(self, fn=self.fn.started())

    def opened(self) -> tuple[Self, Listener]:
        if self.bad_rows is None:
            return self, Listener()
        step = replace(self, token=os.urandom(8).hex())
        return step, _Tally(step.name, step.token, self.bad_rows)

    def set_aside(self, block: Block, errors: dict[int, Exception]) -> None:
        """Report the rows of `block` at these positions."""
        if not errors:
            return
        rows = block.take(list(errors))
        values = [
            # A pickle is the same each time, unlike the repr of what it holds.
            column.to_pylist()
            if python_objects.is_object(column.type)
            else columns.to_values(column)
            for column in rows.columns
        ]
        described = [
            {
                "operator": self.name,
                "type": type(error).__name__,
                "message": _storable(str(error)),
                "traceback": _storable(_user_traceback(error)),
                "id": _digest([self.name, *row]),
                "files": list(task.current_task().files),
            }
            for error, row in zip(errors.values(), zip(*values, strict=True), strict=True)
        ]
        task.report(_Note(self.token, rows, described))


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _user_traceback(error: Exception) -> str:
    return "".join(traceback.format_exception(type(error), error, frames_after(error, _PACKAGE)))


class _Tally(Listener):
    """Counts and keeps one step's bad rows during one run."""

    def __init__(self, operator: str, token: str, bad_rows: BadRows) -> None:
        if bad_rows.path is None:
            bad_rows._in_memory()
        self._operator = operator
        self._token = token
        self._bad_rows = bad_rows
        self._equal_rows: Counter[str] = Counter()
        self._types: Counter[str] = Counter()

    def receive(self, note: Any) -> None:
        if not isinstance(note, _Note) or note.step != self._token:
            return
        if not self._types:
            logger.warning(
                "%s is setting bad rows aside. The first: %s: %s",
                *(self._operator, note.errors[0]["type"], note.errors[0]["message"]),
            )
        for error in note.errors:
            self._types[error["type"]] += 1
            self._equal_rows[error["id"]] += 1
            error["id"] += f"-{self._equal_rows[error['id']]}"
        rows = note.rows.select([name for name in note.rows.column_names if name != _COLUMN])
        self._bad_rows._keep(rows.append_column(_COLUMN, pa.array(note.errors, _ERROR)))
        limit = self._bad_rows.limit
        if limit is not None and self._types.total() > limit:
            raise TooManyBadRowsError(
                f"{self._operator} failed on {self._types.total()} rows, and its BadRows has "
                f"limit={limit}. The last error:\n{note.errors[-1]['traceback']}"
            )

    def close(self) -> None:
        if total := self._types.total():
            logger.warning(
                "%s set aside %s (%s). To see them, call to_dataset() on its %r.",
                self._operator,
                "1 bad row" if total == 1 else f"{total:,} bad rows",
                ", ".join(f"{count:,} {name}" for name, count in self._types.most_common()),
                self._bad_rows,
            )
