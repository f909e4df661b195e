"""The one writer of a run's folder: it commits checkpoints, prunes them, and recovers from a kill.

    run.json         the format version and the index of checkpoints (`index.py`)
    .index-*.json    older pages of the index
    journal.jsonl    the story of the run (`story.py`)
    logs/            attempt-N/rank-R.log
    <checkpoint>/
    .upload-*/       a checkpoint that does not have its name yet
    .lock, .leases/  held by the live run (`lock.py`)

A checkpoint exists once the index lists it, and is deleted only after the index has dropped it.
The index also says what remains to be moved or deleted, so the next writer can finish any commit.
Nothing is ever deleted that the run did not write, or was not given as a checkpoint.

No kill needs a flush to disk; only a machine's crash does. Files are flushed before they are named,
so that a crash leaves nothing that only looks whole. Folders' lists of names are flushed only
before a deletion: without that, a crash costs the newest checkpoints, and an older one is there.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable
from dataclasses import replace

import msgspec

from sunglint.core.storage import local_files
from sunglint.core.storage.location import Location
from sunglint.core.storage.lock import LockLostError, take_lock
from sunglint.train._checkpoint import Checkpoint
from sunglint.train._config import CheckpointConfig
from sunglint.train._faults import FaultKind, blame
from sunglint.train._storage.catalog import (
    StoredCheckpoint,
    find_index,
    flaw_of,
    measure,
    whole_checkpoints,
)
from sunglint.train._storage.growing_file import GrowingFile
from sunglint.train._storage.index import (
    PAGE,
    Entry,
    Index,
    Ranking,
    ValidationRequest,
    read_index,
    write_index,
)
from sunglint.train._storage.layout import (
    INDEX,
    JOURNAL,
    STAGING,
    Storage,
    Upload,
    check_checkpoint_name,
    default_checkpoint_name,
)
from sunglint.train._storage.metric_values import Metrics, score, storable
from sunglint.train._storage.outages import outlast_outage
from sunglint.train._storage.retention import surplus, worst_first

logger = logging.getLogger("sunglint.train")


class RunFolder:
    """Holds the folder's lock from its making until `close`."""

    def __init__(self, storage: Storage, config: CheckpointConfig) -> None:
        self.storage = storage
        self._folder = storage.folder
        self._keep = config.num_to_keep
        metric, order = config.checkpoint_score_attribute, config.checkpoint_score_order
        self._ranking = Ranking(metric, "max" if order == "max" else "min") if metric else None
        self.pending_validation: dict[int, Entry] = {}
        """By number, oldest first."""
        self._index = Index()
        self._numbers: dict[str, int] = {}
        self._reported: dict[int, Metrics] = {}
        """Metrics as this process got them. The index has them as JSON holds them."""
        self._open: list[Upload] = []
        """Uploads that are yet to be committed, oldest first."""
        self._discard: set[str] = set()
        self._writing: set[str] = set()
        """These two are as the next index will have them."""
        self._in_doubt = False
        self._warned_of_score = False
        self.journal_file = GrowingFile(self._folder / JOURNAL)
        self._folder.make_folder()
        self._lock = take_lock(self._folder)
        try:
            self._recover()
        except BaseException:
            self._lock.release()
            raise

    def close(self) -> None:
        try:
            self.journal_file.close()
        finally:
            self._lock.release()

    @property
    def checkpoints(self) -> list[StoredCheckpoint]:
        """Worst first."""
        return [self._stored(entry) for entry in worst_first(self._index, self._ranking)]

    @property
    def latest(self) -> Checkpoint | None:
        entry = self._index.latest
        return None if entry is None else Checkpoint._at(self._folder / entry.name)

    def new_upload(self, name: str | None = None, *, in_place: bool = False) -> Upload:
        """Say where the ranks are to put a checkpoint. Commit uploads in the order of their making.

        `in_place` is for the user's own code, which writes straight to the checkpoint's name.
        """
        name = name or default_checkpoint_name()
        check_checkpoint_name(name)
        upload = Upload(name, name if in_place else STAGING + os.urandom(8).hex())
        # A store cannot rename, so there the files go straight to their name if it is free.
        may_rename = in_place or self._folder.is_local
        if not may_rename and not outlast_outage(self._folder, lambda: self._is_taken(name)):
            upload = Upload(name, name)
            self._writing.add(name)
            outlast_outage(self._folder, lambda: self._write(self._index))
        self._open.append(upload)
        return upload

    def commit(
        self, upload: Upload, metrics: Metrics, validation: ValidationRequest | None = None
    ) -> Checkpoint:
        """Make a finished upload the latest checkpoint, and delete those that it displaces."""
        entry = outlast_outage(self._folder, lambda: self._entry_for(upload, metrics))
        if validation is None:
            self._warn_if_unscored(metrics)
        else:
            entry = msgspec.structs.replace(
                entry, status="PENDING_VALIDATION", validation=validation
            )
        if upload in self._open:
            self._open.remove(upload)
        elif self._open and self._is_in_place(self._open[0]):
            del self._open[0]  # The user's code chose another name than the one it was given.
        namesake = self._numbers.get(entry.name)
        index = self._index.without([] if namesake is None else [namesake]).plus(entry)
        pruned = surplus(index, self._ranking, self._keep)
        index = index.without({each.number for each in pruned})

        self._in_doubt = True
        self._discard.update(each.name for each in pruned)
        if entry.staged is None:
            self._forget(entry.name)
        elif namesake is not None:
            self._discard.add(entry.name)
        outlast_outage(self._folder, lambda: self._write(index))
        outlast_outage(self._folder, self._settle)
        if self._keep is not None:
            self._sync_names(self._folder / entry.name)
        self._reported.pop(namesake or 0, None)
        self.pending_validation.pop(namesake or 0, None)
        self._numbers[entry.name], self._reported[entry.number] = entry.number, metrics
        if validation is not None:
            self.pending_validation[entry.number] = msgspec.structs.replace(entry, staged=None)
        self._prune(pruned)
        self._in_doubt = False
        return Checkpoint._at(self._folder / entry.name)

    def conclude_validation(
        self, number: int, status: str, found: Metrics, reason: str | None
    ) -> None:
        """Add what was found to a checkpoint's metrics, and delete those that now rank too low."""
        entry = self.pending_validation[number]
        metrics = self._reported.get(number, entry.metrics) | found
        if reason is None:
            self._warn_if_unscored(metrics)
        entry = msgspec.structs.replace(
            entry, metrics=storable(metrics), status=status, validation=None, reason=reason
        )
        index = self._index.updated(entry)
        pruned = surplus(index, self._ranking, self._keep)
        index = index.without({each.number for each in pruned})

        self._in_doubt = True
        self._discard.update(each.name for each in pruned)
        outlast_outage(self._folder, lambda: self._write(index))
        if pruned:
            self._sync()
        del self.pending_validation[number]
        self._reported[number] = metrics
        self._prune(pruned)
        self._in_doubt = False

    def tidy(self) -> None:
        """With no worker running: finish a commit that was cut short, and drop open uploads."""
        self._confirm_lock()
        if self._in_doubt:
            self._take_over(read_index(self._folder))
        self._open.clear()
        index = self._index
        while (entry := index.latest) and (flaw := flaw_of(self._folder / entry.name, entry)):
            logger.warning(flaw)
            index = index.without([entry.number])
        self._start_from(index, (STAGING, PAGE))

    def _recover(self) -> None:
        found = find_index(self._folder) or Index()
        if (self._folder / INDEX).is_file():
            self._take_over(found)
            found = self._index
        whole = {entry.number for entry, _ in whole_checkpoints(self._folder, found)}
        broken = {entry.number for entry in found} - whole
        self._start_from(found.without(broken), (STAGING, PAGE, local_files.PARTIAL))

    def _take_over(self, stored: Index) -> None:
        self._index = stored
        self._discard, self._writing = set(stored.discard), set(stored.writing)
        self._settle()

    def _start_from(self, index: Index, scratch: tuple[str, ...]) -> None:
        # Deleting comes first, since the disk may be full.
        left = {name for name in self._folder.names() if name.startswith(scratch)}
        left = (left | self._writing).difference(self._index.pages)
        for place in (self._folder / name for name in sorted(left)):
            if place.is_folder() and place.tree():
                logger.warning("The checkpoint %s was left half-written, and is skipped.", place)
        self._delete(left | self._discard)
        self._write(index)
        self._sync()
        self._numbers = {entry.name: entry.number for entry in index}
        self.pending_validation = {e.number: e for e in index if e.validation is not None}
        self._reported = {
            number: self._reported[number]
            for number in self._reported.keys() & self._numbers.values()
        }
        self._in_doubt = False

    def _entry_for(self, upload: Upload, metrics: Metrics) -> Entry:
        place = self._folder / upload.folder
        if not (tree := place.tree()):
            Checkpoint._at(place)._require_folder()
        staged = None if upload.folder == upload.name else upload.folder
        if staged is None and place.is_local:
            local_files.sync_each(place.path, (name for name in tree if tree[name] is not None))
        elif staged is not None and (self._folder / upload.name).is_file():
            raise NotADirectoryError(
                f"A checkpoint cannot be stored as {self._folder / upload.name}, which is a file."
            )
        number = 1 if self._index.latest is None else self._index.latest.number + 1
        return Entry(
            number, upload.name, storable(metrics), time.time(), *measure(tree), staged=staged
        )

    def _settle(self) -> None:
        """Give the latest checkpoint its name. This may be cut short anywhere, and run again."""
        if (entry := self._index.latest) is None or entry.staged is None:
            return
        staged, target = self._folder / entry.staged, self._folder / entry.name
        is_ours = entry.name in self._discard
        if staged.is_folder():
            if is_ours:
                self._sync_names(staged)
                target.remove()
            if target.is_local and not target.exists():
                target.parent.make_folder()
                os.rename(staged.path, target.path)
            else:
                # Files that the user keeps under this name stay, and the checkpoint joins them.
                staged.copy_into(target)
                self._forget(entry.name)
                self._write(self._index.settled())
                self._sync_names(target)
                self._delete([entry.staged])
        self._forget(entry.name)
        self._index = self._index.settled()

    def _write(self, index: Index) -> None:
        self._confirm_lock()
        previous = self._index
        discard, writing = frozenset(self._discard), frozenset(self._writing)
        index = replace(index, ranking=self._ranking, discard=discard, writing=writing)
        write_index(self._folder, index, previous)
        self._index = index
        if stale := previous.pages.keys() - index.pages.keys():
            self._sync()
            self._delete(stale)

    def _confirm_lock(self) -> None:
        try:
            self._lock.confirm()
        except LockLostError as error:
            blame(error, FaultKind.SYSTEM, "storage")
            raise

    def _sync(self) -> None:
        if self._folder.is_local:
            local_files.sync(self._folder.path)

    def _sync_names(self, checkpoint: Location) -> None:
        if checkpoint.is_local:
            inner = (name for name, size in checkpoint.tree().items() if size is None)
            local_files.sync_each(checkpoint.path, ["", *inner])
        self._sync()

    def _prune(self, pruned: list[Entry]) -> None:
        for each in pruned:
            self._numbers.pop(each.name, None)
            self._reported.pop(each.number, None)
        self._delete({each.name for each in pruned})

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            in_use = (*(e.name for e in self._index), *(each.folder for each in self._open))
            try:
                if not any(_overlap(name, other) for other in in_use):
                    (self._folder / name).remove()
                self._forget(name)
            except OSError as error:
                logger.warning("Cannot delete %s. %s", self._folder / name, error)

    def _forget(self, name: str) -> None:
        self._discard.discard(name)
        self._writing.discard(name)

    def _is_in_place(self, upload: Upload) -> bool:
        return upload.folder == upload.name and upload.name not in self._writing

    def _is_taken(self, name: str) -> bool:
        is_open = any(upload.name == name for upload in self._open)
        return is_open or name in self._numbers or (self._folder / name).exists()

    def _stored(self, entry: Entry) -> StoredCheckpoint:
        metrics = self._reported.get(entry.number, entry.metrics)
        entry = msgspec.structs.replace(entry, metrics=metrics)
        return StoredCheckpoint(entry, Checkpoint._at(self._folder / entry.name))

    def _warn_if_unscored(self, metrics: Metrics) -> None:
        ranking = self._ranking
        if ranking and not self._warned_of_score and score(metrics, ranking.metric) is None:
            self._warned_of_score = True
            logger.warning(
                "checkpoint_score_attribute is %r, but a checkpoint was reported with no such "
                "number, and ranks below those that have one. Its metrics are %s.",
                ranking.metric,
                list(metrics),
            )


def _overlap(one: str, other: str) -> bool:
    return f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/")
