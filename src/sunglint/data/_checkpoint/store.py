"""A checkpoint's folder, and the order of changes that makes a kill harmless at any moment.

    job.json            which job this is, and whether it has finished
    commits/N.json      the files and the id ranges of one commit
    ids/*.parquet       the ids in those ranges

A commit's record is written first, and then its files are added to the output, all or none (see
`Transaction.add`). So only the last record can be without its files, and a resumed job drops it.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

import msgspec

from sunglint.core.storage.local_files import PARTIAL
from sunglint.core.storage.location import Location
from sunglint.core.storage.lock import take_lock
from sunglint.data._checkpoint.ids import DoneIds, IdLog, IdRange, count_inputs
from sunglint.data._sinks.names import stays_inside
from sunglint.data._sinks.transaction import Transaction, contents, delete, find, for_each
from sunglint.data.checkpoint import CheckpointConfig, InvalidCheckpointingConfig

if TYPE_CHECKING:
    from sunglint.data._sinks.step import Report

T = TypeVar("T")

logger = logging.getLogger("sunglint.data")

_VERSION = 1
_JOB, _COMMITS, _IDS = "job.json", "commits", "ids"


class Job(msgspec.Struct, frozen=True):
    """What must be the same for a checkpoint to be resumed. Functions and inputs may differ."""

    source: str
    id_column: str
    sink: str
    output: str | None


class _Versioned(msgspec.Struct, frozen=True):
    version: int


class _State(_Versioned, frozen=True):
    job: Job
    finished: bool = False
    """Every row is committed, and the checkpoint is being deleted."""


class _Commit(msgspec.Struct, frozen=True):
    files: list[str]
    ids: list[IdRange]
    inputs: int
    rows: int
    next_task: int

    def flaw(self) -> str | None:
        """What no job can have written. The files may get deleted, so none may lead elsewhere."""
        for name in self.files:
            if not stays_inside(name):
                return f"{name!r} is not a file of the output"
        for low, high, file in self.ids:
            fits = all(isinstance(each, str) or -(2**63) <= each < 2**63 for each in (low, high))
            is_named = file is None or re.fullmatch(r"\w{1,64}\.parquet", file, re.ASCII)
            if not (type(low) is type(high) and fits and is_named):
                return f"{[low, high, file]!r:.200} is not a range of ids"
        return "a count is negative" if min(self.inputs, self.rows, self.next_task) < 0 else None


class Checkpoint:
    """Holds the folder's lock until it is closed."""

    def __init__(self, config: CheckpointConfig, job: Job, output: Location | None) -> None:
        self.place = config._place
        if output and f"{self.place.path}/".startswith(f"{output.path}/"):
            raise InvalidCheckpointingConfig(
                f"checkpoint_path is {self.place}, which is in the output folder. Put it elsewhere."
            )
        self.id_log = IdLog(self.place / _IDS, config.id_column)
        self.next_task = 0
        self._discards = config.delete_checkpoint_on_success
        self._output = output
        self._state = _State(_VERSION, job)
        self._ranges: list[IdRange] = []
        self._inputs = 0
        self._commits = 0
        self.place.make_folder()
        try:
            self._lock = take_lock(self.place)
        except RuntimeError:
            raise RuntimeError(
                f"Another live job is using the checkpoint {self.place}. "
                "Wait for it, or choose another checkpoint_path."
            ) from None

    @property
    def done(self) -> DoneIds:
        return DoneIds(self.id_log.folder, tuple(self._ranges), self._inputs)

    @property
    def finished(self) -> bool:
        """An earlier run committed every row, and was killed as it tidied up."""
        return self._state.finished

    def resume(self) -> bool:
        """Load what earlier runs have committed. Return whether there was one."""
        if not (self.place / _JOB).exists():
            return False
        version = self._load(self.place / _JOB, _Versioned).version
        if version != _VERSION:
            raise self._unusable(f"has format {version}, and this Sunglint reads format {_VERSION}")
        state = self._load(self.place / _JOB, _State)
        if not (state.finished or self._count_commits()):
            self._discard()  # There is nothing to keep, and perhaps a mistake that is now mended.
            return False
        for name in Job.__struct_fields__:
            then, now = getattr(state.job, name), getattr(self._state.job, name)
            if then != now:
                raise InvalidCheckpointingConfig(
                    f"The checkpoint {self.place} belongs to another job: its {name} is {then!r}, "
                    f"and this one's is {now!r}. Give each job its own checkpoint_path."
                )
        self._state = state
        if not self.finished:
            self._load_commits()
            self._make_folders()
        return True

    def begin(self) -> None:
        # Ray's checkpoints are Parquet files with no job.json; starting afresh would repeat rows.
        if others := [name for name in self.place.names() if not name.startswith(".")]:
            raise InvalidCheckpointingConfig(
                f"{self.place} holds {min(others)}, and is not a checkpoint of Sunglint's. "
                "Choose an empty folder as checkpoint_path."
            )
        self._note(finished=False)
        self._make_folders()

    def commit(self, reports: Sequence[Report], transaction: Transaction | None) -> None:
        files = [file for report in reports for file in report.files]
        commit = _Commit(
            files=[file.name for file in files],
            ids=[each for report in reports for each in report.ids.ranges],
            inputs=count_inputs([report.ids for report in reports]),
            rows=sum(report.rows for report in reports),
            next_task=reports[-1].task_index + 1,
        )
        if transaction:
            transaction.check(files)
        self._lock.confirm()
        self._record(self._commits).write(msgspec.json.encode(commit))
        if transaction:
            transaction.add(files)
        self._commits += 1
        self.next_task = commit.next_task

    def delete_other_output(self) -> None:
        """What makes the job an overwrite."""
        assert self._output is not None
        others = set(contents(self._output))
        for_each(
            self.place, lambda n: others.difference_update(self._files(n)), range(self._commits)
        )
        self._lock.confirm()
        delete(self._output, sorted(others))

    def finish(self) -> None:
        if self._discards or self.finished:
            self._lock.confirm()
            self._note(finished=True)
            self._discard()

    def close(self) -> None:
        self._lock.release()
        names = self.place.names()
        if _JOB not in names:
            for name in names:
                if name in (".lock", ".leases") or name.startswith(PARTIAL):
                    (self.place / name).remove()
            if self.place.is_local:
                with contextlib.suppress(OSError):
                    os.rmdir(self.place.path)

    def _discard(self) -> None:
        for name in (_COMMITS, _IDS, _JOB):
            (self.place / name).remove()

    def _count_commits(self) -> int:
        return sum(name.endswith(".json") for name in (self.place / _COMMITS).names())

    def _files(self, number: int) -> list[str]:
        return self._read_commit(number).files

    def _load_commits(self) -> None:
        count = self._count_commits()
        if count and self._output:
            files = self._files(count - 1)
            if not all(find(self._output, files)):
                delete(self._output, files)
                count -= 1
                self._record(count).remove()
        commits = for_each(self.place, self._load_commit, range(count))
        self._commits = count
        self._ranges = [each for commit in commits for each in commit.ids]
        if len({type(each.low) for each in self._ranges}) > 1:
            raise self._unusable("is damaged: some of its ids are text and some are integers")
        self._inputs = sum(commit.inputs for commit in commits)
        self.next_task = commits[-1].next_task if commits else 0
        rows = sum(commit.rows for commit in commits)
        logger.info("Resuming from %s, where %s rows are committed.", self.place, f"{rows:,}")

    def _load_commit(self, number: int) -> _Commit:
        commit = self._read_commit(number)
        if self._output and commit.files and not (self._output / commit.files[0]).exists():
            raise self._unusable(f"lists {self._output / commit.files[0]}, which is gone")
        return msgspec.structs.replace(commit, files=[])

    def _read_commit(self, number: int) -> _Commit:
        commit = self._load(file := self._record(number), _Commit)
        if flaw := commit.flaw():
            raise self._unusable(f"has damaged its {file.name} ({flaw})")
        return commit

    def _load(self, file: Location, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(file.read(), type=kind)
        except (FileNotFoundError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._unusable(f"has lost or damaged its {file.name} ({error})") from None

    def _record(self, number: int) -> Location:
        return self.place / _COMMITS / f"{number:08}.json"

    def _make_folders(self) -> None:
        for name in (_COMMITS, _IDS):
            (self.place / name).make_folder()

    def _note(self, finished: bool) -> None:
        self._state = msgspec.structs.replace(self._state, finished=finished)
        (self.place / _JOB).write(msgspec.json.encode(self._state))

    def _unusable(self, fault: str) -> Exception:
        return InvalidCheckpointingConfig(
            f"The checkpoint {self.place} {fault}. To start again, delete it and the output."
        )
