"""Publishes staged files in a folder: all of them or none, even if the driver is killed.

A write has a hidden folder, which it locks, and in it a journal that is replaced atomically:

    phase      the output folder holds            if the writer is dead, the next write
    staging    the old files                      deletes what was staged
    moving     the old files, and some new ones   takes the new ones out again
    deleting   all new files, and some old ones   deletes the other old ones
    adding     what a checkpoint has recorded,    moves the other files in
               less some of its last files

Each of those repairs may itself be cut short and begun again.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import logging
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeVar

import msgspec

from sunglint.core.storage.location import Location
from sunglint.core.storage.lock import Lock, is_live, take_lock
from sunglint.data._sinks.names import stays_inside
from sunglint.data._sinks.staging import StagedFile

T = TypeVar("T")
R = TypeVar("R")

logger = logging.getLogger("sunglint.data")

_PREFIX = "_sunglint_staging_"
_STAGING = re.compile(rf"{_PREFIX}(?P<began_ns>[0-9a-f]{{16}})[0-9a-f]{{16}}")
_JOURNAL, _FILES = "journal", "files"
_VERSION = 1
_TRANSFERS = 16
_UNCLAIMED_S = 3600
"""A folder with no journal is just being made or removed, unless it is this old."""


class _Move(msgspec.Struct, frozen=True, array_like=True):
    staged: str
    name: str
    replaces: bool
    """An old file has that name, and is set aside until the outcome is settled."""


class _Journal(msgspec.Struct, frozen=True):
    phase: Literal["staging", "moving", "deleting", "adding"] = "staging"
    moves: list[_Move] = []
    old: list[str] = []
    version: int = _VERSION


def new_write_id() -> str:
    """Folders are read in name order, so the time puts appended rows after the earlier ones."""
    return f"{time.time_ns():016x}{os.urandom(8).hex()}"


class Transaction:
    """One write to a folder. Call `close` whatever happens."""

    def __init__(self, folder: Location, write_id: str) -> None:
        self._folder = folder
        self._home = folder / f"{_PREFIX}{write_id}"
        self.staging = self._home / _FILES
        self._lock: Lock | None = None

    def begin(self) -> None:
        self._home.make_folder()
        self._lock = take_lock(self._home)
        self._note(_Journal())
        self.staging.make_folder()

    def check(self, files: Sequence[StagedFile], replaceable: Iterable[str] = ()) -> None:
        """Raise if committing `files` would lose one of them, or an old file that must stay."""
        counts = collections.Counter(file.name for file in files)
        for name in (name for name, count in counts.items() if count > 1):
            raise ValueError(
                f"{counts[name]} files of this write would all be {self._folder / name}. "
                "The filename_provider must put task_index in the name."
            )
        new = sorted(counts.keys() - set(replaceable))
        for name, taken in zip(new, find(self._folder, new), strict=True):
            if taken:
                raise FileExistsError(
                    f"{self._folder / name} exists already, and this write would replace it. "
                    "Have the filename_provider put write_uuid in the name."
                )

    def commit(self, files: Sequence[StagedFile], old: Sequence[str] = ()) -> None:
        """Move checked `files` into place. `close` then deletes the `old` ones."""
        replaced = set(old).intersection(file.name for file in files)
        moves = [_Move(file.staged, file.name, file.name in replaced) for file in files]
        assert self._lock is not None
        self._lock.confirm()
        self._note(_Journal("moving", moves))
        for_each(self._folder, self._move_in, moves)
        self._lock.confirm()
        self._note(_Journal("deleting", old=[name for name in old if name not in replaced]))

    def add(self, files: Sequence[StagedFile]) -> None:
        """Move checked `files` into place for good: once one is there, the others will follow."""
        moves = [_Move(file.staged, file.name, replaces=False) for file in files]
        self._note(_Journal("adding", moves))
        for_each(self._folder, self._move_in, moves)

    def close(self) -> None:
        """Finish a commit that got far enough, or else undo it; and remove the hidden folder."""
        try:
            if self._lock is not None and (journal := self._journal()):
                self._settle(journal)
                self.staging.remove()
                (self._home / _JOURNAL).remove()
        finally:
            if self._lock is not None:
                self._lock.release()
        self._home.remove()

    def _settle(self, journal: _Journal) -> None:
        if journal.phase == "moving":
            for_each(self._folder, self._move_out, journal.moves)
            _prune(self._folder, [move.name for move in journal.moves])
        elif journal.phase == "deleting":
            delete(self._folder, journal.old)
        elif journal.phase == "adding":
            staged = set(self.staging.names())
            for_each(self._folder, self._move_in, [m for m in journal.moves if m.staged in staged])

    def _adopt(self) -> None:
        """Close this transaction of another process, if that is dead."""
        journal = self._journal()
        if journal is None or (journal.phase == "staging" and is_live(self._home)):
            return
        try:
            self._lock = take_lock(self._home)
        except (RuntimeError, FileNotFoundError):
            return  # Its writer is alive, or has just finished.
        if journal.phase in ("moving", "deleting"):
            action = "Undoing" if journal.phase == "moving" else "Finishing"
            logger.warning("%s a write to %s that died as it committed.", action, self._folder)
        self.close()

    def _move_in(self, move: _Move) -> None:
        target = self._folder / move.name
        if move.replaces:
            _rename(target, self._aside(move))
        elif "/" in move.name:
            target.parent.make_folder()
        _rename(self.staging / move.staged, target)

    def _move_out(self, move: _Move) -> None:
        target = self._folder / move.name
        if not move.replaces:
            _delete_file(target)
        elif self._aside(move).exists():
            _rename(self._aside(move), target)

    def _aside(self, move: _Move) -> Location:
        return self.staging / f"{move.staged}.old"

    def _note(self, journal: _Journal) -> None:
        (self._home / _JOURNAL).write(msgspec.msgpack.encode(journal))

    def _journal(self) -> _Journal | None:
        try:
            encoded = (self._home / _JOURNAL).read()
        except FileNotFoundError:
            return None
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            journal = msgspec.msgpack.decode(encoded, type=_Journal)
            moved = (name for move in journal.moves for name in (move.staged, move.name))
            # Its files may get deleted. A store's own keys can be odd, but lead nowhere else.
            names = (*moved, *journal.old) if self._folder.is_local else ()
            if journal.version == _VERSION and all(map(stays_inside, names)):
                return journal
        raise ValueError(
            f"{self._home} is an unfinished write whose journal is damaged, or is from another "
            "version of Sunglint. Check the files beside it, and then delete it."
        )


def repair(folder: Location) -> None:
    """Finish or undo the writes to `folder` whose drivers have died."""
    for match in filter(None, map(_STAGING.fullmatch, sorted(folder.names()))):
        home = folder / match[0]
        if (home / _JOURNAL).exists():
            Transaction(folder, match[0].removeprefix(_PREFIX))._adopt()
        elif time.time() - int(match["began_ns"], 16) / 1e9 > _UNCLAIMED_S:
            home.remove()


def contents(folder: Location) -> list[str]:
    """The committed files below `folder`. A link counts as a file, and is never followed."""
    if not folder.is_local:
        files = [name for name, size in folder.tree().items() if size is not None]
        return [name for name in files if not name.startswith(_PREFIX)]
    found = []
    for parent, folders, files in os.walk(folder.path):
        folders[:] = [name for name in folders if not name.startswith(_PREFIX)]
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        found += [f"{parent}/{name}"[len(folder.path) :].lstrip("/") for name in files + links]
    return found


def find(folder: Location, names: Sequence[str]) -> list[bool]:
    return for_each(folder, lambda name: (folder / name).exists(), names)


def delete(folder: Location, names: Sequence[str]) -> None:
    """Delete those of the files that are there, and the folders that this leaves empty."""
    for_each(folder, lambda name: _delete_file(folder / name), names)
    _prune(folder, names)


def for_each(place: Location, action: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Each request to a store is mostly waiting, so several are made at once."""
    if place.is_local or len(items) < 2:
        return [action(item) for item in items]
    with ThreadPoolExecutor(_TRANSFERS, "sunglint-transfer") as pool:
        return list(pool.map(action, items))


def _prune(folder: Location, deleted: Iterable[str]) -> None:
    parents: set[str] = set()
    for name in deleted:
        while name := posixpath.dirname(name):
            parents.add(name)
    for parent in (folder / name for name in sorted(parents, reverse=True)):
        # Another write may have a file there, or be putting one there now.
        with contextlib.suppress(OSError):
            if parent.is_local:
                os.rmdir(parent.path)
            elif not parent.names():
                parent.remove()


def _rename(source: Location, target: Location) -> None:
    source.filesystem.move(source.path, target.path)


def _delete_file(file: Location) -> None:
    try:
        if file.is_local:
            os.unlink(file.path)
        else:
            file.remote.delete_file(file.path)
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
        if not is_absent and error.errno != errno.ENAMETOOLONG:
            raise
