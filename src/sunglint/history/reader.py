"""Reading one session's store. A reader never makes the writer wait, except on a network disk."""

from __future__ import annotations

import contextlib
import json
import math
import os
import sqlite3
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec import Struct, structs

from sunglint.history import closing, folders, query, stretches
from sunglint.history.events import Id
from sunglint.history.query import Query
from sunglint.history.resources import EVENTS, TASKS, Resource
from sunglint.history.schema import FORMAT_VERSION

Row = dict[str, Any]
_A = TypeVar("_A")
_B = TypeVar("_B")

_READERS: dict[str, Callable[[Any], Any]] = {"json": json.loads, "flag": bool}


class HistoryError(OSError):
    """A session's history is missing, or cannot be read."""


class MissingError(HistoryError):
    """The history can be read, and lacks what was asked for."""


class QueryTimeoutError(HistoryError):
    pass


class Page(Struct):
    rows: list[Row]
    next_offset: int | None
    """None on the last page."""
    dropped: int
    """How many rows that might have matched are no longer kept."""


class History:
    """Owned by one thread at a time. Opening a killed session's store closes its record."""

    def __init__(self, folder: str, timeout: float = math.inf) -> None:
        """`timeout` is the most seconds that any one query may take."""
        self.folder = folder
        self.name = folders.as_utf8(os.path.basename(folder))
        self._timeout = timeout
        self._deadline = math.inf
        with self._explaining_errors():
            self._db = self._connect("ro")
            try:
                self._undo_torn_commit()
                self._check_format()
                self.close_if_killed()
            except BaseException:
                self._db.close()
                raise

    def __enter__(self) -> History:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._db.close()

    @property
    def state(self) -> str:
        """RUNNING, ENDED, KILLED, or INCOMPLETE if its end could not be written."""
        return str(self.value("SELECT state FROM session"))

    @property
    def entrypoint(self) -> str | None:
        """The command line of the first job."""
        first: str | None = self.value("SELECT entrypoint FROM jobs ORDER BY started_at LIMIT 1")
        return first

    def warning(self, *, is_live: bool) -> str | None:
        """What every answer must say if events are missing. `is_live`: its engine has answered."""
        if folders.is_incomplete(self.folder):
            return (
                f"The history of {self.name} could not be written in full, so this answer may lack "
                "the latest events. Was the disk full?"
            )
        if is_live and self.state == "KILLED":
            return (
                "This session's history writer has stopped. The history ends there, and shows what "
                "was running then as killed."
            )
        return None

    def page(self, resource: Resource, question: Query, total: int | None = None) -> Page:
        """Given the `total` that match, it walks from the nearer end."""
        query.select(resource, question)  # The limit is checked as it was given.
        limit, offset = question.limit, question.offset
        longer = structs.replace(question, limit=limit and limit + 1)
        with self.snapshot():
            if total is not None and total <= offset:
                rows = []
            elif tallies := query.tallies(resource, longer):
                parts = stretches.split(longer, self.execute(*tallies))
                rows = [row for part in parts for row in self.rows(resource, *part)]
            elif total is not None and total < 2 * offset:
                rows = list(self.rows(resource, query.mirrored(longer, total)))[::-1]
            else:
                rows = list(self.rows(resource, longer))
            dropped = self.dropped(resource, question)
        if limit is not None and len(rows) > limit:
            return Page(rows[:limit], offset + limit, dropped)
        return Page(rows, None, dropped)

    def rows(
        self, resource: Resource, question: Query, definitions: list[Id] | None = None
    ) -> Iterator[Row]:
        columns = resource.columns(question.detail)
        names = [column.name for column in columns]
        converted = [(each.name, _READERS[each.kind]) for each in columns if each.kind in _READERS]
        for values in self.execute(*query.select(resource, question, definitions)):
            row = dict(zip(names, values, strict=True))
            for name, convert in converted:
                if row[name] is not None:
                    row[name] = convert(row[name])
            yield row

    def find(self, resource: Resource, identifier: Any) -> list[Row]:
        """The rows with this id, in detail. A task has one for each attempt."""
        if identifier is None:
            return []
        by_id = (resource.base[0].name, "=", identifier)
        return list(self.rows(resource, Query(filters=[by_id], detail=True)))

    def count(self, resource: Resource, question: Query) -> int:
        return int(self.value(*query.count(resource, question)))

    def dropped(self, resource: Resource, question: Query) -> int:
        if resource is TASKS:
            return int(self.value(*query.dropped_attempts(question)))
        return self.other_drops().get("library_events", 0) if resource is EVENTS else 0

    def other_drops(self) -> dict[str, int]:
        """Dropped events other than task attempts, by kind."""
        return dict(self.execute("SELECT kind, total FROM other_drops"))

    def load_objects(self, objects: Iterable[tuple[str, int, str, int]]) -> None:
        """Objects have no history. Put the engine's where queries can reach them."""
        self._db.execute(
            "CREATE TEMP TABLE objects (object_id PRIMARY KEY, object_size, location, holders)"
        )
        with self.snapshot():
            self._db.executemany("INSERT INTO temp.objects VALUES (?, ?, ?, ?)", objects)

    def execute(self, sql: str, parameters: Sequence[Any] | dict[str, Any] = ()) -> Iterator[Any]:
        self._deadline = time.monotonic() + self._timeout
        with self._explaining_errors():
            cursor = self._db.execute(sql, parameters)
            while rows := cursor.fetchmany(1000):
                # The time that the caller takes over the rows is not the query's.
                left = self._deadline - time.monotonic()
                yield from rows
                self._deadline = time.monotonic() + left

    def value(self, sql: str, parameters: Sequence[Any] = ()) -> Any:
        """The first value of the first row, or None."""
        rows = list(self.execute(sql, parameters))
        return rows[0][0] if rows else None

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        """Inside this, all queries see the same instant."""
        if self._db.in_transaction:
            yield
            return
        with self._explaining_errors(), self._db:
            self._db.execute("BEGIN")
            yield

    def at_once(
        self, first: Callable[[History], _A], second: Callable[[History], _B]
    ) -> tuple[_A, _B]:
        """Two long readings, each on a core. A live store may change between their instants."""

        def read_second() -> _B:
            with History(self.folder, self._timeout) as other:
                return second(other)

        with ThreadPoolExecutor(1) as thread:
            coming = thread.submit(read_second)
            return first(self), coming.result()

    def close_if_killed(self) -> None:
        self._undo_torn_commit()
        if self.state != "RUNNING" or folders.has_writer(self.folder):
            return
        ending = "INCOMPLETE" if folders.is_incomplete(self.folder) else "KILLED"
        try:
            with contextlib.closing(self._connect("rw")) as writable:
                closing.end_session(writable, ending)
                writable.execute("PRAGMA wal_checkpoint")
        except sqlite3.OperationalError:
            # The disk is read-only or full. Close the record in a temporary copy.
            original, self._db = self._db, self._open("")
            with contextlib.closing(original):
                original.backup(self._db)
            closing.end_session(self._db, ending)
        else:
            # Sessions are ordered by this time, and reading one must not make it the last.
            ended_at = self.value("SELECT updated_at FROM session")
            with contextlib.suppress(OSError):
                os.utime(os.path.join(self.folder, folders.STORE_FILE), (ended_at, ended_at))

    def _undo_torn_commit(self) -> None:
        """Without WAL, a writer killed as it commits leaves a store that only writing can open."""
        journal = os.path.join(self.folder, f"{folders.STORE_FILE}-journal")
        if os.path.exists(journal) and not folders.has_writer(self.folder):
            with self._explaining_errors(), contextlib.closing(self._connect("rw")) as writable:
                writable.execute("PRAGMA user_version")

    def _connect(self, mode: str) -> sqlite3.Connection:
        path = urllib.parse.quote(os.fsencode(os.path.join(self.folder, folders.STORE_FILE)))
        return self._open(f"file:{path}?mode={mode}")

    def _open(self, uri: str) -> sqlite3.Connection:
        wait = min(self._timeout, 10)
        # A log's generator may be handed from one thread to the next, and takes this with it.
        db = sqlite3.connect(
            uri, timeout=wait, isolation_level=None, check_same_thread=False, uri=True
        )
        db.create_function("same_json", 2, query.same_json, deterministic=True)
        db.create_function("casefold", 1, query.casefold, deterministic=True)
        db.set_progress_handler(lambda: time.monotonic() > self._deadline, 200_000)
        return db

    def _check_format(self) -> None:
        version = self.value("PRAGMA user_version")
        if version > FORMAT_VERSION:
            raise HistoryError(
                f"The history in {self.folder} has format {version}, and this Sunglint reads up "
                f"to format {FORMAT_VERSION}. Upgrade Sunglint to read it."
            )
        if version == 0:
            raise HistoryError(
                f"The history in {self.folder} is empty: its session is only starting, or could "
                "not write it. Was the disk full?"
            )

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if str(error) != "interrupted":
                raise HistoryError(
                    f"The history in {self.folder} cannot be read: {error}."
                ) from None
            if time.monotonic() > self._deadline:
                raise QueryTimeoutError(
                    f"The query took more than its timeout of {self._timeout:g} s."
                ) from None
            # SQLite swallows an exception in the progress handler, which is where Ctrl-C lands.
            raise KeyboardInterrupt from None
